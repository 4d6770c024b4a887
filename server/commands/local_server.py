"""Points `octavo chat` and `octavo bench` at the server that `octavo serve` would start here."""

import argparse

from config.errors import SettingError
from config.loading import load_settings


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that say which server to call, and with which key."""
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--url", help="The server. Default: where `octavo serve` would listen.")
    where.add_argument("--port", help="The port of the local server, as given to `octavo serve`.")
    parser.add_argument(
        "--api-key", metavar="KEY", help="Sent as a bearer token. Default: the local server's, for it alone."
    )


def aim_at_server(args: argparse.Namespace) -> None:
    """Fills in `url` and `api_key` from the variables and `.env`. The local key goes to no other address."""
    try:
        settings = load_settings(argparse.Namespace(model_argument=None, port=args.port))
    except SettingError:
        if args.url:  # the local settings may have nothing to do with that server
            return
        raise
    host = "127.0.0.1" if settings.host in ("0.0.0.0", "::") else settings.host
    address = f"[{host}]:{settings.port}" if ":" in host else f"{host}:{settings.port}"
    args.url = args.url or f"http://{address}"
    asked = args.url.removeprefix("http://").rstrip("/").removesuffix("/v1")
    is_local = asked == address or (host == "127.0.0.1" and asked == f"localhost:{settings.port}")
    if is_local and args.api_key is None and settings.api_key:
        args.api_key = settings.keys[0].secret
