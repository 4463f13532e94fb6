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
from lightning_forge.compiler.cache import Cache
from tests.callbacks.test_compile_idioms import Checkpointed
from tests.compiler.models import Classifier, data, fit, miscompiling
from tests.strategies.conftest import two_ranks  # noqa: F401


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


def fit_on_ranks(model, *callbacks):
    strategy = DDPStrategy(bucket_cap_mb=1)
    accelerator = os.environ["TEST_ACCELERATOR"]
    return fit(model, *callbacks, train=data(24), strategy=strategy, devices=2, accelerator=accelerator)


def train_both_ways():
    torch.manual_seed(0)
    expected = fit_on_ranks(eager := Wide())
    torch.manual_seed(0)
    with mock.patch.object(Cache, "save", autospec=True, side_effect=Cache.save) as save:
        actual = fit_on_ranks(model := Wide(), callback := Compile(fullgraph=True, check=True, cache_dir="cache"))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    return callback.report, model.steps, eager.steps, save.called


def test_inductor_with_buckets_checkpointing_and_check(two_ranks):  # noqa: F811
    results = two_ranks.run(train_both_ways)
    for report, steps, eager_steps, _ in results:
        assert (report.checked, report.graph_breaks, report.recompiles) == (("training_step",), (), ())
        assert [step.count("reduce") for step in steps] == [step.count("reduce") for step in eager_steps]
        assert steps[-1].count("reduce") > 2
        assert "backward" in steps[-1][steps[-1].index("reduce") :], "a reduction overlaps the backward pass"
    assert [saved for *_, saved in results] == [True, False]
    assert os.listdir("cache") == ["compile-cache.zip"]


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
    assert sum(error.startswith("Rank") for error in errors) == 1
