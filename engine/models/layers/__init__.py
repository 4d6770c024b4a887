"""The kinds of mixer and of MLP. Each says once what it keeps in the cache, which tensors it needs, and how it runs."""
