"""The error that leaves a model without the weight cache."""

import contextlib
from collections.abc import Iterator


class CacheUnusableError(Exception):
    """The weight cache cannot hold the model. The text says why, and can stand after "because"."""


@contextlib.contextmanager
def unusable_on_os_error(failure: str) -> Iterator[None]:
    """Turns an OSError into a CacheUnusableError that says `failure`, with the system's reason."""
    try:
        yield
    except OSError as error:
        raise CacheUnusableError(f"{failure} ({error.strerror or error})") from error
