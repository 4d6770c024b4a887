"""Vision towers: transformers' own processors and modules, on our packed matrices and attention."""
