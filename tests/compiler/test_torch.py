"""What the package assumes of torch's private APIs. test_cache.py covers the layout of Inductor's folder."""

import importlib

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from lightning_forge.compiler import _torch
from tests.compiler.models import Counting

X = torch.ones(3)


def test_activity_tells_of_graphs_breaks_and_recompiles():
    def function(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x

    activity, compiled = _torch.Activity(), torch.compile(function, backend="eager")
    assert not activity.is_new()
    compiled(X)
    assert activity.is_new()
    (first, *_), ((reason, stack),), counts = activity.read()
    assert (first.function, first.file, first.recompile_reason, first.failure) == ("function", __file__, None, None)
    assert first.seconds > 0
    assert ("graph_break" in reason, stack[0].filename, counts) == (True, __file__, (1, 0, 0))
    assert not activity.is_new()
    compiled(X.double())
    assert "dtype mismatch" in activity.read()[0][0].recompile_reason


def test_a_forbidden_break_raises_before_anything_runs():
    def function(x):
        x.add_(1)
        print(end="")

    x = torch.zeros(3)
    with pytest.raises(_torch.GraphBreak) as caught, _torch.dynamo_settings([], one_graph=True):
        torch.compile(function, backend="eager")(x)
    assert not x.any()
    assert _torch.user_stack(caught.value)[-1].filename == __file__


def test_a_backends_failure_has_a_known_type():
    with pytest.raises(_torch.CompilerFailure) as caught:
        torch.compile(lambda x: x.cos(), backend=lambda graph, inputs: 1 / 0)(X)
    assert not isinstance(caught.value, _torch.GraphBreak)


def test_inline_only_is_traced_into_but_never_compiled_alone():
    inner, backend = _torch.inline_only(lambda x: x.tan()), Counting()

    def outer(x):
        for _ in range(2):
            torch._dynamo.graph_break()  # in a loop, so this frame runs eagerly and Dynamo looks at those it calls
            x = inner(x)
        return x

    torch.compile(outer, backend=backend)(X)
    assert not backend.graphs
    torch.compile(lambda x: inner(x), backend=backend, fullgraph=True)(X)
    assert backend.count("tan") == 1


def test_integers_that_match_are_symbolic_at_once():
    compiled = torch.compile(lambda x, index: x * index, backend=(backend := Counting()))
    for index in range(2, 5):
        with _torch.dynamo_settings([r"L\['index'\]"], one_graph=False):
            compiled(X, index)
    assert len(backend.graphs) == 1


def test_disabled_functions_are_recognised():
    assert _torch.is_disabled(torch.compiler.disable(lambda: None))
    assert not _torch.is_disabled(torch.compile(lambda: None, backend="eager"))


def test_observers_and_the_backward_pass_are_noticed():
    seen = []

    def look(x):
        seen.append((_torch.is_observed(), _torch.is_in_backward(), _torch.is_in_ddp()))
        return x + 1

    look(X)
    with FlopCounterMode(display=False):
        look(X)
    make_fx(look)(X)
    (weight := nn.Parameter(X.clone())).register_hook(look)
    weight.sum().backward()
    assert seen == [(False, False, False), (True, False, False), (True, False, False), (False, True, False)]


def test_inductors_settings():
    config = importlib.import_module("torch._inductor.config")
    assert _torch.inductor_modes()["reduce-overhead"] == {"triton.cudagraphs": True}
    assert "max_autotune" in _torch.inductor_options()
    with _torch.eager_randomness():
        assert config.fallback_random
    assert not config.fallback_random


def test_the_toolchain_of_this_machine_is_found():
    assert _torch.dynamo_problem() is None
    assert _torch.cpp_compiler()
    assert not _torch.has_triton() or torch.accelerator.is_available()
