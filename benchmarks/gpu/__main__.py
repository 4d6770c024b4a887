"""Checks and times the CUDA back end, in stages that share a time limit. `make test-gpu` runs this.

python -m benchmarks.gpu [STAGE ...] [--out FOLDER] [--seconds N] [--rehearse] [--build]
"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from benchmarks.gpu.plan import Plan
from benchmarks.gpu.results import RunFiles
from benchmarks.gpu.stages import StageRunner, is_named, only, stages_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="a name, or its part before a slash; default: all")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-run"), help="the folder for the results")
    parser.add_argument("--seconds", type=float, default=570, help="within which the whole run ends")
    parser.add_argument("--rehearse", action="store_true", help="runs toy shapes under Triton's interpreter")
    parser.add_argument("--build", action="store_true", help="compiles the CPU kernels for this Python")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    plan = Plan(rehearse=args.rehearse, build=args.build)
    facts = plan.facts()
    known = [facts, *stages_of(plan.stages(cpus=1, card_gib=0))]
    for name in args.stages:
        if not any(is_named(stage, name) for stage in known):
            parser.error(f"there is no stage {name}; the stages are {', '.join(stage.name for stage in known)}")

    os.environ.pop("TRITON_INTERPRET", None)
    if args.rehearse:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    files = RunFiles(args.out)
    runner = StageRunner(files)
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: runner.stop())

    passed = runner.run(facts, min(deadline, time.monotonic() + facts.seconds))
    found = {result.case: result for result in files.results()}
    print(*(result for case, result in found.items() if case), sep="\n", flush=True)
    if "start" in found:  # the only result where there is no GPU
        sys.exit("No stage can run. REHEARSE=1 does without a GPU.")
    card_gib = found["card"].figures.get("free_gib", 0) if "card" in found else 0
    stages = plan.stages(len(os.sched_getaffinity(0)), card_gib)
    if chosen := only(stages, args.stages) if args.stages else stages:
        passed = runner.run(chosen, deadline) and passed

    print(f"\n{files.write_summary()}")
    if args.rehearse:
        print("This was a rehearsal: no sanitizer ran, and its figures say nothing about a GPU.")
    print(f"{'Every' if passed else 'Not every'} stage passed. The results are in {files.folder}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
