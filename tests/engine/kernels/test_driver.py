"""Why torch finds no GPU, as a made-up driver library tells it."""

import subprocess

import pytest

from engine.kernels import gpu

SOURCE = 'extern "C" int cuInit(int) { return %d; }\nextern "C" int cuDriverGetVersion(int* v) { *v = %d; return 0; }'


@pytest.mark.parametrize(
    ("status", "version", "built_for", "present", "words"),
    [
        (
            0,
            12040,
            "13.0",
            True,
            "supports CUDA 12.4, and torch 2.13.0 needs CUDA 13; update the driver to version 580",
        ),
        (0, 13000, "14.0", True, "update the driver to one for CUDA 14"),
        (0, 13000, None, True, "has no CUDA; install its CUDA build"),
        (803, 13000, "13.0", True, "does not start (CUDA error 803)"),
        (100, 12040, "13.0", False, "CUDA_VISIBLE_DEVICES"),
        (None, None, None, False, "has no CUDA"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(tmp_path, monkeypatch, status, version, built_for, present, words):
    monkeypatch.setattr(gpu, "_LIBRARY", library := str(tmp_path / "driver.so"))
    if status is not None:
        command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=SOURCE % (status, version), text=True, check=True)
    found = gpu.explain_absence("2.13.0", built_for)
    assert found.present == present and words in found.reason
