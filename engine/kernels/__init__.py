"""One small kernel interface and its back ends."""
