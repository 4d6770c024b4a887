"""Keys with names, and the settings of the data folder."""

import argparse

import pytest

from config.errors import SettingError
from config.loading import load_settings
from config.settings import Settings


def load(**flags):
    return load_settings(argparse.Namespace(model_argument=None, **flags))


def labels(settings):
    return {key.secret: key.label for key in settings.keys}


def test_a_name_needs_a_space_which_no_key_has_and_unnamed_keys_keep_their_places():
    keys = labels(Settings(api_key="ada: a:1, b:2,c=3,team.x@y:   d,e:"))
    assert keys == {"a:1": "ada", "b:2": "key-2", "c=3": "key-3", "d": "team.x@y", "e:": "key-5"}


def test_a_key_file_may_name_a_key_that_a_flag_gave_first(tmp_path):
    (path := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfbo: two  # a comment\r\n\r\nada: one\r\n")
    assert list(labels(load(api_key=["one"], api_key_file=str(path))).items()) == [("one", "ada"), ("two", "bo")]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("a: SECRET,a: other", "keys 1 and 2 have the same name"),
        ("key-2: SECRET,other", "keys 1 and 2 have the same name"),
        ("a: SECRET,b: SECRET", "key 2 already has another name"),
        ("a b: SECRET", "the name of key 1"),
        ("a: SECRET more", "key 1 holds a space"),
    ],
)
def test_a_bad_name_is_refused_without_quoting_the_key(keys, said):
    with pytest.raises(SettingError, match=said) as error:
        load(api_key=[keys])
    assert "SECRET" not in str(error.value)


def test_a_disk_cache_needs_a_folder():
    with pytest.raises(SettingError, match=r"disk-cache-budget '1g' \(from --disk-cache-budget\).*Set --data-dir"):
        load(disk_cache_budget="1g")
    assert load(disk_cache_budget="1g", data_dir="~/x").data_dir.startswith("/")
