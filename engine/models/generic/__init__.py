"""The generic path: transformers' own model code, around our paged attention and packed matrices."""
