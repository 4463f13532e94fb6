"""A model that runs eagerly also runs compiled, and no part of a step happens twice."""

import copy
import itertools
import logging

import numpy as np
import pytest
import torch
from functorch.compile import nop
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from lightning_forge import CompileError, ForgeWarning, compile_model, compile_report
from tests.callbacks.test_compile_idioms import CallsAChild
from tests.compiler.models import Block, Classifier, Counting, data, fit_like_eager, run_like_eager
from tests.helpers import run_python

X = torch.linspace(-1, 1, 12).reshape(3, 4)


class Counted(Classifier):
    """Its logged values show an effect that happens twice."""

    def __init__(self):
        super().__init__(blocks=1)
        self.register_buffer("calls", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.log("calls", self.calls.add_(1))
        return self.loss(batch)


def without_tanh(graph, inputs):
    if "tanh" in graph.code:
        raise NotImplementedError("no lowering for tanh")
    return nop(graph, inputs) if "primals" in graph.code else graph


def forge_warnings(caught):
    return [str(warning.message) for warning in caught if warning.category is ForgeWarning]


@pytest.mark.parametrize(
    "backend", [without_tanh, aot_autograd(fw_compiler=nop, bw_compiler=without_tanh)], ids=["forward", "backward"]
)
@pytest.mark.heavy
def test_a_backends_failure_leaves_the_other_layers_compiled_with_one_warning(backend):
    with pytest.warns(ForgeWarning, match="could not be compiled.*no lowering for tanh") as caught:
        report, _ = fit_like_eager(Counted(), {"backend": backend}, tolerance=1e-6)
    assert len(forge_warnings(caught)) == 1
    assert {event.region for event in report.fallbacks} == {"forward", "blocks.0"}
    assert {"stem", "blocks.0.linear", "head"} <= set(report.compiled)


def failing_to_run(graph, inputs):
    def run(*args):
        raise RuntimeError("the kernel could not be launched")

    return run


@pytest.mark.heavy
def test_code_that_fails_to_run_is_replaced_by_the_models_own():
    with pytest.warns(ForgeWarning, match="could not be launched") as caught:
        fit_like_eager(Classifier(0), {"backend": failing_to_run}, train=data(12))
    assert len(forge_warnings(caught)) == 1


@pytest.mark.heavy
def test_code_that_raises_later_updates_statistics_and_draws_once():
    def failing_from_the_third_run(graph, inputs):
        def run(*args):
            outputs = graph(*args)
            if next(runs) > 2:
                raise RuntimeError("the kernel could not be launched")
            return outputs

        runs = itertools.count()
        return run

    with pytest.warns(ForgeWarning, match="raised as a graph.*could not be launched") as caught:
        fit_like_eager(CallsAChild(), {"backend": failing_from_the_third_run})
    assert len(forge_warnings(caught)) == 1


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@pytest.mark.parametrize("failing_call", [0, 1])
def test_an_error_reaches_its_except_clause_and_leaves_the_modes_alone(backend, failing_call):
    class Factorizing(nn.Linear):
        def forward(self, matrix):
            with torch.autocast("cpu", enabled=False), torch.no_grad():
                try:
                    matrix = torch.linalg.cholesky(matrix)
                except torch.linalg.LinAlgError:
                    matrix = matrix.abs()
            return super().forward(matrix)

    def run(model):
        outputs = []
        for call in range(3):
            with torch.autocast("cpu"):
                outputs.append(model(torch.eye(4) * (-1 if call == failing_call else 1)))
            with torch.no_grad():
                model.weight += 1  # autocast would miss this if it still took itself to be entered
        return outputs, [output.requires_grad for output in outputs]

    expected = run(copy.deepcopy(model := Factorizing(4, 4)))
    with pytest.warns(ForgeWarning, match="raised as a graph.*cholesky"):
        torch.testing.assert_close(run(compile_model(model, backend=backend)), expected)


def test_an_assertion_on_a_tensor_raises_as_in_eager():
    class Asserting(nn.Linear):
        def forward(self, x):
            assert x.isfinite().all(), "not finite"
            return super().forward(x)

    model = compile_model(Asserting(4, 4), backend="aot_eager")
    model(X)
    with pytest.raises(AssertionError, match="not finite"):
        model(X / 0)


DISTRIBUTIONS = """
import torch
from lightning_forge import compile_model

compile_model(torch.nn.Linear(2, 2), backend="eager")(torch.ones(2))
torch.distributions.Normal(0.0, -1.0)
"""


@pytest.mark.heavy
def test_distributions_still_check_their_arguments_after_the_first_compilation():
    printed = run_python("-c", DISTRIBUTIONS, check=False).stderr
    assert "ValueError: Expected parameter scale" in " ".join(printed.split())  # an exception hook may break the line


@pytest.mark.heavy
def test_lazy_layers_draw_what_they_draw_in_eager():
    def run(**settings):
        torch.manual_seed(0)
        model = compile_model(nn.Sequential(nn.LazyLinear(4), nn.Dropout()), backend="eager", **settings)
        return [model(X) for _ in range(3)]

    torch.testing.assert_close(run(), run(enabled=False))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(("is_training", "is_compiled"), [(True, True), (False, False)])
@pytest.mark.heavy
def test_a_transformer_encoder_gives_eagers_values_at_padded_positions(is_training, is_compiled):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 1).train(is_training)
    padding = torch.tensor([[False, False, True]])
    with torch.no_grad():
        expected = model(X[None], src_key_padding_mask=padding)
        torch.testing.assert_close(
            compile_model(model, backend="eager")(X[None], src_key_padding_mask=padding), expected
        )
    assert ("forward" in compile_report(model).compiled) == is_compiled


