"""Reads the argument of a call, and holds the clients' data between calls."""
