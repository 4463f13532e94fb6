"""Rules for the source as a whole. import-linter holds the order of its packages."""

import ast
import collections

from tests.helpers import ROOT

FILES = sorted((ROOT / "lightning_forge").rglob("*.py"))
NODES = [(path.relative_to(ROOT), node) for path in FILES for node in ast.walk(ast.parse(path.read_bytes()))]
CORES = ("lightning_forge.meta.", "lightning_forge.compiler.", "lightning_forge.exporter.")


def imports():
    for path, node in NODES:
        if isinstance(node, ast.Import):
            yield from ((path, item.name, None) for item in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((path, node.module, item.name) for item in node.names)


def test_no_two_classes_share_a_name():
    files = collections.defaultdict(set)
    for path, node in NODES:
        if isinstance(node, ast.ClassDef):
            files[node.name.lstrip("_")].add(str(path))
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}


def test_nothing_imports_unittest():
    assert [path for path, module, _ in imports() if module.partition(".")[0] == "unittest"] == []


def test_nothing_searches_the_garbage_collectors_objects():
    searches = {"get_objects", "get_referrers", "get_referents"}
    attributes = [path for path, node in NODES if isinstance(node, ast.Attribute) and node.attr in searches]
    assert attributes + [path for path, _, name in imports() if name in searches] == []


def test_no_folder_holds_much_more_than_a_dozen_files():
    counts = collections.Counter(path.parent.relative_to(ROOT) for path in FILES if not path.name.startswith("__"))
    assert {folder: count for folder, count in counts.items() if count > 14} == {}


def test_the_command_line_and_the_strategies_use_the_cores_through_their_packages():
    outer = [(path, module) for path, module, _ in imports() if path.parts[1] in ("cli", "strategies")]
    assert [(path, module) for path, module in outer if module.startswith(CORES)] == []
