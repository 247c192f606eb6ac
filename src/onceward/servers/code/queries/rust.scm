(function_item name: (_) @name) @function
(function_signature_item name: (_) @name) @function
(struct_item name: (_) @name) @struct
(union_item name: (_) @name) @struct
(enum_item name: (_) @name) @enum
(enum_variant name: (_) @name) @constant
(trait_item name: (_) @name) @interface
(type_item name: (_) @name) @type
(associated_type name: (_) @name) @type
(mod_item name: (_) @name) @module
(macro_definition name: (_) @name) @macro
(const_item name: (_) @name) @constant
(static_item name: (_) @name) @variable
(field_declaration name: (_) @name) @field
(impl_item type: (_) @name) @extension

; Uses
[(identifier) (type_identifier) (shorthand_field_identifier)] @word
(field_identifier) @word @member
(call_expression function: [
  (identifier) @call
  (field_expression field: (_) @call)
  (scoped_identifier name: (_) @call)
])
(generic_function function: [
  (identifier) @call
  (field_expression field: (_) @call)
  (scoped_identifier name: (_) @call)
])
(macro_invocation macro: [(identifier) @call (scoped_identifier name: (_) @call)])
; A macro's arguments are not parsed, so a name before a bracket is taken for a call.
(token_tree (identifier) @call . (token_tree "("))
