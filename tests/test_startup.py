"""What importing the package does, and leaves alone."""

import warnings

import pytest

from lightning_forge import ForgeWarning, _startup
from tests.helpers import run_python

# Each order of imports runs in a fork of one process that has only torch, which takes most of the time.
MESSAGES = """
import importlib, logging, os, sys, torch, torch._dynamo, torchmetrics

def messages_reach(namespace, order):
    modules = {name: importlib.import_module(name) for name in order}
    seen, handler = [], logging.Handler()
    handler.emit = seen.append
    logging.getLogger(namespace).addHandler(handler)
    modules[namespace].Trainer(accelerator="cpu", logger=False)
    registered = "forge_fsdp2" in modules[namespace].strategies.StrategyRegistry
    is_real = type(sys.modules["lightning_utilities.core.rank_zero"].log) is logging.Logger
    return registered and is_real and any("GPU available" in record.getMessage() for record in seen)

new, old, ours = "lightning.pytorch", "pytorch_lightning", "lightning_forge"
for namespace, order in ((new, [new, ours]), (new, [ours, new]), (old, [old, ours])):
    if os.fork() == 0:
        os._exit(not messages_reach(namespace, order))
    assert os.wait()[1] == 0, order
"""


@pytest.mark.slow
@pytest.mark.heavy
def test_lightning_keeps_its_logger_and_its_messages():
    run_python("-c", MESSAGES)


@pytest.mark.parametrize(("version", "count"), [("2.16.9+cu130", 0), ("2.17.0.dev20270101", 1), ("3.0.0", 1)])
def test_a_newer_torch_than_any_tested_gives_a_warning(version, count):
    with warnings.catch_warnings(record=True, action="always") as caught:
        _startup.warn_if_untested(version)
    assert [(warning.category, version in str(warning.message)) for warning in caught] == [(ForgeWarning, True)] * count
