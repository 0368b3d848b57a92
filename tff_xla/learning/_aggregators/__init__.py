"""Means, clipping, quantisation and privacy."""
