"""Transforms jaxprs. Nothing here knows of placements or plans."""
