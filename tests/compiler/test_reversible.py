"""Compiling in place, and getting the plain module back."""

import concurrent.futures
import contextvars
import copy
import inspect
import io
import pickle
import threading
import types

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.utilities.compile import from_compiled as lightning_from_compiled
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from lightning_forge.common.compiled import is_compiled_method, uncompiled
from lightning_forge.compiler import (
    compile_model,
    compile_report,
    compile_settings,
    from_compiled,
    is_compiled,
    to_uncompiled,
)
from tests.compiler.models import Block, Classifier, Counting, attributes

X = torch.linspace(-1, 1, 12).reshape(3, 4)


def wrap_submodule(model, backend):
    model.blocks[0] = torch.compile(model.blocks[0], backend=backend)
    return model


def compile_method(model, backend):
    model.blocks[1].compile(backend=backend)
    return model


def assign_function(model, backend):
    model.stem.forward = torch.compile(model.stem.forward, backend=backend)
    return model


def lightning_twice(model, backend):
    for _ in range(2):
        lightning_from_compiled(torch.compile(model, backend=backend))
    return model


FORMS = {
    "steps": lambda model, backend: compile_model(model, backend=backend),
    "blocks": lambda model, backend: compile_model(model, backend=backend, regions="blocks"),
    "wrapper": lambda model, backend: torch.compile(model, backend=backend),
    "from_compiled": lambda model, backend: from_compiled(torch.compile(model, backend=backend)),
    "wrapper over ours": lambda model, backend: torch.compile(compile_model(model, backend=backend), backend=backend),
    "submodule": wrap_submodule,
    "Module.compile": compile_method,
    "function": assign_function,
    "lightning": lambda model, backend: lightning_from_compiled(torch.compile(model, backend=backend)),
    "lightning twice": lightning_twice,
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()  # torch's own forms share one recompile limit


@pytest.mark.parametrize("own_forward", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.heavy
def test_to_uncompiled_leaves_no_trace(form, own_forward):
    model, backend = Classifier(), Counting()
    if own_forward:
        model.forward = types.MethodType(lambda self, x: 2 * Classifier.forward(self, x), model)
    before, keys, expected = attributes(model), list(model.state_dict()), model(X)
    compiled = FORMS[form](model, backend)
    assert is_compiled(compiled)
    assert not backend.graphs
    assert torch.equal(compiled(X), expected)
    assert (runs := backend.runs)

    assert to_uncompiled(compiled) is model
    assert (attributes(model), list(model.state_dict())) == (before, keys)
    assert torch.equal(model(X), expected)
    assert not is_compiled(model)
    assert backend.runs == runs


@pytest.mark.parametrize("form", FORMS)
def test_uncompiled_is_eager_for_a_while(form):
    backend = Counting()
    compiled = FORMS[form](model := Classifier(), backend)
    expected = compiled(X)
    before, graphs, runs = attributes(compiled), len(backend.graphs), backend.runs

    def fail_inside():
        with uncompiled(compiled) as plain:
            assert plain is model
            assert torch.equal(plain(X), expected)
            assert (backend.runs, is_compiled(plain)) == (runs, False)
            raise KeyError

    with pytest.raises(KeyError):
        fail_inside()
    assert attributes(compiled) == before
    compiled(X)
    assert (len(backend.graphs), backend.runs) == (graphs, 2 * runs)


def test_uncompiled_covers_decorated_methods():
    backend = Counting()

    class Decorated(Block):
        @torch.compile(backend=backend)
        def forward(self, x):
            return super().forward(x)

    model = Decorated(4)
    assert is_compiled_method(model, "forward")
    with uncompiled(model):
        model(X)
    assert not backend.runs
    assert "forward" not in vars(model)


def saved_and_loaded(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("regions", ["steps", "blocks"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)), saved_and_loaded])
@pytest.mark.heavy
def test_a_copy_runs_its_own_weights_compiled(duplicate, regions):
    model = compile_model(Classifier(), backend="eager", regions=regions)
    original = model(X)
    other = duplicate(model)
    nn.init.zeros_(other.blocks[0].linear.weight)
    output = other(X)
    assert compile_report(other).graphs == 1
    assert torch.equal(output, to_uncompiled(other)(X))
    assert not torch.equal(output, original)
    assert torch.equal(model(X), original)


def test_the_module_looks_as_it_did():
    class TrainOnly(Classifier):
        validation_step = Classifier.__base__.validation_step

    model = Classifier()
    keys, signature = list(model.state_dict()), inspect.signature(model.training_step)
    assert compile_model(model, backend="eager") is model
    assert (type(model), list(model.state_dict())) == (Classifier, keys)
    assert inspect.signature(model.training_step) == signature
    assert is_overridden("training_step", model)
    assert not is_overridden("validation_step", compile_model(TrainOnly(), backend="eager"))
    assert model._compiler_ctx is None


@pytest.mark.parametrize("regions", ["steps", "blocks"])
@pytest.mark.heavy
def test_hooks_added_and_removed_later_act_as_in_eager(regions):
    eager = Classifier()
    model = compile_model(copy.deepcopy(eager), backend="eager", regions=regions)
    model(X)
    for path in ("", "blocks.0", "blocks.1.norm"):
        handles = [each.get_submodule(path).register_forward_hook(lambda *a: a[2] * 2) for each in (model, eager)]
        assert torch.equal(model(X), eager(X))
        for handle in handles:
            handle.remove()
        assert torch.equal(model(X), eager(X))


@pytest.mark.heavy
def test_compiling_again_replaces_the_settings():
    first, second = Counting(), Counting()
    model = compile_model(Classifier(), backend=first, regions="blocks")
    compile_model(model, backend=second, dynamic=True)
    model(X)
    assert (first.runs, second.runs) == (0, 1)
    assert compile_settings(model).changed() == {"backend": second, "dynamic": True}
    assert compile_settings(to_uncompiled(model)) is compile_report(model) is None


def test_a_refused_setting_leaves_the_earlier_compilation():
    model = compile_model(Classifier(), backend="eager")
    with pytest.raises(ValueError, match="matches no submodule"):
        compile_model(model, backend="aot_eager", regions=["missing"])
    assert compile_settings(model).backend == "eager"


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"backend": "aot_eager", "fullgraph": True},
        {"mode": "reduce-overhead", "dynamic": False},
        {"options": {"epilogue_fusion": False}},
        {"backend": Counting(), "options": {"mine": 1}, "dynamic": True},
    ],
)
@pytest.mark.heavy
def test_from_compiled_keeps_the_wrappers_settings(arguments):
    model = nn.Linear(2, 2)
    assert from_compiled(torch.compile(model, **arguments)) is model
    assert compile_settings(model).changed() == arguments


