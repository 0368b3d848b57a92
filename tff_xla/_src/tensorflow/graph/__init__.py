"""Parses a `GraphDef`, and holds the table of ops."""
