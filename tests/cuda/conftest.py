"""These tests use the GPU where there is one, and otherwise Triton's interpreter."""

import os

import pytest
import torch

from engine.execution.runner import Runner
from engine.kernels.cuda import transfer
from engine.kernels.cuda.card import find_cards
from engine.kernels.gpu import NoGpu
from tests.cuda.quick_interpreter import quick_calls
from tests.cuda.recorded_graphs import RecordedGraphs
from tests.cuda.two_devices import TwoDevices, pretend

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported


@pytest.fixture(scope="session")
def card():
    found = find_cards()
    assert not isinstance(found, NoGpu), found.reason
    with quick_calls():
        yield found[0]


@pytest.fixture(scope="session")
def device(card):
    return card.device


@pytest.fixture(autouse=True)
def recorded_graphs(card, monkeypatch):
    """Without a GPU, a replay still repeats only what its capture launched."""
    if card.interpreted:
        monkeypatch.setattr("engine.kernels.cuda.backend.capture_for", lambda _: RecordedGraphs())


@pytest.fixture
def backend(card):
    from engine.kernels.cuda.backend import CudaBackend

    return CudaBackend(card, 0, 4)


@pytest.fixture
def unchecked(monkeypatch):
    """Spares an engine its self-check, which test_start.py covers."""
    for name in ("check_kernels", "check_attention", "check_graphs"):
        monkeypatch.setattr(f"engine.startup.self_check.{name}", lambda *_: None)


@pytest.fixture
def two_devices(card, monkeypatch):
    """Without a GPU, an engine is still held to keeping its tensors on one."""
    if not card.interpreted:
        yield
        return
    pretend(monkeypatch)
    with TwoDevices():
        yield


@pytest.fixture
def transfers(monkeypatch):
    """How many transfers back each step has made."""
    counts, download, launch = [], transfer.Download, Runner.launch

    def counted(*arguments):
        counts[-1] += 1
        return download(*arguments)

    monkeypatch.setattr(transfer, "Download", counted)
    monkeypatch.setattr(Runner, "launch", lambda *arguments: counts.append(0) or launch(*arguments))
    return counts


def pytest_collection_modifyitems(items):
    for item in items:  # the interpreter computes with numpy, which remarks on infinities that the kernels intend
        item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning"))
