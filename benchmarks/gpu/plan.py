"""The stages of `make test-gpu`, and their shares of its time.

Most of the time goes into compiling. So all that times nothing runs first, side by side on all the cores, and fills
Triton's cache as it goes. Then each stage that times something has the machine to itself.
"""

import os
import shutil
import sys
from dataclasses import dataclass, replace

from benchmarks.gpu.stages import InTurn, Part, Stage, Together

FACTS_SECONDS = 45  # at most. The first import of torch on a machine can be slow.
_UNTIMED_SECONDS = 240
_ROOMY_GIB = 60  # with less free on the card, the self-checks take turns
# The shapes and formats that are timed, with whether the model has an MTP head.
_TIMED = [
    ("qwen3.5-9b", "q4_k", True),
    ("qwen3-30b-a3b", "q4_k", False),
    ("qwen3.5-9b", "bf16", True),
    ("qwen3-30b-a3b", "bf16", False),
]
# Those that are only checked, for their windows, sinks and latent attention.
_CHECKED = [("gpt-oss-20b", "mxfp4", False), ("glm-4.7-flash", "awq", False)]
_EXACT_TESTS = "tests/cuda/test_one_answer.py"
_PLACEMENT_TESTS = "tests/cuda/test_placements.py"
_EXACT_PLACEMENT_TESTS = f"{_EXACT_TESTS}::test_no_load_changes_a_bit_of_a_split_model"  # which need the CPU kernels
_PLACEMENTS = "cpu-experts", "cpu-layers", "two-stages"
_NEED_NO_GPU = "test_compile*.py", "test_budget*.py", "test_benchmark*.py"  # tests that CI runs just as well
_SHARED_CORES = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}
_YIELDING = ["nice", "-n", "10"]  # to the stages whose compiling the timed ones depend on


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Makes the stages for one machine."""

    rehearse: bool  # with toy shapes, under Triton's interpreter
    build: bool  # the CPU kernels have to be compiled

    def facts(self) -> Stage:
        return Stage("facts", FACTS_SECONDS, self._program("facts", *self._tiny))

    def stages(self, cpus: int, card_gib: float) -> Part:
        """All that follows the facts, on a host with so many processors and a card with so much memory free."""
        # A process that compiles takes a core, and up to 2 GiB of the card.
        processes = max(1, min(cpus // 4, int(card_gib) // 12))
        checks = [self._self_check(*model) for model in (*_TIMED, *_CHECKED)]
        untimed: list[Part] = [
            Together(checks) if card_gib >= _ROOMY_GIB else InTurn(checks),
            self._exact_tests(min(3, processes)),
            self._other_tests(2 * processes),
            InTurn([self._compile(processes), self._memcheck(processes)]),
            self._racecheck(max(1, processes // 2)),
        ]
        placed = [*map(self._placement_check, _PLACEMENTS), self._placement_tests()]
        need_native: list[Part] = [Together(placed) if card_gib >= _ROOMY_GIB else InTurn(placed)]
        if self.build:
            need_native.insert(0, Stage("cpu/build", 60, self._program("build_native")))
        untimed.append(InTurn(need_native))
        timed = [
            Stage("kernels", 45, self._kernels("published")),
            *(self._model(shape, stored) for shape, stored, _ in _TIMED),
            *(self._mtp(shape, stored) for shape, stored, has_head in _TIMED if has_head),
            *(Stage(f"placements/{kind}", 30, self._program("placements", kind, *self._tiny)) for kind in _PLACEMENTS),
            Stage("cpu/steps", 45, self._program("cpu", *self._tiny)),
        ]
        if self.rehearse:  # a machine without a GPU may have few cores
            return InTurn([*untimed, *timed])
        return InTurn([Together(untimed), *timed])

    def _self_check(self, shape: str, stored: str, has_head: bool) -> Stage:
        command = self._program("models", shape, stored, "--check", *self._tiny)
        if has_head:
            command.append("--mtp")
        return Stage(f"self-check/{shape}-{stored}", 40, command, _SHARED_CORES)

    def _placement_check(self, kind: str) -> Stage:
        return Stage(f"self-check/{kind}", 40, self._program("placements", kind, "--check", *self._tiny), _SHARED_CORES)

    def _placement_tests(self) -> Stage:
        stage = self._tests("pytest/placements", [*self._pytest(processes=3), _EXACT_PLACEMENT_TESTS, _PLACEMENT_TESTS])
        return replace(stage, seconds=120)

    def _exact_tests(self, processes: int) -> Stage:
        return self._tests(
            "pytest/exact", [*self._pytest(processes), _EXACT_TESTS, f"--deselect={_EXACT_PLACEMENT_TESTS}"]
        )

    def _other_tests(self, processes: int) -> Stage:
        command = [*_YIELDING, *self._pytest(processes), "tests/cuda", f"--ignore={_EXACT_TESTS}"]
        command.append(f"--ignore={_PLACEMENT_TESTS}")
        command += [f"--ignore-glob=tests/cuda/{pattern}" for pattern in _NEED_NO_GPU]
        if not self.rehearse:  # a test that hangs ends its process, and xdist starts another
            command += ["-o", "faulthandler_timeout=150", "-o", "faulthandler_exit_on_timeout=true"]
        return self._tests("pytest/others", command)

    def _tests(self, name: str, command: list[str]) -> Stage:
        # The host's own plugins were not made for our pytest.
        return Stage(name, _UNTIMED_SECONDS, command, _SHARED_CORES | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})

    def _pytest(self, processes: int) -> list[str]:
        command = [sys.executable, "-m", "pytest", "--confcutdir=tests/cuda", "--continue-on-collection-errors"]
        command += ["-p", "xdist.plugin", "-p", "tests.cuda.reporting", "-p", "no:cacheprovider"]
        command += [f"--numprocesses={processes}", "--maxschedchunk=1", "--max-worker-restart=100"]
        return [*command, "--verbose", "--tb=short"]

    def _compile(self, processes: int) -> Stage:
        command = self._kernels("published", "--untimed", "--processes", str(processes))
        return Stage("kernels/compile", 150, command, _SHARED_CORES)

    def _memcheck(self, processes: int) -> Stage:
        # Each tensor gets an allocation of its own, or reading past its end would stay within one of torch's.
        environment = _SHARED_CORES | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return Stage("memcheck", 90, self._sanitized("memcheck", "published", processes), environment)

    def _racecheck(self, processes: int) -> Stage:
        return Stage("racecheck", 120, self._sanitized("racecheck", "small", processes), _SHARED_CORES)

    def _model(self, shape: str, stored: str) -> Stage:
        return Stage(f"models/{shape}-{stored}", 45, self._program("models", shape, stored, *self._tiny))

    def _mtp(self, shape: str, stored: str) -> Stage:
        return Stage(f"models/{shape}-{stored}-mtp", 25, self._program("models", shape, stored, "--mtp", *self._tiny))

    def _sanitized(self, tool: str, sizes: str, processes: int) -> list[str]:
        """Runs every kernel once under one of compute-sanitizer's tools. A rehearsal has to do without the tool."""
        command = self._kernels(sizes, "--untimed", "--processes", str(processes))
        if self.rehearse:
            return command
        places = os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"])
        sanitizer = shutil.which("compute-sanitizer", path=places) or "compute-sanitizer"
        options = ["--tool", tool, "--target-processes", "all", "--error-exitcode", "9", "--print-limit", "20"]
        options += ["--show-backtrace", "device"]
        if tool == "memcheck":
            options += ["--report-api-errors", "no"]  # libraries probe the driver with calls that they expect to fail
        return [sanitizer, *options, *command]

    def _kernels(self, sizes: str, *options: str) -> list[str]:
        return self._program("kernels", "--sizes", "tiny" if self.rehearse else sizes, *options)

    def _program(self, module: str, *arguments: str) -> list[str]:
        return [sys.executable, "-m", f"benchmarks.gpu.{module}", *arguments]

    @property
    def _tiny(self) -> list[str]:
        return ["--tiny"] if self.rehearse else []
