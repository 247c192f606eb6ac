(class_specifier name: (_) @name body: (_)) @class
(namespace_definition name: (_) @name) @module
(alias_declaration name: (_) @name) @type
(concept_definition name: (_) @name) @interface

; Uses
(namespace_identifier) @word
(call_expression function: [(qualified_identifier) (template_function)] @callee)
(call_expression function: (field_expression field: (template_method) @callee))
(new_expression type: (_) @callee)
