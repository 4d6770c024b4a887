"""Turns the tensors that hold a quantized matrix in a safetensors checkpoint into a `Quantized`."""
