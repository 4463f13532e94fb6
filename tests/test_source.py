"""Rules for the source as a whole. import-linter holds the order of its packages."""

import ast
import collections
import re

import pytest
from torch import nn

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


# Besides `_torch.py` and `_lightning.py`: tables of torch's functions, and the files for one other library.
TABLES = ("meta/recording/op_tables.py", "meta/recording/torch_special_cases.py", "strategies/operations.py")
LIBRARIES = ("transformers", "peft", "bitsandbytes", "torchao", "torchvision", "zero")
# A module's own tables are as good as public, and an ATen operator that is gone raises when its file is imported.
STABLE = {*vars(nn.Module()), "_hook"}
PYTHONS = {"_getframe", "_exit", "_make", "_fields", "_replace", "_operator", "_option_string_actions", "_reconstruct"}
OURS = {"_api", "_task"}


def is_private(name):
    return bool(re.fullmatch(r"_([a-z]\w+|C)", name)) and not name.startswith(("_forge", "_lightning_forge"))


def foreign_private_names(source):
    """The private names that a file uses and does not define. A string counts unless it is only a part of a name."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name)}
    own |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
    parts = {id(part) for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in nodes:
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("endswith", "removesuffix"):
            parts.update(map(id, node.args))
    used = []
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("aten", "_aten"):
            used.append(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in parts:
            used += node.value.split(".")
        elif isinstance(node, ast.Import | ast.ImportFrom) and "lightning_forge" not in ast.unparse(node):
            used += re.findall(r"\w+", ast.unparse(node))
    return set(filter(is_private, used)) - own - STABLE - PYTHONS - OURS


def test_private_names_of_other_packages_stay_in_the_named_files():
    named = ("_torch", "_lightning", *LIBRARIES)
    others = [path for path in FILES if path.stem not in named and not path.as_posix().endswith(TABLES)]
    found = {str(path.relative_to(ROOT)): foreign_private_names(path.read_bytes()) for path in others}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source", ["x._version", "torch._C.f()", "from torch._dynamo import config", "getattr(trainer, '_loops')"]
)
def test_a_private_name_would_be_found(source):
    assert len(foreign_private_names(source)) == 1
