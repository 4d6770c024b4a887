"""Stages on the nodes of a Ray cluster. Only a worker with `ray-address` imports this package."""

import os

# Ray reads these as it is imported, in the worker and in each actor. An operator's own values in the worker stand.
_RAY_DEFAULTS = {
    # Above this size, 100 KB by default, rows go through the object store, which takes about four round trips more.
    "RAY_max_direct_call_object_size": str(8 << 20),
    "RAY_USAGE_STATS_ENABLED": "0",
}
RAY_VARIABLES = {name: os.environ.setdefault(name, value) for name, value in _RAY_DEFAULTS.items()}
