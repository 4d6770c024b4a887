#!/usr/bin/env bash
# The body of `make test-gpu`: on_gpu.sh PYTHON [WHEELS], with OUT, STAGES, LIMIT and REHEARSE in the environment.
# It leaves that Python's own packages as they are, and needs no network.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$1
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
unset PYTHONDONTWRITEBYTECODE # or each of some fifty processes would compile the packages anew
read -ra options <<<"${STAGES:-}"
options+=(--out "${OUT:-build/gpu-run}")

if [[ -n ${REHEARSE:-} ]]; then
    options+=(--rehearse)
    : "${LIMIT:=7200}"
fi

if (($# > 1)); then
    # The folder is named after the wheels and the Python, and appears only when it is whole.
    packages=$PWD/build/gpu-packages/$({ ls "$2" && "$python" --version; } | cksum | cut -d ' ' -f 1)
    if [[ ! -d $packages ]]; then
        pip=("$2"/pip-*.whl) # a wheel of pip runs as it is, where the Python has none
        rm -rf "$packages.part"
        "$python" "${pip[0]}/pip" install --quiet --no-index --no-deps --no-compile --root-user-action ignore \
            --disable-pip-version-check --target "$packages.part" "$2"/*.whl || {
            echo "The wheels in $2 do not suit $("$python" --version). Run make gpu-wheels with GPU_PYTHON set." >&2
            exit 1
        }
        mv "$packages.part" "$packages"
    fi
    PYTHONPATH=$packages:$PYTHONPATH
    options+=(--build)
fi

exec "$python" -m benchmarks.gpu "${options[@]}" --seconds $((${LIMIT:-570} - SECONDS))
