"""Checks a set-up, and gives the cause and the fix of each fault. It calls no tool."""
