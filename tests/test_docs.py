"""The Python in the README and the manual runs. A block marked `py` is a fragment, and only has to be plausible."""

import ast
import re
import sys
import types
from pathlib import Path

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXCERPT = re.compile(r"^<!-- (\S+) -->\n```\w+\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


@pytest.mark.heavy
@pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning",
    "ignore::UserWarning:torch",
    "ignore:.*not faster in int8",
    "ignore:Compiled steps run at",
)
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_the_examples_run(page, monkeypatch):
    source = Path(f"page_{page.stem.replace('-', '_')}.py").absolute()
    source.write_text("\n".join(blocks(page, "python")))
    module = types.ModuleType(source.stem)
    monkeypatch.setitem(sys.modules, source.stem, module)
    exec(compile(source.read_text(), source, "exec"), vars(module))


def does_something(fragment):
    body = ast.parse(fragment).body
    return bool(body) and all(isinstance(each.value, ast.Call) for each in body if isinstance(each, ast.Expr))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "py")], ids=name_of)
def test_the_fragments_are_code(page):
    assert [block for block in blocks(page, "py") if not does_something(block)] == []


def test_a_fragment_that_merely_parses_is_not():
    assert not does_something('--8 < --"examples/lora_sharded.py:train"')


def test_excerpts_are_as_in_their_files():
    excerpts = [found for page in PAGES for found in EXCERPT.findall(page.read_text())]
    assert "examples/lora_sharded.py" in dict(excerpts)
    assert [file for file, text in excerpts if text not in (ROOT / file).read_text()] == []


def test_no_page_needs_mkdocs_to_show_its_code():
    assert [name_of(page) for page in PAGES if re.search(r"--8 ?<|^!!!", page.read_text(), re.MULTILINE)] == []
