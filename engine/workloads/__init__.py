"""The kinds of work that share the worker's loop: generation, embedding and reranking, and a vision tower."""
