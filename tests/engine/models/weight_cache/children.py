"""What the tests' child processes do. They are forked from one that has imported this, and return through a pipe."""

import ctypes
import os
import shutil
import signal
from pathlib import Path

from structlog.testing import capture_logs

from engine.kernels.cpu.weight_file_format import FileWriter
from tests.engine.models.weight_cache.caching import answer, flip_byte, model_folders, start

_NEW_USERS_AND_MOUNTS = 0x10000000 | 0x20000
_REMOUNT_READ_ONLY = 0x20 | 0x1
_libc = ctypes.CDLL(None)


def run(pipe, function, *arguments):
    pipe.send(function(*arguments))


def _before_append(name, action):
    """Calls `action` once, in the middle of writing the file of this name."""
    append = FileWriter.append

    def append_after_action(writer, buffers):
        if writer._path.name == name and writer.pieces:
            FileWriter.append = append
            action()
        return append(writer, buffers)

    FileWriter.append = append_after_action


def die_while_writing(model, cache):
    _before_append("layer-2-experts", lambda: os.kill(os.getpid(), signal.SIGKILL))
    start(model, cache)


def pause_while_writing(model, cache, paused, go_on):
    def pause():
        paused.set()
        go_on.wait()

    _before_append("layer-1", pause)
    engine, events = start(model, cache)
    return answer(engine), events


def repair_from_other_weights(model, cache):
    engine, _ = start(model, cache)
    [folder] = model_folders(cache)
    flip_byte(folder / "output", 70)
    weights = model / "model.safetensors"
    header_bytes = 8 + int.from_bytes(weights.read_bytes()[:8], "little")
    weights.write_bytes(weights.read_bytes()[:header_bytes].ljust(weights.stat().st_size, b"\1"))
    return answer(engine)


def on_own_disk(function, size, model, cache):
    """Calls `function` with a file system of this size at `cache`. Returns None if the system allows none."""
    cache.mkdir()
    user, group = os.getuid(), os.getgid()
    if _libc.unshare(_NEW_USERS_AND_MOUNTS):
        return None
    try:
        for name, text in ("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1"):
            Path("/proc/self", name).write_text(text)
    except PermissionError:
        return None
    if _libc.mount(b"none", bytes(cache), b"tmpfs", 0, f"size={size}".encode()):
        return None
    with capture_logs() as later_events:
        engine, events = function(model, cache)
        reply = answer(engine)
    return reply, events + later_events, [path.name for folder in model_folders(cache) for path in folder.iterdir()]


def fill_up_while_writing(model, cache):
    _before_append("layer-1", lambda: (cache / "ballast").write_bytes(bytes(shutil.disk_usage(cache).free)))
    return start(model, cache)


def start_read_only_and_damaged(model, cache):
    start(model, cache.with_name("writable"))
    shutil.copytree(cache.with_name("writable"), cache, dirs_exist_ok=True)
    [folder] = model_folders(cache)
    flip_byte(folder / "layer-0-experts", 70)
    assert _libc.mount(None, bytes(cache), None, _REMOUNT_READ_ONLY, None) == 0
    return start(model, cache)