@pytest.mark.parametrize("writes", [False, True])
def test_an_input_at_an_offset_is_not_taken_for_one_that_is_written(writes):
    class Maybe(nn.Linear):
        def forward(self, x):
            return super().forward(x.add_(1) if writes else x)

    model = compile_model(Maybe(4, 4), backend="aot_eager")
    with torch.inference_mode():
        model(X.clone()[1:])
    assert compile_report(model).graphs == (not writes)


def test_a_bad_input_raises_as_in_eager_and_the_next_one_is_compiled():
    model = compile_model(Block(4), backend="eager")
    with pytest.raises(RuntimeError, match=r"^(addmm: )?mat1 and mat2 shapes cannot be multiplied"):
        model(X.T)
    model(X)
    assert (compile_report(model).compiled, compile_report(model).fallbacks) == (("forward",), ())


@pytest.mark.filterwarnings("ignore::lightning_forge.errors.ForgeWarning")  # it depends on torch's version
class TestWhatDynamoTripsOn:
    def test_a_caught_type_error(self):
        class Catching(nn.Linear):
            def forward(self, x, samples=None):
                try:
                    return super().forward(x).expand(torch.Size((samples,)) + x.shape)
                except TypeError:
                    return super().forward(x)

        run_like_eager(Catching(4, 4), X)

    def test_numpy_across_a_graph_break_in_inference_mode(self):
        class Picking(nn.Linear):
            def forward(self, x):
                return super().forward(x[:, np.append(1, torch.compiler.disable(lambda: np.array([0, 2]))())])

        expected = (model := Picking(3, 1))(X)
        with torch.inference_mode():
            torch.testing.assert_close(compile_model(model, backend="eager")(X), expected)

    @pytest.mark.parametrize("subclass", ["plain", "own attribute", "sparse"])
    def test_an_unusual_tensor_in_the_batch(self, subclass):
        class Plain(torch.Tensor):
            pass

        class Tagged(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                result = super().__torch_function__(function, types, args, kwargs)
                if isinstance(result, cls):
                    result.tag = np.random.default_rng(0).random()
                return result

        x = X.to_sparse() if subclass == "sparse" else X.as_subclass(Plain if subclass == "plain" else Tagged)
        run_like_eager(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), x, backend="aot_eager")


def test_global_hooks_added_later_run_and_the_graph_returns_after_them():
    model = compile_model(Block(4), backend=(backend := Counting()))
    eager = copy.deepcopy(model).forward.original()
    model(X)
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: 2 * output):
        with pytest.warns(ForgeWarning, match="hook for all modules"):
            actual = model.forward(X)
        assert torch.equal(actual, eager(X))
    model(X)
    assert (len(backend.graphs), backend.runs) == (1, 2)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(4) for _ in range(4)))

    def forward(self, x):
        x = x.cos()
        print(end="")
        return self.blocks(x)


def test_a_graph_break_deep_in_the_model_leaves_all_else_compiled_and_is_reported_once():
    report, _ = run_like_eager(nn.Sequential(nn.Linear(4, 4), Deep()), X)
    assert (report.compiled, [event.region for event in report.fallbacks]) == (("0", "1.blocks"), ["1", "forward"])
    assert [event.file for event in report.graph_breaks] == [__file__]


@pytest.mark.heavy
def test_a_graph_break_inside_checkpointing_leaves_the_layers_compiled():
    class Checkpointing(Block):
        def forward(self, x):
            return checkpoint(lambda x: print(end="") or Block.forward(self, x), x, use_reentrant=False)

    report, _ = run_like_eager(Checkpointing(4), X, backend="aot_eager")
    assert (report.compiled, report.graphs) == (("linear", "norm"), 2)


def test_fullgraph_raises_for_a_deep_break():
    with pytest.raises(CompileError, match="cannot be one graph"):
        compile_model(nn.Sequential(Deep()), backend="eager", fullgraph=True)(X)


def test_a_swallowed_error_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, "lightning_forge"), pytest.warns(ForgeWarning):
        compile_model(Block(4), backend=without_tanh)(X)
    assert "no lowering for tanh" in caplog.text
