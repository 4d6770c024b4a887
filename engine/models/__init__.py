"""Model specs, which need no torch, and the models that run them."""
