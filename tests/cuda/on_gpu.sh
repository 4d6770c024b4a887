#!/usr/bin/env bash
# The body of `make test-gpu`: on_gpu.sh PYTHON PACKAGE...
# It leaves that Python's torch and Triton as they are, builds nothing, and needs no network if build/wheels exists.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$1
shift
unset TRITON_INTERPRET
export PYTHONPATH=$PWD:$PWD/build/gpu-packages${PYTHONPATH:+:$PYTHONPATH}

"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else f"torch {torch.__version__} finds no GPU.")'

if ! "$python" -c 'import pytest, engine.core, tests.engine.harness' 2>/dev/null; then
    pip=(-m pip)
    source=()
    if [[ -d build/wheels ]]; then
        pip=(build/wheels/pip-*.whl) # a wheel of pip runs as it is, where the Python has none
        pip=("${pip[0]}/pip")
        source=(--no-index --find-links build/wheels)
    fi
    "$python" "${pip[@]}" install --quiet --upgrade --target build/gpu-packages --constraint constraints.txt \
        "${source[@]}" "$@" || {
        echo "Cannot install $*. Without a network, run make gpu-wheels elsewhere and bring build/wheels along." >&2
        exit 1
    }
fi

"$python" -m pytest --confcutdir tests/cuda tests/cuda
"$python" -m benchmarks.gpu
