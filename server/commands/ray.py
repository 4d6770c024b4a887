"""`octavo ray`: deploys the replicas, and serves their endpoint until a signal comes."""

import argparse
import gc
import importlib.util
import os
import socket

from config.errors import SettingError, StartupError
from config.logs import configure_logs
from config.replicas import RayConfig, read_ray_config
from config.settings import PREFIX, Settings

# Ray reads these as it is imported. An operator's own values stand.
_RAY_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a late call from one of Ray's threads starts a new Ray while ours is stopping
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_SERVE_QUEUE_LENGTH_CACHE_TIMEOUT_S": "0.5",  # for so long, a frozen replica still gets requests
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # or a frozen one holds its share for as long as a scale-down may
}


def add_ray_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="Scaling and routing, as in docker/ray.yaml.")
    parser.add_argument("--replicas", type=int, metavar="N", help="A fixed number of replicas. Default: 2.")
    parser.add_argument("--address", help="A running Ray cluster: auto, or HOST:PORT. Default: start one on loopback.")
    parser.add_argument("--join", action="store_true", help="Be one more endpoint of replicas that already run.")


def run_ray(settings: Settings, args: argparse.Namespace) -> int:
    """Serves the model on Ray until a signal comes, and returns the exit status."""
    if importlib.util.find_spec("ray") is None:
        raise StartupError("`octavo ray` needs Ray Serve. In Octavo's folder, install it with: pip install '.[ray]'")
    if settings.device == "auto":  # or all on a host would plan with one GPU's whole memory
        settings = settings.model_copy(update={"device": "cpu"})
    if settings.ray_address:
        raise SettingError(
            "ray-address is for `octavo serve`. `octavo ray` takes the cluster from --address, and itself puts a "
            "replica's stages on several nodes where that gains room."
        )
    config = read_ray_config(args.config, args.address, args.replicas)
    if args.join and not config.address:
        raise SettingError("--join needs the cluster's address, from --address or the config file.")
    _prepare_environment(local=not config.address)

    from server.commands.serve import serve_until_stopped

    return serve_until_stopped(settings, lambda listener: _serve(settings, config, args.join, listener))


def _prepare_environment(local: bool) -> None:
    """Sets the variables that Ray reads, before it is imported. `local` is for a cluster of our own."""
    for name in [name for name in os.environ if name.upper().startswith(PREFIX)]:
        del os.environ[name]  # they have been read, and Ray's processes must not inherit a key
    for name, value in _RAY_DEFAULTS.items():
        os.environ.setdefault(name, value)
    if local:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this is what keeps Ray to loopback


def _serve(settings: Settings, config: RayConfig, join: bool, listener: socket.socket) -> None:
    """Deploys the replicas, or with `join` finds those that run, and serves their endpoint on `listener`."""
    from server.api.app import App
    from server.commands.serve import announce
    from server.http.http_server import HttpServer
    from server.http.keys import warn_if_open
    from server.replicas.deployment import deployed, joined
    from server.replicas.pool import ReplicaPool

    configure_logs(settings)  # importing Ray's router has taken the root logger over
    warn_if_open(settings, listener.getsockname()[0])
    reach_replicas = joined if join else deployed
    with reach_replicas(settings, config) as (replicas, store):
        configure_logs(settings)  # and starting Serve has given its logger a handler
        app = App(settings, ReplicaPool(settings, replicas, store))
        gc.freeze()
        model = settings.served_model_name or settings.model
        HttpServer(app, app.front_end, lambda: announce(listener, model)).run([listener])
    if app.front_end.failure:
        raise StartupError(app.front_end.failure)
