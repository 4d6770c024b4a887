"""Derives a model's formats from its chat template, by rendering made-up conversations and comparing them."""
