"""What the package assumes of torch's private APIs. test_cache.py covers the layout of Inductor's folder."""

import functools
import importlib
import random

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lightning_forge.compiler import _torch
from tests.compiler.models import Counting
from tests.helpers import run_python

X = torch.ones(3)


def traced(function, backend, *sources):
    """Return `function` as `Compile` traces it, and as it looks up its graphs."""
    compiled, look_up = _torch.compile_with(torch.compile, function, lambda _: backend, backend="eager")
    return _torch.tracing(sources)(compiled), look_up


def test_a_graph_break_raises_before_anything_runs():
    def function(x):
        x.add_(1)
        print(end="")

    x = torch.zeros(3)
    with pytest.raises(Exception, match="print") as caught:
        traced(function, Counting())[0](x)
    assert not x.any()
    assert (_torch.is_graph_break(caught.value), _torch.is_from_tracing(caught.value)) == (True, True)
    assert _torch.user_stack(caught.value)[-1].filename == __file__


def test_a_backends_failure_is_no_graph_break_and_holds_its_cause():
    with pytest.raises(Exception, match="division") as caught:
        traced(lambda x: x.cos(), lambda graph, inputs: 1 / 0)[0](X)
    assert not _torch.is_graph_break(caught.value)
    assert isinstance(caught.value.inner_exception, ZeroDivisionError)


def test_a_look_up_runs_the_graphs_that_exist_and_makes_none():
    compiled, look_up = traced(lambda x: x.tan(), backend := Counting())
    before = _torch.counts()
    look_up(X)
    compiled(X)
    look_up(X)
    look_up(X.double())
    with torch.compiler.set_stance("force_eager"):
        look_up(X)
    assert (len(backend.graphs), backend.runs, _torch.counts()[0] - before[0]) == (1, 2, 1)


def test_a_backend_learns_what_the_trace_has_read():
    def backend(graph, inputs):
        facts.append(_torch.TraceFacts(graph))
        return graph

    facts = []
    compiled, _ = traced(lambda x, rate: x * rate * random.uniform(1, 2) if rate > 1 else x * rate, backend)
    for rate in (0.5, 1.5):
        compiled(X, rate)
    assert (facts[0].input_sources, facts[0].failed_guard, facts[0].draws_in_python) == (["L['x']"], None, False)
    assert ("rate == 0.5" in facts[1].failed_guard, facts[1].draws_in_python) == (True, True)
    assert "L['rate']" in facts[0].values_read


def test_integers_that_match_are_symbolic_at_once():
    compiled, _ = traced(lambda x, index: x * index, backend := Counting(), r"L\['index'\]")
    for index in range(2, 5):
        compiled(X, index)
    assert len(backend.graphs) == 1


def test_a_function_that_is_never_traced_alone_is_still_traced_into():
    def inner(x):
        return x.tan()

    def outer(x):
        for _ in range(2):
            torch._dynamo.graph_break()  # in a loop, so this frame runs eagerly and Dynamo looks at those it calls
            x = inner(x)
        return x

    _torch.never_trace_alone(inner)
    torch.compile(outer, backend=(backend := Counting()))(X)
    assert not backend.graphs
    torch.compile(lambda x: inner(x), backend=backend, fullgraph=True)(X)
    assert backend.count("tan") == 1


def test_a_cached_function_is_traced_only_if_it_gives_a_constant():
    width, noise = functools.cache(lambda: 3), functools.cache(lambda: torch.rand(3))
    traced(lambda x: x * width(), Counting())[0](X)
    with pytest.raises(Exception, match="lru_cache"):
        traced(lambda x: x * noise(), Counting())[0](X)


@pytest.mark.heavy
def test_a_name_that_has_moved_breaks_only_compiling():
    assert run_python("-c", MOVED).stdout.strip().endswith("ran eagerly")


MOVED = """
import torch, torch._dynamo, warnings
del torch._dynamo.variables.misc.RandomVariable, torch._dynamo.eval_frame.OptimizedModule
import lightning_forge as forge

with forge.meta_init():
    model = torch.nn.Linear(2, 2)
forge.materialize(model)
assert not forge.is_compiled(model)
with warnings.catch_warnings(record=True) as caught:
    forge.compile_model(model, backend="eager")(torch.ones(2))
assert "could not be compiled" in str(caught[0].message) and not forge.compile_report(model).graphs
print("ran eagerly")
"""


def test_disabled_functions_are_recognised():
    assert _torch.is_disabled(torch.compiler.disable(lambda: None))
    assert not _torch.is_disabled(torch.compile(lambda: None, backend="eager"))


def test_observers_transforms_and_checkpointing_are_noticed():
    seen = []

    def look(x):
        seen.append([_torch.is_observed(), _torch.is_transformed(), _torch.has_saved_tensor_hooks()])
        return x + 1

    look(X)
    with FlopCounterMode(display=False):
        look(X)
    make_fx(look)(X)
    torch.vmap(look)(X)
    with torch.autograd.forward_ad.dual_level():
        look(X)
    checkpoint(look, nn.Parameter(X), use_reentrant=False)
    assert [found.index(True) if any(found) else None for found in seen] == [None, 0, 0, 1, 1, 2]
    assert _torch.active_ddp() is None


def test_what_autograd_has_saved_can_be_listed():
    weight = nn.Parameter(X.clone())
    assert [saved is X for saved in _torch.saved_by((weight * X).grad_fn)] == [True]
    assert not list(_torch.saved_by((weight + X).grad_fn))


def test_inductors_settings():
    config = importlib.import_module("torch._inductor.config")
    assert _torch.inductor_modes()["reduce-overhead"] == {"triton.cudagraphs": True}
    assert "max_autotune" in _torch.inductor_options()
    with _torch.backend_settings():
        assert config.fallback_random
    assert not config.fallback_random


def test_dynamo_runs_in_this_interpreter():
    assert _torch.dynamo_problem() is None
