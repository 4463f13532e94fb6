"""The `Compile` callback around a run: its stages, settings, report and faults."""

import contextlib
import copy
import csv
import math
import os
import pickle
import signal
import types
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from functorch.compile import make_boxed_func, nop
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from lightning_forge import Compile, CompileError, CompileReport, ForgeWarning, compile_model, is_compiled
from lightning_forge.common import _torch
from lightning_forge.compiler import CompileEvent, CompileSettings, check_toolchain, timing
from lightning_forge.compiler.tracing.events import summary as summarized
from tests.callbacks.test_compile_idioms import CallsAChild, Metrics, Outputs
from tests.compiler.models import Block, Classifier, Counting, attributes, data, fit, fit_like_eager, miscompiling
from tests.helpers import make_trainer


def names(model):
    return {path: set(found) for path, found in attributes(model).items()}


class Failing(pl.Callback):
    def on_train_batch_end(self, *args):
        raise LookupError


@pytest.mark.parametrize("regions", ["auto", "steps", "blocks"])
def test_a_failed_stage_leaves_the_module_plain_and_the_next_reuses_its_code(regions):
    model, eager, backend = Classifier(), Classifier(), Counting()
    callback = Compile(backend=backend, regions=regions)
    with pytest.raises(LookupError):
        fit(model, callback, Failing())
    fit(eager)
    assert names(model) == names(eager)
    fit(model, callback)
    assert names(model) == names(eager)
    assert (len(backend.graphs), callback.report.graphs) == (1, 1)


