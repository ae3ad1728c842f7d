"""Reads checkpoints that are already quantised, with a file for each library's layout."""
