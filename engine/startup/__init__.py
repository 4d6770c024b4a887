"""Chooses the device, plans the memory, and builds what the engine is made of."""
