"""An embedding model without a generator is placed, checked and given up like one."""

import numpy as np
import pytest
import torch
from structlog.testing import capture_logs
from transformers import BertConfig, BertModel

from config.errors import StartupError
from config.settings import Settings
from engine.core import Engine
from engine.kernels.cuda.backend import CudaBackend
from engine.kernels.cuda.matrices.linear import CudaLinear
from engine.messages import Embed, Start
from engine.models.encoder_spec import EncoderSpec

SIZES = {"vocab_size": 9, "hidden_size": 24, "intermediate_size": 40}
TOKENS = [3, 4, 5]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """Its spec, and transformers' vector for the tokens."""
    folder = tmp_path_factory.mktemp("bert")
    config = BertConfig(**SIZES, num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=4)
    oracle = BertModel(config).eval().requires_grad_(False)
    oracle.save_pretrained(folder)
    spec = EncoderSpec(folder=str(folder), **SIZES, heads=2, max_tokens=4, weight_bytes=0, poolings=("mean",), head=())
    return spec, oracle(torch.tensor([TOKENS])).last_hidden_state[0].mean(0)


def started(bert, device, machine=None):
    """An engine that has given a right vector, and its log."""
    spec, expected = bert
    with capture_logs() as log:
        settings = Settings(device=device, threads=1, max_num_batched_tokens=4, max_num_seqs=1)
        engine = Engine(settings, Start({}, None, encoders=(spec,), machine=machine))
    engine.receive(Embed(0, [TOKENS]))
    [embedded] = engine.step().embedded
    np.testing.assert_allclose(np.frombuffer(embedded.vectors, np.float32), expected, atol=1e-4)
    return engine, {event["event"]: event for event in log}


@pytest.mark.usefixtures("two_devices")
def test_it_runs_on_the_gpu_after_a_self_check(bert):
    engine, log = started(bert, "cuda")
    assert engine.backend.name == "cuda" and engine.workloads.machine.gpus and "slower_path" not in log
    assert log["backend_ready"]["self_check_cases"] >= 4 and not log["backend_ready"]["exact"]


def test_wrong_kernels_send_it_to_the_cpu_and_stop_a_successor(bert, card, monkeypatch):
    machine = started(bert, "cuda")[0].workloads.machine
    multiply = CudaLinear.__call__
    monkeypatch.setattr(CudaLinear, "__call__", lambda *arguments: multiply(*arguments) * 1.02)
    engine, log = started(bert, "cuda")
    assert engine.backend.name != "cuda" and engine.workloads.machine.gpus == ()
    assert "a matrix of 24 by 24" in log["slower_path"]["message"]
    with pytest.raises(StartupError, match="no longer passes"):
        started(bert, "auto", machine)


def test_running_out_of_memory_stops_cuda_and_sends_auto_to_the_cpu(bert, card, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(CudaBackend, "linear", out_of_memory)
    monkeypatch.setattr("engine.startup.building.find_cards", lambda may_interpret: [card])
    with pytest.raises(StartupError, match="ran out of memory"):
        started(bert, "cuda")
    engine, log = started(bert, "auto")
    assert engine.backend.name != "cuda" and "ran out of memory" in log["slower_path"]["message"]
