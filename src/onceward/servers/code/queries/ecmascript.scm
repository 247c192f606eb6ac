; What JavaScript and TypeScript share.
(class_declaration name: (_) @name) @class
(class name: (_) @name) @class
(function_declaration name: (_) @name) @function
(generator_function_declaration name: (_) @name) @function
(method_definition name: [(property_identifier) (private_property_identifier)] @name) @method
(variable_declarator name: (identifier) @name value: (class)) @class
(variable_declarator
  name: (identifier) @name
  value: [(arrow_function) (function_expression) (generator_function)]) @function
(assignment_expression
  left: (member_expression property: (_) @name)
  right: [(arrow_function) (function_expression)]) @function
(pair key: (property_identifier) @name value: [(arrow_function) (function_expression)]) @method
(variable_declarator name: (identifier) @name) @variable
(assignment_expression left: (member_expression object: (this) @receiver property: (_) @name)) @field
[(arrow_function) (function_expression) (for_statement)] @block

; Uses
[(identifier) (shorthand_property_identifier)] @word
[(property_identifier) (private_property_identifier)] @word @member
(shorthand_property_identifier_pattern) @word @label
(call_expression function: [(identifier) @call (member_expression property: (_) @call)])
(new_expression constructor: [(identifier) @call (member_expression property: (_) @call)])
