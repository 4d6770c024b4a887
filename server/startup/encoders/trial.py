"""Has a child process load and run an encoder as the worker would, without downloading its weights."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
from msgspec.structs import replace

from config.errors import StartupError
from engine.models.encoder_spec import Dense
from server.startup.encoders.files import EncoderModel
from server.startup.hub import HubFiles


def try_encoder(model: EncoderModel) -> None:
    """Raises StartupError if a child process cannot load and run the model.

    A file that is still on the hub is stood in for by its real header, with a hole where its values would be.
    """
    files = model.files
    spec = model.spec
    with tempfile.TemporaryDirectory() as temporary:
        if isinstance(files, HubFiles) and (absent := files.absent(model.weight_files)):
            from server.startup.download import write_hollow_weights

            shutil.copytree(files.folder, temporary, copy_function=_link, dirs_exist_ok=True)
            for file in absent:
                write_hollow_weights(files.name, files.commit, file, Path(temporary, file))
            head = [
                replace(layer, folder=layer.folder.replace(spec.folder, temporary))
                if isinstance(layer, Dense)
                else layer
                for layer in spec.head
            ]
            spec = replace(spec, folder=temporary, head=tuple(head))
        command = [sys.executable, "-P", "-m", "engine.embedding.trial"]
        child = subprocess.run(command, input=msgspec.json.encode(spec).decode(), capture_output=True, text=True)
    if child.returncode:
        lines = child.stderr.strip().splitlines() or [f"Trying it ended in status {child.returncode}."]
        raise StartupError(lines[-1].replace(temporary, model.spec.folder))


def _link(source: str, target: str) -> None:
    Path(target).symlink_to(source)
