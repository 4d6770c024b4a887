"""Reads embedding and reranking models, and refuses at start what could not be honoured."""
