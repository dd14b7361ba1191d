"""A hypothesis that is a function from a table to a model."""
