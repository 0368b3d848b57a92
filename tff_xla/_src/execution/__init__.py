"""Runs one plan: compiled where it can, and stepwise where it must."""
