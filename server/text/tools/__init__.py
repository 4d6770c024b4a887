"""Puts tools into a request: into its prompt, and into the grammar of its reply."""
