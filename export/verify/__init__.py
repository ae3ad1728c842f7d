"""Makes the examples and the eager results that the checker holds an export to."""
