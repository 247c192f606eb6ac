"""What a bearer token grants: one of our own static tokens, or one that an issuer signed."""
