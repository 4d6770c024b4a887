"""The embedding model, which runs in the worker between the main model's steps."""
