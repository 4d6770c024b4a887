"""The pytest plugin of `make test-gpu`, whose time may run out: it saves each test's result as soon as it is known."""

import os
from itertools import chain, groupby, zip_longest

import pytest
import torch

from benchmarks.gpu.results import record, record_failure


class Reporter:
    """Records the reports that reach the main process."""

    def __init__(self):
        self._counted = False

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        if not self._counted:
            self._counted = True
            record("collected", "noted", tests=len(ids))

    def pytest_collectreport(self, report):
        if report.failed:
            record_failure(report.nodeid, "it cannot be collected", report.longreprtext)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            output = "".join(f"\n--- {title}\n{text}" for title, text in report.sections)
            record_failure(
                report.nodeid, crash.message if crash else str(report.longrepr), report.longreprtext + output
            )
        elif report.skipped or report.when == "call":
            record(report.nodeid, report.outcome)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Reporter())


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Takes a test from each file in turn, so that a run which is cut short has tried some of every file."""
    files = [list(tests) for _, tests in groupby(items, key=lambda item: item.path)]
    items[:] = [item for item in chain.from_iterable(zip_longest(*files)) if item is not None]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown():
    """Ends a process whose GPU a fault has made unusable, so that xdist gives the remaining tests a new one."""
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
