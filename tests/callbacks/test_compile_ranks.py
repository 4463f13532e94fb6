"""`Compile` under DDP, on two real ranks."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_forge import Compile, ForgeError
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


def train_both_ways():
    torch.manual_seed(0)
    expected = fit_on_ranks(eager := Wide())
    torch.manual_seed(0)
    with mock.patch.object(CompileCache, "save", autospec=True, side_effect=CompileCache.save) as save:
        actual = fit_on_ranks(model := Wide(), callback := Compile(fullgraph=True, check=True, cache_dir="cache"))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    return callback.report, model.steps, eager.steps, save.called


@pytest.mark.inductor
@pytest.mark.slow
def test_inductor_with_buckets_checkpointing_and_check(two_ranks):  # noqa: F811
    results = two_ranks.run(train_both_ways)
    for report, steps, eager_steps, _ in results:
        assert (report.checked, report.graph_breaks, report.recompiles) == (("training_step",), (), ())
        assert [step.count("reduce") for step in steps] == [step.count("reduce") for step in eager_steps]
        assert steps[-1].count("reduce") > 2
        assert "backward" in steps[-1][steps[-1].index("reduce") :], "a reduction overlaps the backward pass"
    assert [saved for *_, saved in results] == [True, True]
    assert sorted(os.listdir("cache")) == ["compile-cache-1.zip", "compile-cache.zip"]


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


def error_of(settings_by_rank):
    with pytest.raises(ForgeError) as caught:
        fit_on_ranks(Classifier(), Compile(**{"backend": "eager"} | settings_by_rank[int(os.environ["RANK"])]))
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ([{"check": True}, {"check": True, "backend": miscompiling}], "differs from eager"),
        ([{"cache_dir": "file/cache"}] * 2, "cannot be written"),
    ],
    ids=["check", "cache"],
)
def test_a_failure_on_one_rank_ends_both_with_its_cause(two_ranks, settings, cause):  # noqa: F811
    Path("file").touch()
    errors = two_ranks.run(error_of, settings)
    assert all(cause in error for error in errors)
    assert sum(error.startswith("Rank") for error in errors) == (cause == "differs from eager")
