"""The errors that stop Octavo from starting."""


class SettingError(Exception):
    """One line that names a setting, its value and what is accepted."""


class StartupError(Exception):
    """A cause that the operator can mend. Its text is shown as it is, without a traceback."""


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0].rstrip(".")
