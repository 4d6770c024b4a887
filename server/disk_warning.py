"""The one warning that a full or failing disk gives, whichever part of the server meets it first."""

import structlog

_given = False


def warn_of_disk(reason: str) -> None:
    global _given
    if not _given:
        _given = True
        message = (
            f"The disk under data-dir is failing ({reason}). Serving goes on, but new prefixes, responses and usage "
            "may not outlast the server, uploads are refused, and batches wait while it lasts. This is said only once."
        )
        structlog.get_logger().warning("data_dir_failing", message=message, reason=reason)
