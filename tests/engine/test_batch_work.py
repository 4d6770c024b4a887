"""Batch work in a real engine that is never idle."""

import itertools

import pytest
import torch
from transformers import BertConfig, BertModel

from config.settings import Settings
from engine.core import Engine
from engine.messages import Caller, Embed, GeneratorModel, MapBlocks, ResetCache, Start, Submit
from engine.models.encoder_spec import EncoderSpec
from engine.models.reading import read_spec
from tests.engine.harness import engine_with_blocks, generate, make_engine, random_model
from tests.engine.simulation import make_sampling

BATCH = Caller(background=True)
SETTINGS = {"device": "cpu", "threads": 1}
MOST_STEPS = 3000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    random_model(folder := tmp_path_factory.mktemp("model"), num_hidden_layers=1)
    return folder


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    sizes, folder = {"vocab_size": 9, "hidden_size": 24, "intermediate_size": 40}, tmp_path_factory.mktemp("encoder")
    BertModel(BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)).save_pretrained(folder)
    return EncoderSpec(folder=str(folder), **sizes, heads=2, max_tokens=9, weight_bytes=0, poolings=("mean",), head=())


def generation(request):
    return Submit(request, [request % 200] * 20, make_sampling(max_tokens=20 + request % 3), arrival=request)


def embedding(request):
    return Embed(request, [[1, 2, 3]] * 2)


def beside_three_clients(engine, ask):
    """The engine's steps, while each of three clients asks again as soon as it has its answer."""
    requests = itertools.count(100)
    for _ in range(3):
        engine.receive(ask(next(requests)))
    for _ in range(MOST_STEPS):
        with torch.inference_mode():
            yield (step := engine.step())
        for each in [*step.embedded, *(output for output in step.outputs if output.finish)]:
            if each.request >= 100:
                engine.receive(ask(next(requests)))
    raise AssertionError("the batch work never ends")


@pytest.mark.parametrize("blocks", [None, 5])
def test_a_line_ends_beside_steady_clients_with_the_bits_that_it_has_alone(folder, blocks):
    prompt, fields = list(range(3, 133)), {"max_tokens": 6, "logprobs": 2, "temperature": 1.0, "seed": 7}
    engine = engine_with_blocks(folder, blocks, **SETTINGS) if blocks else make_engine(folder, **SETTINGS)
    engine.receive(Submit(0, prompt, make_sampling(**fields), BATCH))
    tokens, logprobs = [], []
    for step in beside_three_clients(engine, generation):
        for output in (output for output in step.outputs if output.request == 0):
            tokens += output.tokens
            logprobs += output.logprobs
        if len(tokens) == 6:
            break
    [alone] = generate(make_engine(folder, **SETTINGS), [(prompt, fields)])
    assert (tokens, logprobs) == (alone.tokens, alone.logprobs)


@pytest.mark.parametrize(("generates", "ask"), [(True, generation), (True, embedding), (False, embedding)])
def test_an_embedding_line_ends_beside_steady_clients_with_the_bits_that_it_has_alone(folder, encoder, generates, ask):
    spec = read_spec(folder)
    generator = GeneratorModel(spec, str(folder), spec.vocab_size) if generates else None
    engine = Engine(Settings(**SETTINGS), Start({}, generator, (encoder,)), clock=itertools.count().__next__)
    inputs = [[number % 9, 4, 5, 6] for number in range(12)]
    engine.receive(Embed(0, inputs, caller=BATCH))
    with torch.inference_mode():
        [alone] = engine.step().embedded
    engine.receive(Embed(0, inputs, caller=BATCH))
    steps = beside_three_clients(engine, ask)
    assert next(each for step in steps for each in step.embedded if each.request == 0) == alone


def test_an_embedding_model_alone_has_no_other_workload_and_answers_for_an_empty_cache(encoder):
    engine = Engine(Settings(**SETTINGS), Start({}, encoders=(encoder,)))
    assert engine.workloads.in_order() == [engine.workloads.embedding]
    for message in (ResetCache(), MapBlocks(), embedding(0)):
        engine.receive(message)
    assert engine.ready().cache["blocks"] == 0 and engine.stats().waiting == 1
    with torch.inference_mode():
        step = engine.step()
    assert (step.dropped_blocks, step.block_map, len(step.embedded)) == ([0], b"", 1)
    assert not engine.busy
