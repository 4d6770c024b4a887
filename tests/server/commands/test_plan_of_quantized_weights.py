"""What becomes of weights that arrive quantized is said alike by the plan and by the worker."""

import gguf
import pytest
from structlog.testing import capture_logs

from config.settings import Settings
from server.commands.plan import run_plan
from tests.engine.gguf_files import convert, source_model, write_gguf
from tests.engine.harness import make_engine
from tests.engine.models.test_gguf_blocks import random_blocks

WEIGHTS = 288 * 256 + 2 * 256 * 256 + 2 * 128 * 256 + 3 * 512 * 256  # the embeddings and one layer
EVENTS = "weights_widened", "weights_requantized", "setting_ignored"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    metadata, tensors = convert(source_model(folder, "smollm2", num_hidden_layers=1))
    files = {kind: write_gguf(folder / f"{kind}.gguf", metadata, tensors, kind)[0] for kind in ("F16", "Q4_0")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gguf, "quantize", lambda values, kind: random_blocks(kind.name, *values.shape)[0])
        return files | {"IQ2_XS": write_gguf(folder / "IQ2_XS.gguf", metadata, tensors, "IQ2_XS")[0]}


def warnings(path, **settings):
    with capture_logs() as planned:
        run_plan(Settings(model=str(path), device="cpu", **settings), as_json=True)
    with capture_logs() as loaded:
        make_engine(path, **settings)
    planned, loaded = ([line for line in lines if line["event"] in EVENTS] for lines in (planned, loaded))
    assert planned == loaded
    assert all(line["log_level"] == "warning" for line in loaded)
    return loaded


def test_weights_that_are_held_as_they_are_stored_get_no_warning(files):
    assert not warnings(files["Q4_0"])
    assert not warnings(files["F16"], quantization="int8")


def test_widened_weights_are_named_with_their_size(files):
    [line] = warnings(files["Q4_0"], kernels="reference", dtype="float32")
    assert line.items() >= {"event": "weights_widened", "formats": ["Q4_0"], "bytes": 4 * WEIGHTS}.items()


def test_a_type_without_a_kernel_is_not_quantized_again_in_silence(files):
    [line] = warnings(files["IQ2_XS"])
    assert line.items() >= {"event": "weights_requantized", "formats": ["IQ2_XS"], "bytes": WEIGHTS * 11 // 16}.items()
    assert "to 5 bits" in line["message"]


def test_weights_that_are_quantized_again_and_then_widened_are_given_one_size(files):
    widened, requantized = warnings(files["IQ2_XS"], kernels="reference")
    assert "takes" in widened["message"] and "takes" not in requantized["message"]


def test_quantization_leaves_quantized_weights_alone_and_says_so(files):
    [line] = warnings(files["Q4_0"], quantization="int8")
    assert line.items() >= {"event": "setting_ignored", "setting": "quantization", "using": "Q4_0"}.items()


def test_a_draft_models_weights_are_warned_of_too(files):
    [line] = warnings(files["Q4_0"], speculative=str(files["IQ2_XS"]))
    assert line["formats"] == ["IQ2_XS"]
