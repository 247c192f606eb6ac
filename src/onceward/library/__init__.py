"""The gateway in a program's own process. Only the names that `onceward` exports are public."""
