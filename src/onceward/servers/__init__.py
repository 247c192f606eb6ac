"""The bundled MCP servers. They use the official SDK, and know nothing of the gateway."""
