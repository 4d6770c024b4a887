"""One adapter for each HTTP protocol: its body to the internal request, and the stream of deltas to its reply."""
