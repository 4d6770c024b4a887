"""On a server's PYTHONPATH, makes its real worker misbehave: on certain prompts, and by files in $SABOTAGE."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

CRASH, HANG_ONCE, CRAWL, RAISE, LOSE_THREAD = 666, 667, 668, 669, 670  # a prompt's first token


def sabotage(folder):
    if (folder / "no-start").exists():
        os._exit(3)

    from config.machine import FreeMemory
    from engine.execution.runner import Runner
    from engine.execution.stage import LastStage
    from engine.scheduling.scheduler import Schedule
    from engine.startup import building, cpu

    def launch(runner, schedule, before, run=Runner.launch, to_step=Schedule.to_step):
        return run(runner, to_step(schedule), before)

    def failing_at_its_end(step):
        def fail(void, collect=step.collect):
            collect(void)  # so that the others' grammars and chunks have moved on
            raise ValueError("sabotaged")

        step.collect = fail
        return step

    trap, hung = folder / "kill-among", folder / "hung"
    if (folder / "little-memory").exists():
        building.measure_memory = lambda: FreeMemory(700 << 20)
        cpu.free_memory = lambda: 700 << 20

    def sabotaged(runner, schedule, before):
        firsts = {chunk.sequence.tokens[0] for chunk in schedule.chunks}
        if CRASH in firsts:
            os._exit(70)
        if any(chunk.sequence.tokens[0] == RAISE and chunk.sequence.generated > 3 for chunk in schedule.chunks):
            return failing_at_its_end(launch(runner, schedule, before))
        if LOSE_THREAD in firsts and not (lost := folder / "lost").exists():
            lost.touch()
            threading.Thread(target=lambda: 1 / 0, name="doomed").start()
            time.sleep(3600)
        if (folder / "dawdle").exists():
            time.sleep(0.02)
        if HANG_ONCE in firsts and not hung.exists():
            hung.touch()
            time.sleep(3600)
        if CRAWL in firsts:  # a long step, whose layers advance
            until = time.monotonic() + float((folder / "crawl-seconds").read_text())
            while time.monotonic() < until:
                launch(runner, schedule, before)
                time.sleep(0.05)
        if trap.exists():  # dies once this many sequences are well under way, and dawdles until then
            if sum(chunk.sequence.generated > 5 for chunk in schedule.chunks) >= int(trap.read_text()):
                trap.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.1)
        return launch(runner, schedule, before)

    def sabotaged_stage(stage, spans, *others, forward=LastStage.forward):
        """Once a stream is well under way, hangs or breaks for good, as the file says."""
        if (fault := folder / "last-stage").exists() and any(span.start > 60 for span in spans):
            kind = fault.read_text()
            fault.unlink()
            if kind == "hang":
                time.sleep(3600)
            stage.wait = lambda: 1 / 0
            raise ValueError("sabotaged")
        return forward(stage, spans, *others)

    LastStage.forward = sabotaged_stage
    Runner.launch, Schedule.to_step = sabotaged, lambda schedule: schedule  # which still knows whole prompts


if "engine.worker" in sys.orig_argv:
    sabotage(Path(os.environ["SABOTAGE"]))
