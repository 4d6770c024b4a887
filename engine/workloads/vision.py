"""Runs a slice of the vision tower before each step of generation, for the images that sequences wait for."""

from engine.images.feature_store import FeatureStore
from engine.scheduling.batch_share import WorkerTurn
from engine.scheduling.lanes import Lanes
from engine.scheduling.pacing import PromptPace
from engine.workloads.interface import StepReport, Workload, log_failed_step

_TOWER_SECONDS = 0.1  # between two looks at new messages, while no stream waits


class VisionWorkload(Workload):
    """Encodes images in slices, so that streams wait for the tower about as long as for a chunk of a prompt."""

    def __init__(self, store: FeatureStore, lanes: Lanes, pace: PromptPace) -> None:
        self.store = store
        self._lanes = lanes
        self._pace = pace

    @property
    def progress(self) -> int:
        return self.store.progress

    def reset_cache(self) -> None:
        """Drops the features that no sequence is about to read."""
        self.store.forget({key for lane in self._lanes.both for key in lane.wanted_images()})

    def run(self, turn: WorkerTurn, report: StepReport) -> None:
        active = self._lanes.for_turn(turn).in_slots
        paused = (self._lanes.interactive if turn.is_batch else self._lanes.batch).in_slots
        streams_wait = turn.is_short or any(sequence.decoding for sequence in active)
        if turn.is_short:
            seconds = turn.seconds
        elif streams_wait:
            seconds = self._pace.spare_seconds
        else:
            seconds = max(_TOWER_SECONDS, self._pace.last_step_seconds)
        try:
            self.store.advance(active, paused, seconds, contested=streams_wait)
        except Exception as error:
            assert self.store.encoding
            log_failed_step(1)
            for lane in self._lanes.both:
                report.failures += lane.fail_image(self.store.encoding, f"The vision tower failed: {error!r}")


class MissingTower(Workload):
    """Fails each request that has an image, in a worker whose vision tower could not be loaded.

    Such requests can arrive because the front end goes by the first worker, which may have had its tower.
    """

    def __init__(self, reason: str, lanes: Lanes) -> None:
        self.reason = reason
        self._lanes = lanes

    def run(self, turn: WorkerTurn, report: StepReport) -> None:
        scheduler = self._lanes.for_turn(turn)
        for key in scheduler.wanted_images():
            report.failures += scheduler.fail_image(key, f"The worker cannot read images, because {self.reason}.")
