(class_definition name: (_) @name) @class
(function_definition name: (_) @name) @function
(type_alias_statement left: (type [(identifier) @name (generic_type (identifier) @name)])) @type
(assignment left: [
  (identifier) @name
  (pattern_list (identifier) @name)
  (tuple_pattern (identifier) @name)
]) @variable
(assignment left: (attribute object: (identifier) @receiver attribute: (_) @name)) @field

; Uses
(identifier) @word
(attribute attribute: (_) @member)
(aliased_import name: (dotted_name (identifier) @aliased .))
(import_statement (dotted_name (identifier) @imported))
(import_from_statement (dotted_name (identifier) @imported))
(relative_import (dotted_name (identifier) @imported))
(aliased_import name: (dotted_name (identifier) @imported))
(keyword_argument name: (_) @label)
(call function: [(identifier) @call (attribute attribute: (_) @call)])
(decorator [(identifier) @call (attribute attribute: (_) @call)])
