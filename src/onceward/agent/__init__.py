"""The model loop. Only `model` needs the extra `agent`."""
