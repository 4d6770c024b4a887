#!/usr/bin/env bash
# The body of `make test-gpu`: on_gpu.sh PYTHON [WHEELS]
# It leaves that Python's own packages as they are, builds nothing, and needs no network.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$1
unset TRITON_INTERPRET
tiny=()
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

if [[ -n ${REHEARSE:-} ]]; then
    export TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=
    tiny=(--tiny)
else
    "$python" -c 'import sys, torch
sys.exit(0 if torch.cuda.is_available() else f"torch {torch.__version__} finds no GPU. REHEARSE=1 does without.")'
fi

if (($# > 1)); then
    if [[ ! -d build/gpu-packages ]]; then
        pip=("$2"/pip-*.whl) # a wheel of pip runs as it is, where the Python has none
        "$python" "${pip[0]}/pip" install --quiet --no-index --no-deps --no-compile --root-user-action ignore \
            --target build/gpu-packages "$2"/*.whl || {
            echo "The wheels in $2 do not suit $("$python" --version). Run make gpu-wheels with GPU_PYTHON set." >&2
            exit 1
        }
    fi
    PYTHONPATH=$PWD/build/gpu-packages:$PYTHONPATH
fi

# Most of the time goes into compiling kernels. Each process takes about 1 GiB of the GPU.
OMP_NUM_THREADS=2 "$python" -m pytest --numprocesses auto --maxprocesses 12 --confcutdir tests/cuda tests/cuda
"$python" -m benchmarks.gpu "${tiny[@]}"
