from functools import partial

import pytest
import torch
from lightning.pytorch import Callback

from lightning_forge import Export, ForgeFSDPStrategy, MetaInit, StrategyError
from tests.strategies import idioms, models
from tests.strategies.against_ddp import assert_equals_ddp, composed_equals_ddp, equals_ddp_or_is_refused, seeds
from tests.strategies.runs import (
    all_three,
    assert_all_three_work,
    assert_file_is,
    assert_same_training,
    checkpoints,
    eager,
    fit,
)

WORKING = {
    *("ListsItsGroupsEarly", "MarksWeights", "HeadForEachRank", "ExpertsInsideBlocks", "LargeAndTied", "Recomputes"),
    *("UsesALargeWeightDirectly", "LayerReturnsItsRows", "HasBuffers", "UnfreezesLater", "HasUnusedLayers"),
    *("ForeachAdam", "FusedAdam"),
}


@pytest.mark.parametrize("name", idioms.IDIOMS)
def test_an_idiom(two_ranks, name):
    options = {"deferred": True, "resumed": True}
    for refusal in two_ranks.run(equals_ddp_or_is_refused, idioms.IDIOMS[name], "forge_fsdp", **options):
        assert refusal is None if name in WORKING else "`strategy=" in refusal


@pytest.mark.parametrize("name", ["HasUnusedLayers", "HasBuffers"])
def test_an_idiom_with_a_sharded_checkpoint(two_ranks, name):
    strategy = partial(ForgeFSDPStrategy, state_dict_type="sharded")
    two_ranks.run(assert_equals_ddp, idioms.IDIOMS[name], strategy, resumed=True)


@pytest.mark.parametrize("seed", seeds(quick=4))
def test_a_composed_model(two_ranks, seed):
    two_ranks.run(composed_equals_ddp, seed, "forge_fsdp", ("manual", "teacher", "penalty", "decay", "Constrained"))


def test_all_three_with_clipping(two_ranks):
    callbacks = all_three(preflight=True, fullgraph=True)
    runs = two_ranks.run(fit, "forge_fsdp", callbacks, seed_by_rank=True, gradient_clip_val=0.1)
    assert_all_three_work(runs, shards=2, gradient_clip_val=0.1)


def test_the_parents_policies(two_ranks):
    policies = {"auto_wrap_policy": {models.Block}, "activation_checkpointing_policy": {models.Block}}
    assert_all_three_work(two_ranks.run(fit, partial(ForgeFSDPStrategy, **policies), all_three()), shards=2)


def test_flat_parameters_initialize_and_export(two_ranks):
    runs = two_ranks.run(fit, partial(ForgeFSDPStrategy, use_orig_params=False), [MetaInit(), Export("model.onnx")])
    expected, module = eager()
    assert_same_training(runs, expected)
    assert_file_is(module)


def refuses_scalars():
    with pytest.raises(StrategyError, match=r"no axes: temperature.*forge_fsdp2"):
        fit("forge_fsdp", [MetaInit()], models.Tempered)


def test_a_parameter_with_no_axes_is_refused(two_ranks):
    two_ranks.run(refuses_scalars)


class Watch(Callback):
    """Notes how many parameters have data each time one is filled."""

    def setup(self, trainer, module, stage):
        self.module, self.most = module, 0

    def __call__(self, name, tensor):
        held = sum(p.numel() for p in self.module.parameters() if not p.is_meta and not hasattr(p, "_param_infos"))
        self.most = max(self.most, held)


def most_held_while_filling():
    watch = Watch()
    fit("forge_fsdp", [watch, MetaInit(on_tensor=watch)], max_epochs=0)
    return watch.most


def test_units_are_sharded_as_they_are_filled(two_ranks):
    assert all(0 < most < 0.7 * eager()[0].held for most in two_ranks.run(most_held_while_filling))


@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_checkpoints_resume_and_load_into_one_process(two_ranks, kind):
    strategy = partial(ForgeFSDPStrategy, state_dict_type=kind)
    two_ranks.run(fit, strategy, [MetaInit(), checkpoints()], enable_checkpointing=True)
    path = "checkpoints/epoch=0.ckpt"
    _, loaded = eager(models.CallsChild, MetaInit(weights=path), max_epochs=0)
    torch.testing.assert_close(loaded.state_dict(), eager()[1].state_dict())
    runs = two_ranks.run(fit, strategy, [MetaInit()], ckpt_path=path, max_epochs=2)
    assert_same_training(runs, eager(max_epochs=2)[0], skip=models.STEPS)
