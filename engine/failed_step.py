"""What the log says of a step that raised an exception."""

import structlog


def log_failed_step(requests: int) -> None:
    """Call it while the exception is being handled."""
    message = "A step failed, and its request with it."
    if requests > 1:
        message = f"A step failed. Its {requests} requests are sent again, and only one that fails alone is given up."
    structlog.get_logger().exception("step_failed", message=message, requests=requests)