def test_checkpoints_have_eagers_keys():
    class Saving(pl.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            assert is_compiled(pl_module)
            trainer.save_checkpoint("last.ckpt")

    fit(Classifier(), Compile(backend="eager", regions="blocks"), Saving())
    assert list(torch.load("last.ckpt", weights_only=True)["state_dict"]) == list(Classifier().state_dict())


@pytest.mark.heavy
def test_a_module_wrapped_by_torch_compile_is_adopted_for_later_stages_too():
    model, backend = Classifier(), Counting()
    expected = fit(eager := copy.deepcopy(model))
    torch.testing.assert_close(fit(torch.compile(model, backend=backend), callback := Compile())[:2], expected[:2])
    assert names(model) == names(eager)
    make_trainer(callback).test(model, data(), verbose=False)
    assert (len(backend.graphs), backend.runs) == (2, 12)


def test_a_module_from_compile_model_gets_its_own_compilation_back():
    model = compile_model(Classifier(), backend=(backend := Counting()), regions="blocks")
    forward = model.blocks[0].forward
    fit(model, callback := Compile(regions="head"))
    assert (callback.report.compiled, backend.runs) == (("head",), 6)
    assert model.blocks[0].forward is forward
    assert not is_compiled(model.head)


@pytest.mark.heavy
def test_an_argument_that_equals_its_default_overrides_an_earlier_compilation():
    model = compile_model(Classifier(), backend=(backend := Counting()), regions="blocks")
    fit(model, callback := Compile(regions="auto"))
    assert (callback.report.compiled, backend.runs) == (("forward",), 6)


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("regions", ["auto", "blocks"])
@pytest.mark.heavy
def test_a_checked_run_in_mixed_precision(regions):
    settings = {"backend": "aot_eager", "regions": regions, "check": True}
    report, _ = fit_like_eager(Classifier(), settings, train=data(8), tolerance=1e-2, precision="bf16-mixed")
    assert (report.checked, report.fallbacks) == (report.compiled, ())


@pytest.mark.filterwarnings("ignore:`(torch.jit|LightningModule.to_torchscript).*deprecated")
@pytest.mark.parametrize("regions", ["auto", "steps", "blocks"])
@pytest.mark.heavy
def test_what_a_hook_copies_saves_or_scripts_is_plain(regions):
    class Keeping(pl.Callback):
        def on_train_batch_end(self, trainer, pl_module, *args):
            self.copies = copy.deepcopy(pl_module), copy.copy(pl_module.blocks[0])
            self.pickled, self.scripted = pickle.dumps(pl_module.blocks), pl_module.to_torchscript()

    fit(model := Classifier(), Compile(backend="eager", regions=regions), kept := Keeping(), max_steps=2)
    assert not any(map(is_compiled, kept.copies))
    assert b"lightning_forge" not in kept.pickled
    assert torch.equal(kept.scripted(x := torch.ones(2, 4)), model(x))


def test_the_other_lightning_namespace():
    class Other(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.linear(batch[0]).square().mean())
            return loss

        configure_optimizers = Classifier.configure_optimizers

    trainer = make_trainer(callback := Compile(backend="eager", fullgraph=True), namespace=pytorch_lightning)
    trainer.fit(Other(), data())
    assert (callback.report.graphs, list(trainer.callback_metrics)) == (1, ["loss"])


def test_disabled_does_nothing():
    fit(Classifier(), callback := Compile(enabled=False, backend=miscompiling, cache_dir="cache", regions=["missing"]))
    assert (callback.report, os.listdir()) == (None, [])
    assert not Compile.from_config({"compile": {"backend": "eager"}}).settings.enabled


def test_a_config_file_may_have_up_to_eight_mebibytes(tmp_path):
    (file := tmp_path / "config.json").write_text('{"compile": {"enabled": true}}'.ljust(8 << 20))
    assert Compile.from_config(file).settings.enabled
    file.write_text(file.read_text() + " ")
    with pytest.raises(ValueError, match="larger than 8 MiB"):
        Compile.from_config(file)


def test_two_callbacks_are_refused():
    with pytest.raises(CompileError, match="more than one"):
        fit(Classifier(), Compile(backend="eager"), Compile(backend="eager"))


@pytest.mark.heavy
def test_a_used_callback_pickles():
    fit(Classifier(), callback := Compile(backend="eager"))
    other = pickle.loads(pickle.dumps(callback))
    assert (other.settings, other.report) == (callback.settings, callback.report)
    fit(Classifier(), other)
    assert other.report.graphs == 1


@pytest.mark.heavy
def test_scalars_reach_the_logger_as_they_change():
    logger = CSVLogger(".")
    with pytest.raises(LookupError):
        fit(Classifier(), Compile(backend="eager"), Failing(), logger=logger)
    fit(Classifier(), Compile(backend="eager"), train=data(22), logger=logger)
    with open(Path(logger.log_dir, "metrics.csv")) as file:
        rows = [row for row in csv.DictReader(file) if row["compile/graphs"]]
    assert [(row["compile/graphs"], row["compile/recompiles"]) for row in rows] == [("1", "0"), ("1", "0"), ("2", "1")]
    assert float(rows[2]["compile/seconds"]) > float(rows[1]["compile/seconds"]) > 0


@pytest.mark.heavy
def test_other_compilations_stay_out_of_the_report():
    class Other(pl.Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            torch.compile(lambda x: (x.sin(), print(end=""))[0].cos(), backend="eager")(batch[0])

    report, _ = fit_like_eager(Classifier(), callbacks=lambda: [Other()])
    assert (report.graphs, report.graph_breaks) == (1, ())


def test_the_report_is_a_few_lines():
    breaks = tuple(CompileEvent("forward", "model.py", line, "print") for line in range(5))
    compiled = ("stem", "stages.0.blocks.0", "stages.0.blocks.1")
    report = CompileReport("inductor", compiled, graphs=1, compile_seconds=2, graph_breaks=breaks, cache_hits=2)
    assert str(report).splitlines() == [
        "Compile (inductor): stem, stages.0.blocks.* (2)",
        "  1 graph in 2.0 s, 5 graph breaks, 0 recompiles, 2 of 2 cache hits",
        *(f"  graph break at model.py:{line} in forward: print" for line in range(3)),
        "  and 2 more in `report.graph_breaks`",
    ]


def test_the_report_groups_repeats_and_leads_with_the_users_files():
    files = ["/site-packages/library.py", "model.py", "model.py"]
    recompiles = tuple(CompileEvent("forward", file, 1, "size mismatch") for file in files)
    assert str(CompileReport("eager", recompiles=recompiles)).splitlines()[2:] == [
        "  recompile at model.py:1 in forward: size mismatch (2 times)",
        "  recompile at /site-packages/library.py:1 in forward: size mismatch",
        "  Sizes change from batch to batch: `dynamic=True` would spare these recompiles.",
    ]


@pytest.mark.parametrize("compiled_step", [1, 7])
def test_measure_times_eager_and_then_compiled_steps(monkeypatch, compiled_step):
    class Clock(pl.Callback):
        """A step takes 3 seconds eagerly, and its optimizer one more."""

        now = runs = 0

        def on_before_backward(self, *args):
            self.now, self.runs = self.now + (compiled_step if backend.runs > self.runs else 3), backend.runs

        def on_train_batch_end(self, *args):
            self.now += 1

    clock, backend, printed = Clock(), Counting(), []
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(Compile, "_print", staticmethod(lambda trainer, text: printed.append(str(text))))
    callback, is_slower = Compile(backend=backend, measure=2), compiled_step > 3
    eager = copy.deepcopy(model := Classifier())
    with pytest.warns(ForgeWarning, match="0.50x eager's speed") if is_slower else contextlib.nullcontext():
        torch.testing.assert_close(fit(model, clock, callback), fit(eager))
    report = callback.report
    assert (backend.runs, report.speedup, report.optimizer_share) == (
        4,
        4 / (compiled_step + 1),
        1 / (compiled_step + 1),
    )
    assert report.break_even_step == (None if is_slower else 2 + math.ceil(report.compile_seconds / 2))
    began, advice, summary = printed
    assert ("first `training_step`" in began, "fused=True" in advice, "eager's speed" in summary) == (True, True, True)


@pytest.mark.parametrize("steps", [1, 6])
def test_nothing_compiled_warns_by_the_second_batch(steps):
    model = Classifier()
    model.unused = Block()
    with pytest.raises(ForgeWarning, match=r"Nothing was compiled.*unused"):  # warnings are errors here
        fit(model, Compile(backend="eager", regions="unused"), max_steps=steps)
    assert model.global_step == min(steps, 2)


@pytest.mark.parametrize(("width", "is_little"), [(7, False), (9, True)])
def test_a_step_of_which_under_half_is_compiled_warns_with_the_cause(width, is_little):
    class Printing(nn.Linear):
        def forward(self, x):
            print(end="")
            return super().forward(x)[:, :4]

    model = CallsAChild()
    model.net = nn.Sequential(Printing(4, width, bias=False), nn.Linear(4, 8, bias=False))
    with pytest.warns(ForgeWarning, match="Only 47% of.*print") if is_little else contextlib.nullcontext():
        report, _ = fit_like_eager(model)
    assert report.compiled_share == 8 / (8 + width)


def test_what_runs_eagerly_in_validation_alone_does_not_lower_the_share():
    class PrintsInValidation(nn.Linear):
        def forward(self, x):
            if not self.training:
                print(end="")
            return super().forward(x)

    class Validating(CallsAChild):
        validation_step = CallsAChild.training_step

    model = Validating()
    model.net = nn.Sequential(PrintsInValidation(4, 64), nn.Linear(64, 8))
    report, _ = fit_like_eager(model, val=data(), num_sanity_val_steps=2)
    assert report.fallbacks
    assert report.compiled_share == 1


def test_a_graph_break_that_dynamo_does_not_explain_is_given_with_its_details():
    message = "TypeError when making fake tensor call\n  Explanation: \n\n  Developer debug context: no `mask`\n"
    assert summarized(message) == "TypeError when making fake tensor call: no `mask`"


@pytest.fixture
def no_cpp_compiler():
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):  # where the CXX variable ends up
        yield


@pytest.mark.usefixtures("no_cpp_compiler")
def test_a_missing_cpp_compiler_is_refused_before_the_first_step():
    with pytest.raises(CompileError, match=r"needs a C\+\+ compiler.*apt install g\+\+.*on_unsupported"):
        fit(Classifier(), Compile(), Failing())
    with pytest.raises(CompileError, match=r"needs a C\+\+ compiler"):
        compile_model(Classifier())


@pytest.mark.usefixtures("no_cpp_compiler")
def test_or_the_model_trains_eagerly():
    with pytest.warns(ForgeWarning, match=r"runs eagerly.*C\+\+ compiler"):
        report, _ = fit_like_eager(Classifier(), {"backend": "inductor", "on_unsupported": "warn"})
    assert report is None


@pytest.mark.parametrize("variable", ["CC", "PATH"])
def test_triton_without_a_c_compiler_is_refused(monkeypatch, variable):
    monkeypatch.setattr(_torch, "has_triton", lambda: True)
    monkeypatch.delenv("CC", raising=False)
    check_toolchain(CompileSettings(), torch.device("cuda"))
    monkeypatch.setenv(variable, "missing")
    with pytest.raises(CompileError, match=r"C compiler.*apt install gcc.*on_unsupported"):
        check_toolchain(CompileSettings(), torch.device("cuda"))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_missing_python_headers_are_refused(monkeypatch, tmp_path, device):
    monkeypatch.setattr(_torch, "has_triton", lambda: True)
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    monkeypatch.setattr("sysconfig.get_config_var", lambda name: None)
    with pytest.raises(CompileError, match=r"Python.h.*python3-dev"):
        check_toolchain(CompileSettings(), torch.device(device))
    (tmp_path / "own").mkdir(), (tmp_path / "own/Python.h").touch()
    monkeypatch.setenv("CPATH", str(tmp_path / "own"))
    check_toolchain(CompileSettings(), torch.device(device))


def test_cuda_graphs_from_inductors_own_config_count():
    with torch._inductor.config.patch({"triton.cudagraphs": True}):
        settings = [{}, {"options": {"triton.cudagraphs": False}}, {"backend": "eager"}]
        assert [CompileSettings(**each).uses_cuda_graphs for each in settings] == [True, False, False]


def test_with_fullgraph_a_backends_failure_names_the_method_and_the_cause():
    def backend(graph, inputs):
        raise NotImplementedError("no lowering")

    with pytest.raises(CompileError, match=r"`forward` could not be compiled.*no lowering"):
        fit(Classifier(), Compile(backend=backend, fullgraph=True))


@pytest.mark.heavy
def test_the_users_own_error_arrives_as_itself():
    class Raising(Metrics):
        def training_step(self, batch, batch_idx):
            self.mean.update(self.loss(batch))
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fit(model := Raising(), Compile(backend="eager"))
    assert model.mean.update_count == 1


@pytest.mark.heavy
def test_ctrl_c_while_compiling_leaves_a_module_that_trains_again():
    def backend(graph, inputs):
        if not interrupted:
            interrupted.append(True)
            signal.raise_signal(signal.SIGINT)
        return graph

    interrupted, model, callback = [], Outputs(), Compile(backend=backend)
    eager, flags = copy.deepcopy(model), torch._dynamo.config.get_config_copy()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(SystemExit):
            fit(model, callback)
    finally:
        signal.signal(signal.SIGINT, handler)  # Lightning ignores the signal from then on
    assert not is_compiled(model)
    assert torch._dynamo.config.get_config_copy() == flags
    torch.testing.assert_close(fit(model, callback), fit(eager), rtol=0, atol=0)
    assert names(model) == names(eager)


class Keeping(Outputs):
    def on_train_epoch_end(self):
        self.log("total", sum(found["loss"] for found in self.outputs))


@pytest.mark.heavy
def test_tensors_outlive_a_backend_that_reuses_its_memory():
    def backend(graph, inputs, options):
        previous = []

        def run(*args):
            for tensor in previous:
                tensor.data.fill_(-1)
            previous[:] = outputs = [tensor.clone() for tensor in graph(*args)]
            return outputs

        return run

    settings = {"backend": backend, "options": {"triton.cudagraphs": True}}
    fit_like_eager(model := Keeping(), settings)
    expected = make_trainer().predict(model, data())
    torch.testing.assert_close(make_trainer(Compile(**settings)).predict(model, data()), expected)


class AccumulatesByHand(Classifier):
    def __init__(self, blocks):
        super().__init__(blocks)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class KeepsGradients(Classifier):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        optimizer.zero_grad(set_to_none=False)


class TrainsItsHead(Classifier):
    """Nothing clears the gradients of its other layers."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=0.1)

    def on_after_backward(self):
        assert self.stem.weight.grad.isfinite().all()


@pytest.mark.parametrize(
    ("model", "accumulate"), [(Classifier, 2), (AccumulatesByHand, 1), (KeepsGradients, 1), (TrainsItsHead, 1)]
)
def test_gradients_outlive_a_backend_that_reuses_its_memory(model, accumulate):
    storages = []

    def backward_compiler(graph, inputs):
        def run(*args):
            gradients = [None if value is None else value.clone() for value in graph(*args)]
            storages.extend(value.untyped_storage() for value in gradients if value is not None)
            return gradients

        return make_boxed_func(run)

    def backend(graph, inputs, options):
        compiled = aot_autograd(fw_compiler=nop, bw_compiler=backward_compiler)(graph, inputs)

        def replay(*args):
            while storages:
                storages.pop().fill_(255)
            return compiled(*args)

        return replay

    settings = {"backend": backend, "options": {"triton.cudagraphs": True}}
    fit_like_eager(model(0), settings, tolerance=1e-6, accumulate_grad_batches=accumulate)


@pytest.mark.real_gpu
def test_gradients_that_nothing_clears_outlive_cuda_graph_replays():
    settings = {"backend": "inductor", "mode": "reduce-overhead"}
    fit_like_eager(TrainsItsHead(), settings, tolerance=1e-3, accelerator="cuda", devices=1)


@pytest.mark.real_gpu
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("regions", ["auto", "blocks"])
def test_tensors_outlive_cuda_graph_replays(regions, accumulate):
    settings = {"backend": "inductor", "mode": "reduce-overhead", "regions": regions}
    arguments = {"accelerator": "cuda", "devices": 1}
    model = Keeping()
    fit_like_eager(model, settings, tolerance=1e-3, val=data(), accumulate_grad_batches=accumulate, **arguments)
    expected = make_trainer(**arguments).predict(model, data())
    actual = make_trainer(Compile(**settings), **arguments).predict(model, data())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
