"""What every request passes before any of its body is read."""

from collections.abc import Callable

from starlette.types import ASGIApp

from config.settings import Settings
from server.http.connection_limit import refuse_crowded
from server.http.hosts import HostCheck
from server.http.keys import KeyCheck
from server.http.origins import OriginCheck
from server.http.request_log import RequestLog
from server.http.responses_socket import admit_sockets


def guard(app: ASGIApp, settings: Settings, count_reply: Callable[[str, int], None]) -> ASGIApp:
    """The guard that is added last sees a request first."""
    app = refuse_crowded(admit_sockets(app))
    app = KeyCheck(app, settings) if settings.api_key else HostCheck(app, settings)
    app = OriginCheck(app, settings)
    return RequestLog(app, count_reply)
