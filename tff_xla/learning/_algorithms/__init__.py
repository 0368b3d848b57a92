"""The round, the algorithms that fill it in, and evaluation."""
