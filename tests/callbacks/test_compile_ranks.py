"""`Compile` under DDP, on two real ranks."""

import os
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_forge import Compile, ForgeError, ForgeWarning
from lightning_forge.compiler.cache import CompileCache
from tests.callbacks.test_compile_idioms import Checkpointed
from tests.compiler.models import Classifier, data, fit, miscompiling
from tests.strategies.conftest import ranks_accelerator, two_ranks  # noqa: F401

pytestmark = pytest.mark.distributed


class Wide(Checkpointed):
    """Its gradients fill several buckets. It notes when a compiled backward pass starts, and when a reduction does."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 512, bias=False), nn.Linear(512, 3, bias=False)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(512, 512, bias=False), nn.Tanh()) for _ in range(4))
        self.steps = []

    def on_fit_start(self):
        self.trainer.strategy.model.register_comm_hook(None, self.reduce)

    def reduce(self, state, bucket):
        self.steps[-1].append("reduce")
        return allreduce_hook(None, bucket)

    def on_before_backward(self, loss):
        self.steps.append(events := [])
        pending, seen = [loss.grad_fn], set()
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [following for following, _ in node.next_functions]
                if node.name() == "CompiledFunctionBackward":
                    node.register_prehook(lambda _: events.append("backward"))


def fit_on_ranks(model, *callbacks, **arguments):
    strategy = DDPStrategy(bucket_cap_mb=1, **arguments)
    accelerator = os.environ["TEST_ACCELERATOR"]
    return fit(model, *callbacks, train=data(24), strategy=strategy, devices=2, accelerator=accelerator)


def train_both_ways(backend):
    torch.manual_seed(0)
    expected = fit_on_ranks(eager := Wide())
    torch.manual_seed(0)
    with mock.patch.object(CompileCache, "save", autospec=True, side_effect=CompileCache.save) as save:
        actual = fit_on_ranks(
            model := Wide(), callback := Compile(backend=backend, fullgraph=True, check=True, cache_dir="cache")
        )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    return callback.report, model.steps, eager.steps, save.called


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.inductor, pytest.mark.slow])]
)
def test_a_network_of_several_buckets_is_compiled_in_parts(two_ranks, backend):  # noqa: F811
    results = two_ranks.run(train_both_ways, backend)
    for report, steps, eager_steps, _ in results:
        assert (report.graph_breaks, report.recompiles) == ((), ())
        assert report.checked == ("stem", *(f"blocks.{index}" for index in range(4)), "head")
        assert [step.count("reduce") for step in steps] == [step.count("reduce") for step in eager_steps]
        assert steps[-1].count("reduce") > 2
        assert "backward" in steps[-1][steps[-1].index("reduce") :], "a reduction overlaps the backward pass"
    assert [saved for *_, saved in results] == [True, True]
    assert backend != "inductor" or sorted(os.listdir("cache")) == ["compile-cache-1.zip", "compile-cache.zip"]


class Idle(Classifier):
    def __init__(self):
        super().__init__()
        self.idle = nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "idle": self.idle(batch[0])}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert self.idle.weight.grad is None


def train_with_an_idle_head():
    results = []
    for callbacks in ([Compile(backend="aot_eager")], []):
        torch.manual_seed(0)
        results.append(fit_on_ranks(Idle(), *callbacks, find_unused_parameters=True))
    torch.testing.assert_close(*results)


def test_a_head_outside_the_loss_gets_no_gradient(two_ranks):  # noqa: F811
    two_ranks.run(train_with_an_idle_head)


class Reducing(nn.Linear):
    def forward(self, x):
        count = (x > 0).sum().float()
        torch.distributed.all_reduce(count)
        return super().forward(x) / count


def train_with_a_collective_and_a_wrong_rank():
    backend = miscompiling if int(os.environ["RANK"]) else "aot_eager"
    results = []
    for callbacks in ([], [Compile(backend=backend, regions=["stem", "blocks"])]):
        torch.manual_seed(0)
        model = Classifier()
        model.stem = Reducing(4, 8)
        with warnings.catch_warnings(action="ignore", category=ForgeWarning):
            results.append(fit_on_ranks(model, *callbacks))
    torch.testing.assert_close(*results)
    return callbacks[0].report


def test_a_collective_runs_once_and_a_rank_falls_back_alone(two_ranks):  # noqa: F811
    reports = two_ranks.run(train_with_a_collective_and_a_wrong_rank)
    assert [len(report.fallbacks) for report in reports] == [0, 2]
    for report in reports:
        assert [(event.region, event.reason) for event in report.unchecked] == [("stem", "has collectives")]


def error_with_a_bad_cache():
    with pytest.raises(ForgeError) as caught:
        fit_on_ranks(Classifier(), Compile(backend="eager", cache_dir="file/cache"))
    return str(caught.value)


def test_a_cache_that_cannot_be_written_ends_both_ranks_with_its_cause(two_ranks):  # noqa: F811
    Path("file").touch()
    assert all("cannot be written" in error for error in two_ranks.run(error_with_a_bad_cache))
