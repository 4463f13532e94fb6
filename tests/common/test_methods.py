import copy
import functools
import inspect
import pickle

import pytest
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from lightning_forge.common.methods import Interceptor
from tests.compiler.models import Classifier

X = torch.ones(2)


def negate(method, *args, **kwargs):
    return -method(*args, **kwargs)


def linear(own_forward):
    module = nn.Linear(2, 2)
    if own_forward:
        module.forward = functools.partial(nn.Linear.forward, module)
    return module


@pytest.mark.parametrize("own_forward", [False, True])
def test_an_interceptor_gets_the_calls_and_leaves_no_trace(own_forward):
    module = linear(own_forward)
    expected, before = module(X), dict(vars(module))
    wrapper = Interceptor(module, "forward", negate).install()
    assert torch.equal(module(X), -expected)
    assert wrapper.uninstall()
    assert vars(module) == before


def test_one_that_is_wrapped_in_turn_only_forwards_once_uninstalled():
    expected = (module := linear(False))(X)
    inner = Interceptor(module, "forward", negate).install()
    module.forward = lambda x: 2 * inner(x)
    assert not inner.uninstall()
    assert torch.equal(module(X), 2 * expected)


@pytest.mark.parametrize("own_forward", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_runs_its_own_plain_method(duplicate, own_forward):
    Interceptor(module := linear(own_forward), "forward", negate).install()
    nn.init.zeros_((other := duplicate(module)).weight)
    assert torch.equal(other(X), other.bias)


def test_dynamo_traces_the_plain_method():
    expected = (module := linear(False))(X)
    Interceptor(module, "forward", negate).install()
    assert torch.equal(torch.compile(lambda x: module(x), backend="eager", fullgraph=True)(X), expected)


def test_lightning_sees_the_signature_and_what_is_overridden():
    signature = inspect.signature((model := Classifier()).training_step)
    for name in ("training_step", "configure_model"):
        Interceptor(model, name, negate).install()
    assert inspect.signature(model.training_step) == signature
    assert (is_overridden("training_step", model), is_overridden("configure_model", model)) == (True, False)
