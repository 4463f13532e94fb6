"""`check=True` finds a wrong graph, passes a right one, and leaves no trace."""

import random

import pytest
import torch
from torch import nn

from lightning_forge.callbacks.compile import Compile
from lightning_forge.compiler import compile_model, compile_report, is_compiled
from lightning_forge.errors import CompileError
from tests.callbacks.test_compile_idioms import CallsAChild, Counters, Metrics, Outputs
from tests.compiler.models import Classifier, data, fit, fit_like_eager, miscompiling

X = torch.linspace(-1, 1, 12).reshape(3, 4)


@pytest.mark.parametrize("model", [CallsAChild, Counters, Metrics, Outputs])
def test_the_run_is_as_if_unchecked(model):
    report, _ = fit_like_eager(model(), {"check": True})
    assert (report.checked, report.graphs) == (("training_step",), 1)


def test_no_generator_gradient_hook_or_input_is_touched():
    class Restless(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(2)) * random.uniform(1, 2) + torch.rand(())

    def run(**settings):
        torch.manual_seed(0)
        random.seed(0)
        model, x, hooked = compile_model(Restless(4, 2), backend="eager", **settings), X.clone(), []
        model.weight.register_hook(hooked.append)
        return model(x), x, random.random(), torch.rand(()), hooked, model.weight.grad

    torch.testing.assert_close(run(check=True), run(enabled=False))


@pytest.mark.parametrize(
    ("regions", "message"),
    [("steps", "`training_step` differs.*the loss.*`stem.weight`"), ("blocks", "`blocks.0.linear.weight`")],
)
def test_a_wrong_graph_is_refused_before_the_weights_change(regions, message):
    model = Classifier()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(CompileError, match=message):
        fit(model, Compile(backend=miscompiling, regions=regions, check=True))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not is_compiled(model)


def scaling_gradients(factor):
    """Return a backend whose outputs are right, and whose gradients are off by `factor`."""

    def backend(graph, inputs):
        def run(*args):
            return [each.detach() + factor * (each - each.detach()) for each in graph(*args)]

        return run

    return backend


@pytest.mark.parametrize(
    ("dtype", "harmless", "harmful"),
    [(torch.float64, 1e-9, 1e-5), (torch.float32, 1e-4, 1e-2), (torch.bfloat16, 2e-2, 0.5)],
    ids=str,
)
def test_the_tolerance_follows_the_precision(dtype, harmless, harmful):
    def run(error):
        model = compile_model(nn.Linear(4, 4, dtype=dtype), backend=scaling_gradients(1 + error), check=True)
        model(X.to(dtype))
        return compile_report(model)

    assert run(harmless).checked == ("forward",)
    with pytest.raises(CompileError, match=rf"differs from eager: the gradient of `weight`.*{dtype}"):
        run(harmful)


def test_a_nan_is_a_mismatch():
    model = compile_model(nn.Linear(4, 4), backend=scaling_gradients(float("nan")), check=True)
    with pytest.raises(CompileError, match="by inf"):
        model(X)


def test_a_gradient_that_is_only_rounding_noise_is_no_alarm():
    # The bias in front of a batch norm has no effect, so its gradient is whatever rounding leaves.
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
    compile_model(model, backend="aot_eager_decomp_partition", check=True)(X)
    assert compile_report(model).checked == ("forward",)


def test_a_prediction_is_checked_too():
    with torch.inference_mode(), pytest.raises(CompileError, match=r"`predict_step` differs.*output 0"):
        compile_model(Classifier(), backend=miscompiling, check=True).predict_step((X,), 0)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dropout_and_mixed_precision_under_inductor_are_no_alarm(accelerator):
    model = CallsAChild()
    model.net = nn.Sequential(nn.Linear(4, 3), nn.Dropout())
    fit(model, callback := Compile(check=True), train=data(8), precision="bf16-mixed", accelerator=accelerator)
    assert callback.report.checked == ("training_step",)
