"""What lets a request outlast the worker process that was running it."""
