"""How each tool says in a config that it has quantized a checkpoint. Needs no torch."""
