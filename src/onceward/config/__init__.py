"""Reads the configuration into typed settings."""
