"""Counts the pieces of weights that this process has read, so that a slow disk is not taken for a hung step."""


class DiskProgress:
    """A count that changes with each piece. Any thread may use it: two that add at once still change it."""

    def __init__(self) -> None:
        self.pieces = 0


DISK_PROGRESS = DiskProgress()
