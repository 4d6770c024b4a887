"""DeepSeek V4: transformers loads its weights, and the back end's kernels run them."""
