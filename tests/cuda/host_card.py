"""A card for which the back end chooses what it would on a GPU, while its tensors lie on the host."""

from contextlib import nullcontext
from unittest.mock import patch

import torch

from engine.kernels.cuda.card import Card
from tests.cuda.architectures import ARCHITECTURES

_MEMORY_BYTES = 80 << 30
_STEP_MILLISECONDS = 5.0


class _HostCard(Card):
    interpreted = False


class _Idle:
    """Takes the place of a stream or an event, for which there is never anything to wait."""

    def __init__(self, *_, **__):
        pass

    def _do_nothing(self, *_):
        pass

    record = synchronize = wait = wait_event = wait_stream = _do_nothing

    def query(self):
        return True

    def elapsed_time(self, _):
        return _STEP_MILLISECONDS


def host_card(capability):
    architecture = ARCHITECTURES[capability]
    return _HostCard(torch.device("cpu"), architecture.card, architecture.multiprocessors, divmod(capability, 10))


def idle_device():
    """Returns a context in which `torch.cuda` answers for an idle device with room for anything."""
    return patch.multiple(
        torch.cuda,
        Event=_Idle,
        Stream=_Idle,
        current_stream=_Idle,
        default_stream=_Idle,
        empty_cache=lambda: None,
        graph_pool_handle=lambda: None,
        mem_get_info=lambda _: (_MEMORY_BYTES, _MEMORY_BYTES),
        memory_allocated=lambda _: 0,
        memory_reserved=lambda _: 0,
        stream=nullcontext,
        synchronize=lambda _=None: None,
    )
