"""The errors that leave a model without the weight cache."""

import contextlib
from collections.abc import Iterator

from config.errors import StartupError
from config.sizes import format_size


class CacheUnusableError(Exception):
    """The weight cache cannot hold the model. The text says why, and can stand after "because"."""


class NoPlaceForWeightsError(StartupError):
    """The weights exceed the free memory, and the weight cache cannot be used."""

    def __init__(self, family: str, size: int, free: int, reason: str) -> None:
        super().__init__(
            f"The {family} model's weights take {format_size(size)}, and {format_size(free)} of memory is free. "
            f"The weight cache cannot hold them either, because {reason}. Make room, or give --weight-cache another "
            "folder. With enough swap, --weight-cache off loads them all the same."
        )


class ExpertsUnreadableError(StartupError):
    """The plan reads experts from a weight cache that cannot be used. The weights would fit with another plan."""

    def __init__(self, family: str, reason: str) -> None:
        super().__init__(
            f"The {family} model's experts were to be read from the weight cache, which cannot be used, because "
            f"{reason}. Mend that, or set --weight-cache off to keep them all in memory, with a shorter context."
        )
        self.reason = reason


@contextlib.contextmanager
def unusable_on_os_error(failure: str) -> Iterator[None]:
    """Turns an OSError into a CacheUnusableError that says `failure`, with the system's reason."""
    try:
        yield
    except OSError as error:
        raise CacheUnusableError(f"{failure} ({error.strerror or error})") from error
