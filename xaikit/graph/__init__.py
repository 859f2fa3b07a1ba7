"""A network as a graph of operations: its capture, the walk through it, and its rewriting."""
