"""A reader for each container of weights."""
