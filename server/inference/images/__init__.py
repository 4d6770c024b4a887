"""A request's images: from their URLs to their places among the prompt's tokens."""
