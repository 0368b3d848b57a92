"""Chooses the mesh, and talks to the other hosts."""
