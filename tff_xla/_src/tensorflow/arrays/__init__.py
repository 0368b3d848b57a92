"""Array operations that several families of ops share."""
