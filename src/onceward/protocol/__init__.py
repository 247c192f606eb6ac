"""JSON-RPC and MCP: framing, both eras and the translation between them. No I/O."""
