"""The back end for NVIDIA GPUs. Only `workspace` and `card` can be imported without Triton."""
