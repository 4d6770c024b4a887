"""A quantized matrix is read with its values unchanged, and a faulty one gets one clear line."""

from pathlib import Path

import pytest
import torch

from config.errors import StartupError
from engine.models.checkpoints.safetensors import Safetensors
from tests.engine.models.quantized.checkpoints import CASES, describe, save

NAME, ROWS, INPUTS = "model.layers.0.mlp.up_proj.weight", 104, 192


def write_matrix(folder, case, weight=None, edit=lambda tensors: tensors):
    torch.manual_seed(0)
    weight = torch.randn(ROWS, INPUTS) * torch.rand(ROWS, 1).add(0.1) if weight is None else weight
    tensors, values = CASES[case].write(weight)
    save(folder, {NAME.removesuffix("weight") + ending: tensor for ending, tensor in edit(tensors).items()})
    (folder / "config.json").write_text("{}")
    describe(folder, CASES[case])
    return values


@pytest.mark.parametrize("case", CASES)
def test_a_matrix_is_read_in_pieces_with_its_values_unchanged(tmp_path, monkeypatch, case):
    monkeypatch.setattr("engine.kernels.weight._PIECE_WEIGHTS", 1)
    values = write_matrix(tmp_path, case)
    matrix = Safetensors(tmp_path).matrix(NAME, ROWS, INPUTS)
    # Where a scale has all of float32's digits, the order of the roundings shows.
    torch.testing.assert_close(matrix.widened(torch.float32), values, rtol=1e-6, atol=1e-6)
    assert list(matrix.starts) == [0, 32, 64, 96]
    form, piece = matrix.format, matrix.read(32, 64)
    types = ["uint8", form.scale, form.offset, form.fine_scale, form.fine_offset]
    assert [each if each is None else str(each.dtype).removeprefix("torch.") for each in piece] == types
    assert all(each.is_contiguous() for each in piece if each is not None)
    if (maps := Path("/proc/self/maps")).exists():
        assert str(tmp_path) not in maps.read_text()


def test_a_zero_point_of_0_survives_the_first_gptq_convention(tmp_path):
    weight = torch.randn(ROWS, INPUTS)
    weight[[0, 3, 7, 8]] = weight[[0, 3, 7, 8]].abs()
    values = write_matrix(tmp_path, "gptq-act-order", weight)
    assert torch.equal(Safetensors(tmp_path).matrix(NAME, ROWS, INPUTS).widened(torch.float32), values)


def without(ending):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if name != ending}


def changed(ending, change):
    return lambda tensors: tensors | {ending: change(tensors[ending])}


@pytest.mark.parametrize(
    ("case", "edit", "line"),
    [
        ("awq", without("qzeros"), r"no tensor named .*up_proj\.qzeros"),
        ("awq", changed("qweight", torch.t), r"qweight has the shape \[13, 192\], but the config implies \[192, 13\]"),
        ("gptq", changed("scales", lambda x: x[1:]), r"scales has the shape \[5, 104\], but .* \[6, 104\]"),
        ("gptq", changed("g_idx", lambda x: x.clamp(min=1)), "g_idx does not put 32 inputs in each group"),
        ("w4a16-asymmetric", without("weight_zero_point"), "no tensor named .*weight_zero_point"),
        ("fp8-block", changed("weight_scale_inv", torch.t), r"weight_scale_inv has the shape \[2, 3\], but .*\[3, 2\]"),
        ("fp8-tensor", without("weight_scale"), "no tensor named .*weight_scale"),
        ("fp8-tensor", changed("weight", lambda x: x.view(torch.float8_e5m2)), "stored as F8_E5M2, but .* F8_E4M3"),
        ("modelopt-nvfp4", without("weight_scale_2"), "no tensor named .*weight_scale_2"),
        ("mlx-4", without("biases"), r"no tensor named .*up_proj\.biases"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, case, edit, line):
    write_matrix(tmp_path, case, edit=edit)
    with pytest.raises(StartupError, match=line):
        Safetensors(tmp_path).matrix(NAME, ROWS, INPUTS)


def test_a_truncated_file_is_named(tmp_path):
    write_matrix(tmp_path, "awq")
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(StartupError, match=r"Cannot read the weights in .*model\.safetensors"):
        Safetensors(tmp_path)
