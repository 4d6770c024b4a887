"""Counts what the CUDA back end costs, prints a table and then a line of JSON, and fails if a count is over its limit.

python -m tests.cuda.budget [--thorough]
"""

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from config.machine import default_threads
from tests.cuda.architectures import EVERY_VARIANT, KIB
from tests.cuda.budget import limits, mixers, serving, sums
from tests.cuda.budget.allocation import FORMATS, simulate_loading
from tests.cuda.budget.limits import CAPABILITIES, Count
from tests.cuda.budget.products import count_product

_MOST_PROCESSES = 8
# Between them, they have each kind of card. The hybrid has all the kernels of a dense model too.
_SERVED = [("dense", 86), ("experts", 90), ("hybrid", 120)]


def count_products(capability):
    counts = []
    for name, limit in limits.INSTRUCTIONS_PER_WEIGHT.items():
        loop = count_product(name, capability)
        counts += [
            Count("instructions_per_weight", name, capability, loop.per_weight, limit),
            Count("registers", name, capability, loop.code.registers),
            Count("spilled_bytes", name, capability, loop.code.spilled_bytes, 0),
            Count("barriers_in_the_loop", name, capability, loop.barriers),
        ]
    return counts


def count_mixers(capability):
    loop = mixers.gated_delta_loop(capability)
    counts = [Count("instructions_per_token", "gated delta", capability, loop, limits.GATED_DELTA_INSTRUCTIONS)]
    for mixer in (mixers.QWEN3, mixers.QWEN3_5):
        for step, rows in (("decode", 1), ("prompt", 200)):
            kib = mixers.attention_shared_bytes(mixer, capability, rows) / KIB
            case = f"{step}, heads of {mixer.head_size}"
            if capability == 90:  # which is no consumer card, and has its own tiles
                counts.append(Count("attention_shared_kib", f"{case}, on Hopper", capability, kib))
            else:
                counts.append(Count("attention_shared_kib", case, capability, kib, limits.ATTENTION_SHARED_KIB[step]))
    return counts


def count_order_faults(capability):
    found = {case: tuple(sums.order_faults(case, capability)) for case in sums.CASES}
    return [Count("sums_that_depend_on_rows", case, capability, len(own), 0, own) for case, own in found.items()]


def count_launches(name, capability):
    model = serving.MODELS[name]
    found = serving.count_launches(model, capability)
    limit = limits.LAUNCHES_PER_LAYER[name]
    layer = Count("launches_per_layer", name, capability, found.layer.total(), limit, (str(dict(found.layer)),))
    if model.hybrid:  # one layer does not stand for all
        return [layer]
    return [
        layer,
        Count("launches_per_step", f"{name}, one row", capability, found.step),
        Count("launches_per_step", f"{name}, a prompt, by the host", capability, found.prompt_step),
    ]


def count_late(name, capability, compiles):
    late = serving.late_compilations(serving.MODELS[name], capability, compiles)
    return [Count("compiled_after_ready", name, capability, len(late), 0, tuple(late))]


def launch_for_real(name, capability):
    serving.serve_compiled(serving.MODELS[name], capability)
    return []


def count_lost_memory():
    shares = {name: simulate_loading(name).lost_share for name in FORMATS}
    return [Count("percent_lost_to_allocation", name, None, 100 * shares[name], limits.LOST_PERCENT) for name in shares]


def count_compiled_code(capability, with_sums):
    """One process does all of this, so that no two compile the same kernel at once."""
    counts = count_products(capability) + count_mixers(capability)
    return counts + count_order_faults(capability) if with_sums else counts


def jobs(thorough):
    """Returns the functions that give the counts."""
    found = [partial(count_compiled_code, each, thorough or each in EVERY_VARIANT) for each in CAPABILITIES]
    for name in limits.LAUNCHES_PER_LAYER:
        capabilities = CAPABILITIES if thorough or not serving.MODELS[name].hybrid else [90]
        found += [partial(count_launches, name, each) for each in capabilities]
    if thorough:
        found += [partial(count_late, name, each, True) for name in serving.MODELS for each in CAPABILITIES]
    else:
        found += [partial(launch_for_real, "experts", 90), *(partial(count_late, *each, False) for each in _SERVED)]
    return [*found, count_lost_memory]


def run_alone(job):
    """Runs the job in a process of its own, since Triton remembers its driver and what it has compiled."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as own:
        return own.submit(job).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    thorough = "check the sums and serve every model on every architecture, with every kernel really compiled"
    parser.add_argument("--thorough", action="store_true", help=thorough)
    asked = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork
    with ProcessPoolExecutor(min(default_threads(), _MOST_PROCESSES), multiprocessing.get_context("fork")) as pool:
        counts = [count for found in pool.map(run_alone, jobs(asked.thorough)) for count in found]
    faults = limits.faults(counts)
    print(*limits.table(counts), *faults, json.dumps(limits.worst(counts)), sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
