"""Connections to servers. Only this layer decides whether a request was sent."""
