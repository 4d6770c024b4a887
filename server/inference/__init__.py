"""The internal request, and its way to the worker and back."""
