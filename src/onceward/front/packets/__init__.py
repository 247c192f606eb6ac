"""The packet API: plain HTTP and a WebSocket in front of the engine."""
