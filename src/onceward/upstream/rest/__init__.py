"""A REST API as a server, with a tool for each operation in its OpenAPI document."""
