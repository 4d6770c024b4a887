"""The errors that stop Octavo from starting."""


class SettingError(Exception):
    """A setting is wrong. The text is one line that names it, its value and what is accepted."""


class StartupError(Exception):
    """The server cannot start, for a cause that the operator can mend. The text is shown without a traceback."""


def first_line(error: Exception) -> str:
    """An error's type and the first line of its text, to stand within a sentence."""
    return f"{type(error).__name__}: {error}".strip().splitlines()[0].rstrip(".")
