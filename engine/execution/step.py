"""A step."""

SCORED_ROWS = 64  # of a prompt's logits at a time
