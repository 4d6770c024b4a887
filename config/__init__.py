"""Settings, sizes, logging and what the machine offers."""
