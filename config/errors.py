"""The error that stops Octavo from starting."""


class StartupError(Exception):
    """A cause that the operator can mend. Its text is shown as it is, without a traceback."""
