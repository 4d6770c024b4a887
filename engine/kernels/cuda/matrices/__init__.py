"""Matrices on the GPU: how they are packed and multiplied, alone, as experts and as adapters."""
