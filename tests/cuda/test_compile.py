"""Every kernel compiles for Ampere and Hopper. This needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The shared memory that a program may have. sm_80 has 163 KiB, but sm_86 and sm_89 get the same code and have less.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


@pytest.fixture(scope="module")
def compilers():
    """Processes, since the interpreter is chosen at import, and so that both run at once."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    options = {"env": environment, "cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    processes = {
        c: subprocess.Popen([sys.executable, "-m", "tests.cuda.compiler", str(c)], **options) for c in SHARED_BYTES
    }
    yield processes
    for process in processes.values():
        process.kill()
        process.wait()


@pytest.fixture(scope="module", params=list(SHARED_BYTES), ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(capability, compilers):
    output, _ = compilers[capability].communicate()
    assert compilers[capability].returncode == 0, "the compiler's error is in the captured stderr"
    return [json.loads(line) for line in output.splitlines()]


def test_every_kernel_compiles_and_fits_in_shared_memory(kernels, capability):
    assert all(kernel["binary_bytes"] for kernel in kernels)
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > SHARED_BYTES[capability]] == []
    assert {"attend", "rotate_and_store", "store_latent", "multiply"} < {
        kernel["kernel"] for kernel in kernels if "bf16" in kernel["types"]
    }


def test_attention_reads_ahead_in_16_byte_pieces_and_multiplies_on_tensor_cores(kernels):
    attention = [kernel for kernel in kernels if kernel["kernel"] == "attend"]
    assert {kernel["constants"]["cache"] for kernel in attention} == {"bf16", "fp16", "fp32", "int8"}
    for kernel in attention:
        assert kernel["wide_async_copies"], kernel
        assert kernel["tensor_cores"] == (kernel["constants"]["cache"] != "fp32"), kernel


def test_quantized_matrices_and_experts_multiply_on_tensor_cores(kernels):
    products = [kernel for kernel in kernels if kernel["kernel"] == "multiply"]
    assert {kernel["constants"]["operands"] for kernel in products} == {"bf16", "fp16", "fp32"}
    assert all(kernel["tensor_cores"] == (kernel["constants"]["operands"] != "fp32") for kernel in products)
