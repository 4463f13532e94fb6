"""The `Compile` callback around a run: its stages, settings, report and faults."""

import copy
import csv
import os
import pickle
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_forge import Compile, CompileError, CompileReport, ForgeWarning, compile_model, is_compiled
from lightning_forge.compiler.report import CompileEvent
from tests.callbacks.test_compile_idioms import Metrics, Outputs
from tests.compiler.models import Block, Classifier, Counting, attributes, data, fit, fit_like_eager, miscompiling
from tests.helpers import make_trainer


def names(model):
    return {path: set(found) for path, found in attributes(model).items()}


class Failing(pl.Callback):
    def on_train_batch_end(self, *args):
        raise LookupError


@pytest.mark.parametrize("regions", ["steps", "blocks"])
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


def test_two_callbacks_are_refused():
    with pytest.raises(CompileError, match="more than one"):
        fit(Classifier(), Compile(backend="eager"), Compile(backend="eager"))


def test_a_used_callback_pickles():
    fit(Classifier(), callback := Compile(backend="eager"))
    other = pickle.loads(pickle.dumps(callback))
    assert (other.settings, other.report) == (callback.settings, callback.report)
    fit(Classifier(), other)
    assert other.report.graphs == 1


def test_scalars_reach_the_logger_as_they_change():
    logger = CSVLogger(".")
    with pytest.raises(LookupError):
        fit(Classifier(), Compile(backend="eager"), Failing(), logger=logger)
    fit(Classifier(), Compile(backend="eager"), train=data(22), logger=logger)
    with open(Path(logger.log_dir, "metrics.csv")) as file:
        rows = [row for row in csv.DictReader(file) if row["compile/graphs"]]
    assert [(row["compile/graphs"], row["compile/recompiles"]) for row in rows] == [("1", "0"), ("1", "0"), ("2", "1")]
    assert float(rows[2]["compile/seconds"]) > float(rows[1]["compile/seconds"]) > 0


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


@pytest.mark.parametrize("steps", [1, 6])
def test_nothing_compiled_warns_by_the_second_batch(steps):
    model = Classifier()
    model.unused = Block()
    with pytest.raises(ForgeWarning, match=r"Nothing was compiled.*unused"):  # warnings are errors here
        fit(model, Compile(backend="eager", regions="unused"), max_steps=steps)
    assert model.global_step == min(steps, 2)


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


def test_a_backends_failure_names_the_method_and_the_cause():
    def backend(graph, inputs):
        raise NotImplementedError("no lowering")

    with pytest.raises(CompileError, match=r"(?s)Compiling `training_step` failed.*no lowering.*exclude"):
        fit(Classifier(), Compile(backend=backend))


def test_the_users_own_error_arrives_as_itself():
    class Raising(Metrics):
        def training_step(self, batch, batch_idx):
            self.mean.update(self.loss(batch))
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fit(model := Raising(), Compile(backend="eager"))
    assert model.mean.update_count == 1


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
        self.log("total", sum(each["loss"] for each in self.outputs))


def test_tensors_outlive_a_backend_that_reuses_its_memory():
    def backend(graph, inputs, options):
        previous = []

        def run(*args):
            for tensor in previous:
                tensor.data.fill_(-1)
            previous[:] = outputs = [each.clone() for each in graph(*args)]
            return outputs

        return run

    settings = {"backend": backend, "options": {"triton.cudagraphs": True}}
    fit_like_eager(model := Keeping(), settings)
    expected = make_trainer().predict(model, data())
    torch.testing.assert_close(make_trainer(Compile(**settings)).predict(model, data()), expected)


@pytest.mark.gpu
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
