(function_declaration name: (_) @name) @function
(method_declaration
  receiver: (parameter_list (parameter_declaration type: (_) @owner))
  name: (_) @name) @method
(method_elem name: (_) @name) @method
(type_spec name: (_) @name type: (struct_type)) @struct
(type_spec name: (_) @name type: (interface_type)) @interface
(type_spec name: (_) @name) @type
(type_alias name: (_) @name) @type
(field_declaration (field_identifier) @name) @field
(const_spec (identifier) @name) @constant
(var_spec (identifier) @name) @variable
(func_literal) @block

; Uses
[(identifier) (type_identifier) (package_identifier)] @word
(field_identifier) @word @member
(keyed_element . (literal_element (identifier) @label))
(call_expression function: [(identifier) @call (selector_expression field: (_) @call)])
