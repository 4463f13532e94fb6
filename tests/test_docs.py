"""The Python in the README and the manual runs. A block marked `py` is a fragment, and only has to parse."""

import ast
import re
import sys
import types
from pathlib import Path

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.heavy
@pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning",
    "ignore::UserWarning:torch",
    "ignore:.*not faster in int8",
    "ignore:Compiled steps run at",
)
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_examples_run(page, monkeypatch):
    source = Path(f"page_{page.stem.replace('-', '_')}.py").absolute()
    source.write_text("\n".join(blocks(page, "python")))
    module = types.ModuleType(source.stem)
    monkeypatch.setitem(sys.modules, source.stem, module)
    exec(compile(source.read_text(), source, "exec"), vars(module))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "py")], ids=lambda page: page.name)
def test_the_fragments_parse(page):
    assert all(ast.parse(block).body for block in blocks(page, "py"))
