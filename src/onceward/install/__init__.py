"""Finds the clients on this machine, and puts Onceward in front of their servers."""
