"""The check of each new graph finds a wrong one, passes a right one, and leaves no trace."""

import itertools
import types

import psutil
import pytest
import torch
from torch import nn

from lightning_forge import Compile, CompileError, ForgeWarning, compile_model, compile_report, is_compiled
from tests.callbacks.test_compile_idioms import CallsAChild
from tests.compiler.models import Block, Classifier, Counting, data, fit, fit_like_eager, miscompiling, run_like_eager

X = torch.linspace(-1, 1, 12).reshape(3, 4)


@pytest.mark.parametrize("regions", ["auto", "steps", "blocks"])
@pytest.mark.heavy
def test_a_wrong_graph_runs_eagerly_with_one_warning(regions):
    with pytest.warns(ForgeWarning, match="differs from eager.*runs eagerly") as caught:
        report, _ = fit_like_eager(Classifier(), {"backend": miscompiling, "regions": regions}, val=data())
    assert sum(warning.category is ForgeWarning for warning in caught) == 1
    assert {"blocks.0", "blocks.1"} <= {event.region for event in report.fallbacks}
    assert "blocks.0.linear" in report.checked
    assert report.checked == report.compiled


@pytest.mark.heavy
def test_a_later_graph_is_checked_too():
    def wrong_for_short_batches(graph, inputs):
        return miscompiling(graph, inputs) if any(isinstance(one, torch.SymInt) for one in inputs) else graph

    with pytest.warns(ForgeWarning, match="differs from eager"):
        fit_like_eager(Classifier(), {"backend": wrong_for_short_batches}, train=data(22), max_epochs=2)


def test_no_generator_buffer_hook_or_python_state_is_touched():
    class Restless(nn.Sequential):
        def forward(self, x):
            self.calls += 1
            return super().forward(x) + torch.rand(())

    def run(**settings):
        torch.manual_seed(0)
        model, hooked = Restless(nn.Linear(4, 2), nn.BatchNorm1d(2)), []
        model.calls = 0
        model[0].weight.register_hook(hooked.append)
        output = compile_model(model, backend="aot_eager", **settings)(X)
        assert not settings.get("enabled", True) or compile_report(model).checked == ("forward",)
        return output, torch.rand(()), hooked, model[0].weight.grad, model.state_dict(), model.calls

    torch.testing.assert_close(run(), run(enabled=False))


@pytest.mark.parametrize(
    ("regions", "message"),
    [("steps", "`training_step` differs from eager.*output 0"), ("blocks", "`blocks.0` differs from eager")],
)
@pytest.mark.heavy
def test_with_check_true_a_wrong_graph_is_refused_before_the_weights_change(regions, message):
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
    with pytest.raises(CompileError, match=r"differs from eager.*the gradient of `self.weight`"):
        run(harmful)


def spoiling(spoil):
    """Return a backend that applies `spoil` to the outputs and the inputs of each call."""
    return lambda graph, inputs: lambda *args: spoil(list(graph(*args)), args)


class Several(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def forward(self, x):
        logits = super().forward(x)
        masked = logits.detach().masked_fill(x < 0, -1e9)
        return logits, masked, x.argmax(1), x.cos(), x.cos()


def running_mean(args):
    return next(one for one in args if one.shape == (4,) and not one.requires_grad)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda out, args: [out[0].detach(), *out[1:]], "output 0"),
        (lambda out, args: [out[0], out[1] + 0.1, *out[2:]], "output 1"),
        (lambda out, args: [*out[:2], 3 - out[2], *out[3:]], "output 2"),
        (lambda out, args: [*out[:4], out[3]], "the memory that outputs share"),
        (lambda out, args: running_mean(args).data.add_(1) is None or out, "`self.1.running_mean`"),
    ],
    ids=["no gradient", "beside a mask's value", "integers", "one tensor for two", "statistics"],
)
@pytest.mark.heavy
def test_a_fault_beside_the_values_of_the_first_output_is_found(spoil, message):
    with pytest.raises(CompileError, match=f"differs from eager.*{message}"):
        compile_model(Several(), backend=spoiling(spoil), check=True)(X)


def test_a_graph_that_draws_is_compared_on_the_same_numbers():
    class Noisy(Block):
        def forward(self, x):
            return nn.functional.dropout(super().forward(x))

    assert run_like_eager(Noisy(4), X, backend="aot_eager")[0].checked == ("forward",)
    with pytest.raises(CompileError, match="differs from eager"):
        compile_model(Noisy(4), backend=miscompiling, check=True)(X)


