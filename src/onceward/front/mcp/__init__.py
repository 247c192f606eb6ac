"""The MCP server that clients talk to, whatever the transport."""
