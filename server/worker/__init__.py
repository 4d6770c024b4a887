"""The link to a worker process, and what lets a request outlast that process."""
