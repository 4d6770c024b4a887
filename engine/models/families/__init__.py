"""One file for each family, which `reading.py` finds by itself.

Each has the names of the family's tensors, one `describe` from its config to its layers, and for GGUF files a subclass
of `GgufConfig`, which translates their metadata into that config and lists what the converter did to the tensors.
"""
