"""The paged cache: its layout, budget, blocks and storage."""
