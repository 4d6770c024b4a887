"""JSON schemas: what a grammar can enforce of one, and what is left to check afterwards."""
