"""One file for each family, which `reading.py` finds by itself: from the config to layers, and its tensors' names."""
