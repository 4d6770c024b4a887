"""Embedding and reranking models, which run in the worker between the main model's steps, or alone."""
