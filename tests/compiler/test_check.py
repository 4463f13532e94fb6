"""`check=True` finds a wrong graph, passes a right one, and leaves no trace."""

import random
import time

import pytest
import torch
from torch import nn

from lightning_forge.callbacks.compile import Compile
from lightning_forge.compiler import compile_model, compile_report, is_compiled
from lightning_forge.errors import CompileError
from tests.callbacks.test_compile_idioms import CallsAChild, Counters, Metrics, Outputs
from tests.compiler.models import Classifier, data, fit, fit_like_eager, miscompiling

X = torch.linspace(-1, 1, 12).reshape(3, 4)


# torch 2.11 breaks the graph once more at `append`.
@pytest.mark.parametrize(
    ("model", "graphs"), [(CallsAChild, 1), (Counters, 2), (Metrics, 4), (Outputs, 3 + (torch.__version__ < "2.12"))]
)
@pytest.mark.heavy
def test_the_run_is_as_if_unchecked(model, graphs):
    report, _ = fit_like_eager(model(), {"check": True})
    assert report.checked[0] == "training_step"
    assert report.graphs == graphs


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
@pytest.mark.heavy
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
            return [out.detach() + factor * (out - out.detach()) for out in graph(*args)]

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


class Stateful(Classifier):
    def __init__(self):
        super().__init__(blocks=0)
        self.idle = nn.Parameter(torch.ones(()))
        self.register_buffer("total", torch.zeros(()))
        self.last, self.calls = None, 0

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.total.add_(batch[0].sum().sinh())
        self.last = batch[0].sum().cosh()
        self.log("logged", batch[0].sum().atan())
        self.calls += 1
        return {"loss": loss, "idle": self.idle * 2}


def spoiling(fault):
    """Return a backend with one fault, which is none in the loss of the first call."""

    def backend(graph, inputs):
        for node in graph.graph.find_nodes(op="call_method", target=fault):
            node.target = "cos"
        graph.recompile()

        def run(*args):
            outputs, weights = list(graph(*args)), [value for value in args if isinstance(value, nn.Parameter)]
            calls.append(None)
            if fault == "zero gradient":
                return [
                    out + 0 * sum(weight.sum() for weight in weights) if getattr(out, "grad_fn", None) else out
                    for out in outputs
                ]
            if fault == "overwrite":
                scalar = next(weight for weight in weights if not weight.ndim)
                weights[0].register_hook(lambda _: scalar.data.zero_() is None or None)
            return [2 * out for out in outputs] if fault == "second call" and len(calls) > 1 else outputs

        return run

    calls = []
    return backend


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("zero gradient", "whether `idle` has a gradient"),
        ("overwrite", "`idle` by 1 "),
        ("sinh", "`total`"),
        ("cosh", "`last`"),
        ("atan", "the logged 'logged'"),
        ("second call", "the loss of the second call"),
    ],
)
@pytest.mark.heavy
def test_a_fault_outside_the_first_loss_is_found(fault, message):
    with pytest.raises(CompileError, match=f"differs from eager: {message}"):
        fit(Stateful(), Compile(backend=spoiling(fault), check=True))


@pytest.mark.heavy
def test_python_state_that_differs_is_found_but_a_clock_is_no_alarm():
    class Timed(nn.Linear):
        def forward(self, x):
            self.time = torch.compiler.disable(time.perf_counter_ns)()
            self.note = "compiled" if self.tells and torch.compiler.is_compiling() else "eager"
            return super().forward(x)

    model = compile_model(Timed(4, 2), backend="eager", check=True)
    model.tells = True
    with pytest.raises(CompileError, match="differs from eager: `note`"):
        model(X)
    model.tells = False
    model(X)
    assert compile_report(model).checked == ("forward",)


def test_a_nan_is_a_mismatch():
    model = compile_model(nn.Linear(4, 4), backend=scaling_gradients(float("nan")), check=True)
    with pytest.raises(CompileError, match="by inf"):
        model(X)


@pytest.mark.heavy
def test_a_gradient_that_is_only_rounding_noise_is_no_alarm():
    # The bias in front of a batch norm has no effect, so its gradient is whatever rounding leaves.
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
    compile_model(model, backend="aot_eager_decomp_partition", check=True)(X)
    assert compile_report(model).checked == ("forward",)


@pytest.mark.heavy
def test_a_prediction_is_checked_too():
    with torch.inference_mode(), pytest.raises(CompileError, match=r"`predict_step` differs.*output 0"):
        compile_model(Classifier(), backend=miscompiling, check=True).predict_step((X,), 0)


@pytest.mark.inductor
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dropout_and_mixed_precision_under_inductor_are_no_alarm(accelerator):
    model = CallsAChild()
    model.net = nn.Sequential(nn.Linear(4, 3), nn.Dropout())
    fit(model, callback := Compile(check=True), train=data(8), precision="bf16-mixed", accelerator=accelerator)
    assert callback.report.checked == ("training_step",)
