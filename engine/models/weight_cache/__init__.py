"""Keeps the CPU's packed weights in files, from which later starts map them. docs/large-models.md describes it."""
