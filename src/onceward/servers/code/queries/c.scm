(function_definition declarator: (_) @name) @function
(declaration declarator: (_) @name) @variable
(field_declaration declarator: (_) @name) @field
(struct_specifier name: (_) @name body: (_)) @struct
(union_specifier name: (_) @name body: (_)) @struct
(enum_specifier name: (_) @name body: (_)) @enum
(enumerator name: (_) @name) @constant
(type_definition declarator: (_) @name) @type
(preproc_def name: (_) @name) @macro
(preproc_function_def name: (_) @name) @macro
(compound_statement) @block

; Uses
[(identifier) (type_identifier) (field_identifier)] @word
(field_expression field: (field_identifier) @member)
(call_expression function: [(identifier) @call (field_expression field: (_) @call)])
(preproc_arg) @unparsed
