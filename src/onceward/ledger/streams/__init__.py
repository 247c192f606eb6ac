"""Resumable event streams, and the HTTP sessions that own them."""
