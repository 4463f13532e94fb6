"""What has been released keeps working. `public_api.txt` lists today's names, and `released/` those of each release."""

import dataclasses
import inspect
import itertools
from pathlib import Path

import pytest

import lightning_forge
from tests.helpers import ROOT, run_python

PINNED = Path(__file__).with_name("public_api.txt")


def call_of(function):
    signature = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return str(inspect.Signature(plain))


def is_ours(value):
    return getattr(value, "__module__", "").startswith("lightning_forge.")


def describe(name, value):
    if inspect.isfunction(value):
        yield f"{name}{call_of(value)}"
    elif issubclass(value, BaseException):
        yield f"{name} < {value.__base__.__name__}"
    elif dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value) if field.name[0] != "_")
    else:
        yield f"{name}{call_of(value.__init__) if is_ours(value.__init__) else ''}"
        own = (member for member in vars(value) if member.startswith(("forge_", "from_")))
        yield from (f"{name}.{member}{call_of(getattr(value, member))}" for member in own)


def surface():
    return [line for name in lightning_forge.__all__ for line in describe(name, getattr(lightning_forge, name))]


def test_names_and_signatures():
    assert surface() == PINNED.read_text().splitlines()


# Each has an upgrade step in the changelog.
NEW_DEFAULTS = {"check=False": "check=None"}


def parameters(line):
    """Return the name in a line of a listing, and each of its parameters as it is written."""
    name, _, rest = line.partition("(")
    return name, rest.removesuffix(")").split(", ") if rest else []


@pytest.mark.parametrize("release", sorted(PINNED.with_name("released").glob("*.txt")), ids=lambda path: path.stem)
def test_what_a_release_had_is_still_there(release):
    today = dict(map(parameters, surface()))
    for name, released in map(parameters, release.read_text().splitlines()):
        positional = list(itertools.takewhile(lambda parameter: not parameter.startswith("*"), released))
        assert today[name][: len(positional)] == positional, name
        keywords = [NEW_DEFAULTS.get(parameter, parameter) for parameter in released if not parameter.startswith("*")]
        assert set(keywords) <= set(today[name]), name


def test_every_name_is_in_the_reference_and_has_a_docstring():
    reference = (ROOT / "docs/api.md").read_text()
    for name in lightning_forge.__all__:
        assert f"::: lightning_forge.{name}\n" in reference
        assert getattr(lightning_forge, name).__doc__


IMPORT = """
import sys
import lightning.pytorch as pl, pytorch_lightning, torch, torch._dynamo.config, torch._inductor.config

def state():
    classes = (torch.Tensor, torch.nn.Module, torch.nn.Parameter, pl.LightningModule, pl.Trainer, pl.Callback)
    configs = (torch._dynamo.config.get_config_copy(), torch._inductor.config.get_config_copy())
    settings = (torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.get_rng_state().tolist())
    return [dict(vars(cls)) for cls in classes], configs, settings

before, loaded = state(), set(sys.modules)
import lightning_forge
assert state() == before
heavy = {"onnx", "onnxruntime", "onnxscript", "deepspeed", "megatron", "transformers"} & (sys.modules.keys() - loaded)
assert not heavy, heavy
print("clean")
"""


@pytest.mark.heavy
def test_importing_changes_nothing_and_loads_no_runtime():
    assert run_python("-c", IMPORT).stdout.strip().endswith("clean")
