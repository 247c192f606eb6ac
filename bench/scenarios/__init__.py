"""Each scenario takes the command line's options and prints its tables."""
