(class_declaration name: (_) @name) @class
(record_declaration name: (_) @name) @class
(record_declaration parameters: (formal_parameters (formal_parameter name: (_) @name) @field))
(interface_declaration name: (_) @name) @interface
(annotation_type_declaration name: (_) @name) @interface
(enum_declaration name: (_) @name) @enum
(enum_constant name: (_) @name) @constant
(method_declaration name: (_) @name) @method
(constructor_declaration name: (_) @name) @method
(field_declaration declarator: (variable_declarator name: (_) @name)) @field
(constant_declaration declarator: (variable_declarator name: (_) @name)) @constant

; Uses
[(identifier) (type_identifier)] @word
(field_access field: (identifier) @member)
(method_invocation name: (_) @call)
(object_creation_expression type: [
  (type_identifier) @call
  (generic_type (type_identifier) @call)
  (scoped_type_identifier (type_identifier) @call .)
])
