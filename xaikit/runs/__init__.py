"""Evaluations that save as they go, here or on a cluster, and end in a report."""
