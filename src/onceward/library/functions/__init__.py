"""A program's own functions, as the tools of a server in its process."""
