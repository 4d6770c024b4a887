"""Chooses the back end, and says which it is."""

from config.settings import Settings
from engine.kernels.interface import Backend
from engine.kernels.reference import ReferenceBackend


def choose_backend(settings: Settings, threads: int, reserve_bytes: int) -> Backend:
    return ReferenceBackend()
