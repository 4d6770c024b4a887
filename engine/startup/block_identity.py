"""Digests of all that decides a cached block's bytes, apart from its tokens, so that one on disk is never another's."""

import hashlib
import os
import platform
import secrets
import sys
from importlib import metadata
from itertools import chain
from pathlib import Path

import msgspec
import torch
import xxhash
from msgspec.structs import replace

from config.settings import Settings
from engine.messages import Start
from engine.models.checkpoints.gguf.header import is_gguf, shard_names
from engine.startup.components import Components

# Raise it with any change in Python that alters a bit of a block. The native kernels are known by their file.
ARITHMETIC = 1
_SUFFIXES = (".safetensors", ".json", ".py")  # weights, configs, processors and a model's own code
_SETTINGS = {"dtype", "quantization", "kv_cache_dtype", "attention", "trust_remote_code"}


class BlockIdentity:
    """It is made before the weights load, and asked after. Files that were replaced in between vouch for nothing."""

    def __init__(self, settings: Settings, start: Start) -> None:
        self._settings, self._start = settings, start
        self._stamps = self._stamp()

    def digests(self, components: Components) -> tuple[bytes, dict[int, bytes]]:
        """That of the model as it runs here, and one for each adapter."""
        settings, spec, draft, plan = self._settings, self._start.spec, self._start.draft, components.plan
        specs = [replace(spec, adapters=()), *([draft.spec] if draft else [])]
        native = sys.modules.get("engine.kernels.cpu._native")
        facts = [
            ARITHMETIC,
            [[(path.suffix, _content(path)) for path in files] for files in self._weights()],
            specs,
            settings.model_dump(include=_SETTINGS | ({"max_image_tokens"} if spec.vision else set())),
            plan.max_model_len if any(each.dynamic_rope or each.long_rope_from for each in specs) else None,
            repr((plan.precision, plan.layout.groups, plan.layout.block_bytes)),
            components.backend.name,
            native and (native.instruction_sets()[0] if settings.kernels == "auto" else settings.kernels),
            native and native.__file__ and _content(Path(native.__file__)),
            [platform.machine(), platform.libc_ver(), torch.backends.cpu.get_cpu_capability()],
            [metadata.version(name) for name in ("torch", "transformers", "pillow")],
        ]
        adapters = {place: _digest([each.pairs, _content(Path(each.file))]) for place, each in enumerate(spec.adapters)}
        return _digest(facts) if self._stamp() == self._stamps else secrets.token_bytes(), adapters

    def _weights(self) -> list[list[Path]]:
        folders = [self._start.folder, *([self._start.draft.folder] if self._start.draft else [])]
        return [_files_of(Path(folder)) for folder in folders]

    def _stamp(self) -> list[tuple[int, int, int]]:
        paths = [*chain(*self._weights()), *(Path(adapter.file) for adapter in self._start.spec.adapters)]
        stats = map(os.stat, filter(os.path.exists, paths))  # the loader says what is missing
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]


def _files_of(model: Path) -> list[Path]:
    if is_gguf(model):
        return [model.with_name(name) for name in shard_names(model.name)]
    return sorted(path for path in model.glob("*") if path.suffix in _SUFFIXES and path.is_file())


def _content(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _digest(facts: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(facts, order="deterministic")).digest()
