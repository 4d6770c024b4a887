"""Several models behind one endpoint, each a whole application with its own worker."""
