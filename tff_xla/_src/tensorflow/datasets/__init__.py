"""`tf.data` inside a leaf: `sequences.Indexed` when traced, and generators stepwise."""
