"""Rules for the tests themselves."""

import ast
from pathlib import Path

TESTS = Path(__file__).parent


def imported_names(source):
    """The dotted name of everything that the source imports, at any depth."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module or ''}.{alias.name}" for alias in node.names)


def imported_tests(source):
    return [name for name in imported_names(source) if any(part.startswith("test_") for part in name.split("."))]


def test_every_way_to_import_a_test_file_is_noticed():
    source = "import a.test_b\nfrom a import test_c\nfrom .test_d import e\ndef f():\n from a.test_g import h, i"
    assert imported_tests(source) == ["a.test_b", "a.test_c", "test_d.e", "a.test_g.h", "a.test_g.i"]
    assert imported_tests("from tests.engine.harness import latest_step") == []


def test_tests_import_shared_code_and_not_one_another():
    """What two test files need goes in a module beside them whose name does not begin with `test_`."""
    imports = {str(path.relative_to(TESTS)): imported_tests(path.read_text("utf-8")) for path in TESTS.rglob("*.py")}
    assert {path: names for path, names in imports.items() if names} == {}