@pytest.mark.parametrize("function", [compile_model, from_compiled, to_uncompiled, is_compiled])
@pytest.mark.parametrize(("value", "named"), [(None, "NoneType"), (Classifier, "the class Classifier")])
def test_a_wrong_argument_is_named(function, value, named):
    with pytest.raises(TypeError, match=f"{function.__name__}.*{named}"):
        function(value)


def test_a_module_of_the_other_lightning_namespace_round_trips():
    class Other(pytorch_lightning.LightningModule):
        def training_step(self, batch):
            return batch.sin()

    before = attributes(model := Other())
    from_compiled(torch.compile(model, backend=(backend := Counting()))).training_step(X)
    assert backend.runs == 1
    assert attributes(to_uncompiled(model)) == before


def test_from_compiled_refuses_a_plain_module():
    with pytest.raises(ValueError, match="compile_model"):
        from_compiled(Classifier())


def test_disabled_does_nothing():
    model = Classifier()
    before = attributes(model)
    assert compile_model(model, enabled=False, cache_dir="never", regions=["missing"]) is model
    assert attributes(model) == before


@pytest.mark.heavy
def test_dynamo_settings_are_scoped_to_the_call():
    def settings():
        return torch._dynamo.config.get_config_copy(), torch.compiler.config.get_config_copy()

    before = settings()
    (model := compile_model(Classifier(), backend="eager"))(X)
    assert settings() == before
    variables = len(contextvars.copy_context())
    model(X)
    assert len(contextvars.copy_context()) == variables


@pytest.mark.heavy
def test_an_observer_sees_eager_operations_and_spoils_nothing():
    model = compile_model(Classifier(), backend=(backend := Counting()))
    with FlopCounterMode(display=False) as counter:
        model(X)
    assert counter.get_total_flops() > 0
    model(X)
    assert backend.runs == 1


@pytest.mark.heavy
def test_threads_can_share_a_module():
    model = compile_model(Classifier(), backend="eager")
    expected, before, outputs = model(X), attributes(model), []
    threads = [threading.Thread(target=lambda: outputs.extend(model(X) for _ in range(50))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sum(torch.equal(output, expected) for output in outputs) == 200
    assert attributes(model) == before


@pytest.mark.heavy
def test_threads_can_make_the_first_calls_together():
    model = nn.Sequential(*(Block(4) for _ in range(3)))
    sizes = [1, 2, 3, 3]
    expected = [model(X[:rows]) for rows in sizes]
    compile_model(model, backend="aot_eager")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(lambda rows: model(X[:rows]), 5 * sizes)), 5 * expected)
    assert (compile_report(model).compiled, compile_report(model).fallbacks) == (("forward",), ())


def by_hand(module):
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


@pytest.mark.parametrize("duplicate", [copy.copy, by_hand, lambda module: copy.copy(by_hand(module))])
@pytest.mark.parametrize("has_hook", [False, True])
def test_a_shallow_copy_runs_the_weights_that_it_is_given(duplicate, has_hook):
    model = compile_model(nn.Linear(4, 2), backend="eager")
    if has_hook:
        model.register_forward_hook(lambda *_: None)
    original, twin = model(X), duplicate(model)
    twin._parameters = {"weight": torch.ones(2, 4), "bias": None}
    for each in (twin, copy.deepcopy(twin)):
        torch.testing.assert_close(each(X), X @ torch.ones(4, 2))
    assert torch.equal(model(X), original)


@pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")
@pytest.mark.parametrize("regions", ["auto", "blocks"])
@pytest.mark.parametrize(
    "convert", [lambda model: torch.jit.script(model), lambda model: torch.jit.trace(model, X), torch.fx.symbolic_trace]
)
def test_torchs_other_tracers_take_a_compiled_module(convert, regions):
    model = nn.Sequential(Block(4), Block(4))
    expected = model(X)
    compile_model(model, backend="eager", regions=regions)(X)
    torch.testing.assert_close(convert(model)(X), expected)
