"""Reads the files of MCP clients, for `--config`, `install`, `init` and `doctor`."""
