"""Readers of annotation files. Each turns its format's coordinates into pixel edges.

The source of a Sample that they read is the annotation file, until loading finds its photo.
"""
