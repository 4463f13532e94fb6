"""Finding the classes that a config does not name, by reading the training script. It is not run to find them."""

import ast
import dataclasses
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

_LOG = logging.getLogger(__name__)

_PARAMETERS = {"model": "model_class", "data": "datamodule_class"}
_MAX_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class TrainingScript:
    """A file that calls `LightningCLI(...)`, or a class derived from it."""

    path: Path
    tree: ast.Module
    calls: tuple[ast.Call, ...]

    def classes(self, section: str) -> set[str | None]:
        """Return the import path that each call gives for "model" or "data", or None where it cannot be told."""
        position = list(_PARAMETERS).index(section)
        found: set[str | None] = set()
        for call in self.calls:
            given = [keyword.value for keyword in call.keywords if keyword.arg == _PARAMETERS[section]]
            found.update(self.import_path(ast.unparse(node)) for node in (*call.args[position : position + 1], *given))
        return found

    def import_path(self, name: str) -> str | None:
        """Return how to import what the script calls `name`. A script that trains when imported offers nothing."""
        first, dot, rest = name.partition(".")
        origins = {f"{origin}{dot}{rest}" for bound, origin in self._imports() if bound == first}
        is_defined = any(isinstance(node, ast.ClassDef) and node.name == first for node in self.tree.body)
        if is_defined and self._has_main_guard():
            origins.add(f"{self.path.stem}.{name}")
        return origins.pop() if len(origins) == 1 else None

    def make_importable(self) -> None:
        """Put the script's folder on the import path, as running it does."""
        if (folder := str(self.path.parent.resolve())) not in sys.path:
            sys.path.insert(0, folder)

    def _imports(self) -> Iterator[tuple[str, str]]:
        for node in ast.walk(self.tree):
            if isinstance(node, ast.ImportFrom) and node.module:
                package = f"{self.path.parent.name}." if node.level else ""
                yield from ((item.asname or item.name, f"{package}{node.module}.{item.name}") for item in node.names)
            elif isinstance(node, ast.Import):
                for item in node.names:
                    top = item.name.partition(".")[0]
                    yield (item.asname, item.name) if item.asname else (top, top)

    def _has_main_guard(self) -> bool:
        guards = [
            node for node in self.tree.body if isinstance(node, ast.If) and "'__main__'" in ast.unparse(node.test)
        ]
        deferred = [node for node in self.tree.body if node in guards or isinstance(node, ast.FunctionDef)]
        return bool(guards) and set(self.calls) <= {inner for node in deferred for inner in ast.walk(node)}


def find_training_scripts() -> list[TrainingScript]:
    """Return the scripts in the working directory or, if there are none, those in the folders directly inside it."""
    for pattern in ("*.py", "[!.]*/*.py"):
        if scripts := list(filter(None, map(_read, sorted(Path().glob(pattern))))):
            return scripts
    return []


def _read(path: Path) -> TrainingScript | None:
    try:
        source = path.read_bytes() if path.stat().st_size < _MAX_BYTES else b""
        if path.name.startswith("test_") or b"CLI" not in source:
            return None
        tree = ast.parse(source)
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        _LOG.debug("%s could not be read.", path, exc_info=True)
        return None
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("CLI")]
    return TrainingScript(path, tree, tuple(calls)) if calls else None
