"""What operators watch: metrics, spans and a log of calls. None holds an argument or a result."""
