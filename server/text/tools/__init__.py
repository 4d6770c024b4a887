"""How models are told of tools and how they call them. Each format is one file, listed in `detection`."""
