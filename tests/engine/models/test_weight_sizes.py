"""The plan's bytes for each part of a model are those that the part takes."""

import gguf
import pytest

from config.settings import Settings
from engine.models.reading import read_spec
from engine.models.weight_sizes import weight_sizes
from tests.engine.gguf_files import convert, source_model, write_gguf
from tests.engine.harness import make_engine
from tests.engine.startup.published import AWQ, cards, placed, published, write_config
from tests.engine.startup.specs import SMOLLM2_135M


def sizes_of(spec):
    return weight_sizes(spec, spec.resolve_precision(Settings()), keeps_quantized=True)


def kind_of(name):
    """A file whose types differ from layer to layer, and between a layer's experts and the rest."""
    if name.startswith("blk.0."):
        return "Q8_0" if "_exps" in name else "F16"
    return "Q4_0" if name.startswith("blk.") else "Q8_0"


def mixed_file(folder, family):
    return write_gguf(folder / "mixed.gguf", *convert(source_model(folder / "source", family)), kind_of)[0]


def test_each_layers_experts_count_as_the_file_holds_them(tmp_path):
    path = mixed_file(tmp_path, "qwen3_moe")
    stacks = [each for each in gguf.GGUFReader(path).tensors if "_exps" in each.name]
    stored = [sum(int(each.n_bytes) for each in stacks if each.name.startswith(f"blk.{index}.")) for index in (0, 1)]
    assert stored[0] != stored[1] and sizes_of(read_spec(path)).experts == pytest.approx(stored, rel=0.02)


@pytest.mark.parametrize("family", ["llama", "smollm2"])  # of which the second ties its embeddings
def test_each_stage_packs_what_the_plan_counts_for_it(tmp_path, family):
    path = mixed_file(tmp_path, family)
    spec = read_spec(path)
    assert spec.tied_head == (family == "smollm2")
    sizes = sizes_of(spec)
    engine = make_engine(path, pipeline_layers=(1, len(spec.layers) - 1), max_model_len=64)
    [link] = engine.executor.later.links.values()
    packed = [stage.backend.arena.used_bytes for stage in (engine.executor.first, link.server.stage)]
    first = sizes.layers[0] + sizes.experts[0] + sizes.ends_bytes(first=True, last=False)
    last = sum(sizes.layers[1:]) + sum(sizes.experts[1:]) + sizes.ends_bytes(first=False, last=True)
    # Norms and biases are kept in float32, outside the arenas.
    vectors = [each for each in gguf.GGUFReader(path).tensors if len(each.shape) == 1 and "rope" not in each.name]
    for vector in vectors:
        stage = 1 if vector.name.startswith("blk.1.") else 0
        packed[stage] += 4 * int(vector.n_elements)
    assert [first, last] == pytest.approx(packed, rel=0.002)
    assert engine.plan.deciding.weight_bytes == first + last


def test_a_layer_that_a_checkpoint_leaves_in_floats_is_counted_so(tmp_path):
    scheme = AWQ | {"modules_to_not_convert": ["model.layers.1."]}
    spec = read_spec(write_config(tmp_path, "Qwen3-30B-A3B", num_hidden_layers=3, quantization_config=scheme))
    sizes = sizes_of(spec)
    assert sizes.experts[1] == 2 * 128 * 3 * 2048 * 768 > 3.5 * sizes.experts[0] == 3.5 * sizes.experts[2]
    assert sizes.embeddings == sizes.output == 2 * 151936 * 2048 and sizes.outside == 4 * 2048


def test_tied_embeddings_count_twice_once_they_are_cut_and_a_draft_model_counts_on_the_last_stage():
    whole, _ = placed(SMOLLM2_135M)
    cut, _ = placed(SMOLLM2_135M, pipeline_parallel_size=3)
    assert cut.deciding.weight_bytes - whole.deciding.weight_bytes == 2 * 49152 * 576
    plan, _ = placed(published("Llama-3.3-70B"), cards(24, 24), draft=SMOLLM2_135M, max_model_len=4096)
    first, last = (device.fields()["parts"] for device in plan.devices)
    assert "draft weights" not in first and last["draft weights"] == whole.deciding.weight_bytes
