"""Model folders that hold only JSON files."""

import json


def folder_with(path, **files):
    for name, content in files.items():
        (path / f"{name}.json").write_text(json.dumps(content))
    return path
