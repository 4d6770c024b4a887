"""Every kernel compiles for each architecture. This needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.architectures import ARCHITECTURES, EVERY_VARIANT, KIB

SHARES = [(86, 89), (90, 80, 120)]  # of two processes


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """By architecture. It takes processes, since the interpreter is chosen at import."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    folder = tmp_path_factory.mktemp("compiled")
    processes = []
    for share in SHARES:
        command = [sys.executable, "-m", "tests.cuda.compiler", folder, *map(str, share)]
        processes.append(subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[2]))
    try:
        assert [process.wait() for process in processes] == [0, 0], "the compiler's error is in the captured stderr"
    finally:
        for process in processes:
            process.kill()
    return {capability: json.loads((folder / f"{capability}.json").read_text()) for capability in ARCHITECTURES}


@pytest.fixture(params=EVERY_VARIANT, ids="sm_{}".format)
def kernels(request, compiled):
    return compiled[request.param]


@pytest.mark.parametrize("capability", ARCHITECTURES, ids="sm_{}".format)
def test_every_kernel_compiles_and_fits_in_shared_memory(compiled, capability):
    kernels = compiled[capability]
    most_bytes = ARCHITECTURES[capability].shared_bytes - KIB
    assert all(kernel["binary_bytes"] for kernel in kernels)
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > most_bytes] == []
    assert {"attend", "rotate_and_store", "store_latent", "multiply"} < {
        kernel["kernel"] for kernel in kernels if "bf16" in kernel["types"]
    }


def test_attention_reads_ahead_in_16_byte_pieces_and_multiplies_on_tensor_cores(kernels):
    attention = [kernel for kernel in kernels if kernel["kernel"] == "attend"]
    assert {kernel["constants"]["cache"] for kernel in attention} == {"bf16", "fp16", "fp32", "int8"}
    for kernel in attention:
        assert kernel["wide_async_copies"], kernel
        assert kernel["tensor_cores"] == (kernel["constants"]["cache"] != "fp32"), kernel


@pytest.mark.parametrize("capability", ARCHITECTURES, ids="sm_{}".format)
def test_as_many_programs_of_attention_fit_in_a_multiprocessor_as_its_plan_counts_on(compiled, capability):
    for kernel in compiled[capability]:
        if kernel["kernel"] == "attend":
            needed = int(kernel["constants"]["resident"]) * (kernel["shared_bytes"] + KIB)
            assert needed <= ARCHITECTURES[capability].shared_bytes, kernel


def test_attention_has_no_sum_of_floats_whose_order_a_layout_could_change(kernels):
    summing = {kernel["kernel"] for kernel in kernels if kernel["float_sums"]}
    assert "store_latent" in summing and "attend" not in summing


def test_quantized_matrices_and_experts_multiply_on_tensor_cores(kernels):
    products = [kernel for kernel in kernels if kernel["kernel"] == "multiply"]
    assert {kernel["constants"]["operands"] for kernel in products} == {"bf16", "fp16", "fp32"}
    assert all(kernel["tensor_cores"] == (kernel["constants"]["operands"] != "fp32") for kernel in products)
