"""The one warning that a full or failing disk gives, whichever part of the server meets it first."""

import structlog

_given = False


def warn_of_disk(reason: str) -> None:
    global _given
    if not _given:
        _given = True
        message = (
            f"The disk under data-dir has a fault ({reason}). Serving goes on. While that lasts, new prefixes, "
            "responses and usage may not be kept, uploads may be refused, and batches may wait. This is said only once."
        )
        structlog.get_logger().warning("data_dir_failing", message=message, reason=reason)
