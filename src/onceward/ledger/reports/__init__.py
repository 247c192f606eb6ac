"""Read-only queries for the commands, the console and the metrics."""
