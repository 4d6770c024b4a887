"""DeepSeek V4: transformers' own model code, around a compressed attention over the paged cache."""