@pytest.mark.inductor
def test_noise_beside_a_convolution_is_eagers_whatever_layout_inductor_picks():
    class Sampling(nn.Conv2d):
        def forward(self, x):
            return (mean := super().forward(x)) + torch.randn_like(mean)

    report, _ = run_like_eager(Sampling(3, 4, 1), torch.randn(2, 3, 4, 4), backend="inductor")
    assert (report.checked, report.fallbacks) == (("forward",), ())


CALLS = itertools.count()


@torch.library.custom_op("forge_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    return x + next(CALLS)


counted.register_fake(torch.empty_like)


def test_the_users_own_operator_runs_once():
    class Calling(nn.Linear):
        def forward(self, x):
            return super().forward(counted(x))

    model, before = compile_model(Calling(4, 4), backend="aot_eager"), next(CALLS)
    model(X)
    assert next(CALLS) == before + 2
    assert "unchecked at" in str(compile_report(model))
    assert "counted" in compile_report(model).unchecked[0].reason


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"check": False}, "check=False"),
        ({"options": {"triton.cudagraphs": True}}, "CUDA graph"),
        ({"options": {"fallback_random": False}}, "random numbers"),
    ],
)
def test_a_graph_that_is_not_compared_is_listed(settings, reason):
    report, _ = run_like_eager(nn.Sequential(nn.Linear(4, 4), nn.Dropout()), X, **settings)
    assert (report.compiled, report.checked) == (("forward",), ())
    assert reason in report.unchecked[0].reason


@pytest.mark.parametrize(("available", "is_checked"), [(3 * 4 * 16, True), (3 * 4 * 16 - 1, False)])
def test_the_check_needs_room_for_three_gradients_on_the_cpu(monkeypatch, available, is_checked):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=available))
    report, _ = run_like_eager(nn.Linear(4, 4, bias=False), X)
    assert (bool(report.checked), ["no room" in event.reason for event in report.unchecked]) == (
        (True, []) if is_checked else (False, [True])
    )


def test_a_device_that_runs_out_of_memory_in_the_check_trains_on():
    def backend(graph, inputs):
        run = Counting()(graph, inputs)

        def run_but_first(*args):
            if not failed:
                failed.append(True)
                raise torch.OutOfMemoryError
            return run(*args)

        return run_but_first

    failed = []
    report, _ = run_like_eager(nn.Linear(4, 4), X, backend=backend)
    assert (report.compiled, report.fallbacks) == (("forward",), ())
    assert "no room" in report.unchecked[0].reason


def test_a_nan_is_a_mismatch():
    model = compile_model(nn.Linear(4, 4), backend=scaling_gradients(float("nan")), check=True)
    with pytest.raises(CompileError, match="relative error inf"):
        model(X)


@pytest.mark.heavy
def test_a_gradient_that_is_only_rounding_noise_is_no_alarm():
    # The bias in front of a batch norm has no effect, so its gradient is whatever rounding leaves.
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
    compile_model(model, backend="aot_eager_decomp_partition", check=True)(X)
    assert compile_report(model).checked == ("forward",)


@pytest.mark.heavy
def test_a_prediction_is_checked_too():
    with torch.inference_mode(), pytest.raises(CompileError, match=r"`forward` differs.*output 0"):
        compile_model(Classifier(), backend=miscompiling, check=True).predict_step((X,), 0)


@pytest.mark.inductor
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dropout_and_mixed_precision_under_inductor_are_no_alarm(accelerator):
    model = CallsAChild()
    model.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3))
    fit(model, callback := Compile(), train=data(8), precision="bf16-mixed", accelerator=accelerator)
    assert (callback.report.checked, callback.report.fallbacks) == (("net",), ())


def transformer():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 4)
    return nn.Sequential(nn.Embedding(50, 64), layers, nn.Linear(64, 50)), torch.randint(50, (8, 32))


def convolutions():
    layers = [(nn.Conv2d(width, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for width in [3] + [32] * 7]
    head = nn.MaxPool2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(32 * 64, 10)
    return nn.Sequential(*itertools.chain(*layers), *head), torch.randn(8, 3, 16, 16)


@pytest.mark.slow
@pytest.mark.inductor
@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("make", [transformer, convolutions])
def test_deep_networks_under_inductor_are_no_alarm(make, is_mixed):
    for seed in range(10):
        torch.manual_seed(seed)
        model, batch = make()
        with torch.autocast("cpu", enabled=is_mixed):
            compile_model(model)(batch)
        assert (compile_report(model).checked, compile_report(model).fallbacks) == (("forward",), ())
