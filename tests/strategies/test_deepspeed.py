import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch

from lightning_forge import Compile, Export, ForgeDeepSpeedStrategy, MetaInit, StrategyError, check_strategy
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

pytestmark = pytest.mark.deepspeed

GRAPHS = []


def counting_backend(graph, inputs):
    GRAPHS.append(graph)
    return graph.forward


def zero(stage):
    return partial(ForgeDeepSpeedStrategy, stage=stage, logging_batch_size_per_gpu=4, reduce_bucket_size=10_000)


WORKING_AT_STAGE_3 = {
    *("Manual", "ZeroesThroughTheModule", "ListsItsGroupsEarly", "MarksWeights"),
    *("LargeAndTied", "UsesALargeWeightDirectly", "LayerReturnsItsRows", "CallsInsideABlock", "SharesBetweenBlocks"),
    *("Recomputes", "HasBuffers", "ForeachAdam", "FusedAdam"),
}
REFUSED_AT_STAGE_2 = {
    *("ClipsWithTorch", "ClipsValues", "SharpnessAware", "LogsGradientNorms", "EditsGradients", "HeadForEachRank"),
    *("BlockForEachRank", "ChoosesAmongLosses", "ExpertsInsideBlocks", "SkipsBlocks", "HasUnusedLayers", "Adafactor"),
    *("ReducesGradientsItself", "PenalizesAllExperts"),
}
REFUSED_BY_LIGHTNING = ("TwoOptimizers", "CriticWithPenalty", "UnfreezesLater")
READS_WEIGHTS_BEFORE_THEY_ARE_RESTORED = ("TeacherCopiedLate", "CallsItselfBeforeTheOptimizer")


@pytest.mark.parametrize("name", [name for name in idioms.IDIOMS if name not in REFUSED_BY_LIGHTNING])
@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.slow), 2, 3])
def test_an_idiom(two_ranks, stage, name):
    if (stage, name) == (3, "LooksOnRankZero"):
        pytest.skip("only rank zero raises, and no launcher ends the other")
    options = {"deferred": True, "resumed": name not in READS_WEIGHTS_BEFORE_THEY_ARE_RESTORED}
    works = name in WORKING_AT_STAGE_3 if stage == 3 else name not in REFUSED_AT_STAGE_2
    for refusal in two_ranks.run(equals_ddp_or_is_refused, idioms.IDIOMS[name], zero(stage), **options):
        assert refusal is None if works else "`strategy=" in refusal


@pytest.mark.parametrize("seed", seeds(quick=3))
@pytest.mark.parametrize("stage", [2, 3])
def test_a_composed_model(two_ranks, stage, seed):
    without = ["unused", "heads", "Mixture", "clips"]
    without += ["teacher", "clamps", "penalty", "decay", "Constrained"] * (stage == 3)
    two_ranks.run(composed_equals_ddp, seed, zero(stage), without)


def test_zero_plus_plus(two_ranks):
    config = {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 2}, "zero_allow_untested_optimizer": True}
    config["train_micro_batch_size_per_gpu"] = 2
    two_ranks.run(assert_equals_ddp, idioms.HasBuffers, partial(zero(3), config=config), deferred=True)


@pytest.mark.parametrize("stage", [1, 2])
def test_all_three(two_ranks, stage):
    callbacks = all_three(preflight=stage == 2, fullgraph=True)
    assert_all_three_work(two_ranks.run(fit, zero(stage), callbacks, seed_by_rank=True))


def test_stage_3_initializes_and_exports(two_ranks):
    runs = two_ranks.run(fit, zero(3), [MetaInit(), Export("model.onnx")], seed_by_rank=True)
    expected, module = eager()
    assert_same_training(runs, expected)
    assert_file_is(module)
    assert runs[0].held < 0.52 * expected.held


def keeps_torchs_linear():
    fit(zero(3))
    return torch.nn.functional.linear is torch._C._nn.linear


def test_stage_3_leaves_torch_as_it_was(two_ranks):
    assert two_ranks.run(keeps_torchs_linear) == [True, True]


@pytest.mark.parametrize("stage", [2, 3])
def test_checkpoints_resume_and_load_into_one_process(two_ranks, stage):
    callbacks = [MetaInit(), Export("model.onnx", weights="best"), checkpoints(monitor="val_loss", mode="max")]
    two_ranks.run(fit, zero(stage), callbacks, enable_checkpointing=True, max_epochs=2)
    assert_file_is(eager(accelerator=two_ranks.accelerator if stage < 3 else "cpu")[1])
    runs = two_ranks.run(fit, zero(stage), [MetaInit()], ckpt_path="checkpoints/epoch=0.ckpt", max_epochs=2)
    assert_same_training(runs, eager(max_epochs=2, accelerator=runs[0].built_on)[0], skip=models.STEPS)


def fit_with_section(section, callbacks):
    GRAPHS.clear()
    config = {
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": 4,
        "compile": section,
    }
    strategy = ForgeDeepSpeedStrategy(config=config)
    assert config["compile"] == section
    assert "compile" not in strategy.config
    return fit(lambda: strategy, callbacks), len(GRAPHS)


@pytest.mark.parametrize(("enabled", "callbacks"), [(True, []), (True, [Compile()]), (False, [])])
def test_the_compile_section(two_ranks, enabled, callbacks):
    section = {"enabled": enabled, "backend": f"{__name__}.counting_backend", "kwargs": {"fullgraph": True}}
    results = two_ranks.run(fit_with_section, section, callbacks)
    assert_same_training([run for run, _ in results], eager(accelerator=two_ranks.accelerator)[0])
    assert [bool(graphs) for _, graphs in results] == [enabled] * 2


def refusals():
    Path(f"zero{os.environ['RANK']}.json").write_text(json.dumps({"compile": {"kwargs": {"backend": "x"}}}))
    with pytest.raises(ValueError, match="backend"):
        ForgeDeepSpeedStrategy(config=f"zero{os.environ['RANK']}.json")
    with pytest.raises(StrategyError, match=r"ForgeDeepSpeedStrategy.*ZeRO-3.*forge_fsdp2"):
        fit(zero(3), [Compile(backend="eager")])
    with pytest.raises(StrategyError, match="forge_deepspeed"):
        check_strategy("deepspeed")
    with pytest.raises(StrategyError, match='regions="blocks"'):
        check_strategy("forge_deepspeed", regions="steps")


def test_what_is_refused(two_ranks):
    two_ranks.run(refusals)
