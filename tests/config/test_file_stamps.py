import os
import shutil

import pytest

from config.file_stamps import FilesChangedError, FileStamps
from tests.e2e.live import wait_until


@pytest.fixture
def folder(tmp_path):
    """A model that was saved at least one tick of the file system's clock ago."""
    (folder := tmp_path / "model").mkdir()
    for name in "config.json", "model.safetensors":
        (folder / name).write_text("old")
    clock, saved = tmp_path / "clock", (folder / "model.safetensors").stat().st_ctime_ns
    wait_until(lambda: clock.touch() or clock.stat().st_ctime_ns > saved, "the clock")
    return folder


def overwrite_keeping_size_and_time(path):
    before = path.stat()
    path.write_text("new")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_by_a_copy_of_the_same_time(path):
    os.replace(shutil.copy2(path, path.with_name("copy")), path)


@pytest.mark.parametrize("change", [overwrite_keeping_size_and_time, replace_by_a_copy_of_the_same_time, os.unlink])
def test_any_way_to_change_a_file_shows(folder, change):
    weights = folder / "model.safetensors"
    stamps = [FileStamps.of(folder), FileStamps.of(weights)]
    assert [each.changed() for each in stamps] == [[], []]
    change(weights)
    assert [each.changed() for each in stamps] == [[weights], [weights]]


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *((name, True) for name in ("generation_config.json", "adapter_config.json", "adapter_model.safetensors")),
        *((name, True) for name in ("tokenizer.json", "chat_template.jinja", "1_Pooling/config.json")),
        *((name, False) for name in ("README.md", "trainer_state.json", "log.txt", "checkpoint-5/model.safetensors")),
    ],
)
def test_a_new_file_counts_only_if_a_model_is_read_from_it(folder, name, counts):
    stamps = FileStamps.of(folder)
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).touch()
    assert stamps.changed() == ([folder / name] if counts else [])


def test_what_changed_between_two_stampings_still_shows_but_a_download_does_not(folder):
    downloaded = folder.parent / "model.gguf"
    found = FileStamps.of(folder, downloaded)
    downloaded.touch()
    (folder / "chat_template.jinja").touch()
    with pytest.raises(FilesChangedError, match=r"since they were read: \S+/chat_template.jinja\.$"):
        (found | FileStamps.of(folder, downloaded)).check()
