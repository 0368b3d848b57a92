"""The sync, async and mergeable execution contexts."""
