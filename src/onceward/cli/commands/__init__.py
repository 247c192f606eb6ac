"""What each command does. Its flags are in `cli/app.py`, which imports it only to run it."""
