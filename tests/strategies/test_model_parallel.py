import warnings
from functools import partial
from unittest import mock

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_forge import Compile, Export, ForgeModelParallelStrategy, MetaInit
from lightning_forge.strategies import adapter
from tests.strategies import models
from tests.strategies.runs import (
    all_three,
    assert_all_three_work,
    assert_file_is,
    assert_same_training,
    checkpoints,
    eager,
    fit,
    summary,
    trainer_for,
)


@pytest.mark.parametrize("model", [models.CallsChild, models.Flat, models.Manual])
def test_an_unchanged_module(two_ranks, model):
    runs = two_ranks.run(fit, "forge_fsdp2", all_three(preflight=True, fullgraph=True), model)
    assert_all_three_work(runs, model, shards=2, shared=models.WIDTH**2 * (model is models.Flat))


@pytest.mark.slow
def test_inductor_with_checkpointing_clipping_and_accumulation(two_ranks):
    strategy = partial(ForgeModelParallelStrategy, activation_checkpointing=True, units="net.blocks.*")
    arguments = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
    runs = two_ranks.run(fit, strategy, all_three(backend="inductor", fullgraph=True), **arguments)
    assert_all_three_work(runs, shards=2, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "strategy"), [("llama", "forge_fsdp2"), ("gpt2", "forge_fsdp")])
def test_hugging_face_decoders(two_ranks, family, strategy):
    pytest.importorskip("transformers")
    model = partial(models.HuggingFace, family)
    assert_all_three_work(two_ranks.run(fit, strategy, all_three(), model), model, shards=2)


@pytest.mark.slow
@pytest.mark.parametrize("distributed", [True, False])
def test_parameters_with_no_axes(two_ranks, distributed):
    strategy = partial(ForgeModelParallelStrategy, save_distributed_checkpoint=distributed)
    options = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
    callbacks = [*(all_three() if distributed else [MetaInit()]), checkpoints()]
    runs = two_ranks.run(fit, strategy, callbacks, models.Tempered, enable_checkpointing=True, **options)
    if distributed:
        assert_all_three_work(runs, models.Tempered, shards=2, **options)
    options["max_epochs"] = 2
    runs = two_ranks.run(fit, strategy, [MetaInit()], models.Tempered, ckpt_path="checkpoints/epoch=0.ckpt", **options)
    assert_same_training(runs, eager(models.Tempered, **options)[0], skip=models.STEPS)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "precision"), [("forge_fsdp2", "bf16-true"), ("forge_fsdp", "bf16-mixed")])
def test_half_precision(two_ranks, strategy, precision):
    if strategy == "forge_fsdp" and pl.__version__ == "2.6.0":
        pytest.skip("this Lightning initializes in bfloat16 under FSDP, and so draws other weights than one process")
    runs = two_ranks.run(fit, strategy, all_three(), precision=precision)
    expected, module = eager(precision=precision)
    assert_same_training(runs, expected, tolerance=0.02)
    assert_file_is(module.float(), tolerance=0.1)


@pytest.mark.slow
def test_whole_steps_compile_with_breaks(two_ranks):
    runs = two_ranks.run(fit, "forge_fsdp2", [MetaInit(), Compile(backend="eager", regions="steps")])
    assert_same_training(runs, eager()[0])
    assert runs[0].graphs


@pytest.mark.parametrize(
    ("model", "deferred"),
    [(models.CallsChild, True), (models.CallsChild, False), (models.BuiltInInit, False), (models.DeferredInInit, True)],
)
def test_ranks_with_different_seeds_start_from_rank_zeros_model(two_ranks, model, deferred):
    runs = two_ranks.run(fit, "forge_fsdp2", [MetaInit()] * deferred, model, seed_by_rank=True)
    assert_same_training(runs, eager()[0])


def test_fast_gives_the_weights_of_one_process(two_ranks):
    runs = two_ranks.run(fit, "forge_fsdp2", [MetaInit(init="fast")])
    assert_same_training(runs, eager(models.CallsChild, MetaInit(init="fast"))[0])


def advice_as_if_large(init):
    with mock.patch.object(adapter, "_MANY_PARAMETERS", 10), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit("forge_fsdp2", [MetaInit(init=init)], max_steps=1)
    return sum('`MetaInit(init="fast")`' in str(each.message) for each in caught)


def test_a_large_model_in_exact_mode_is_advised_to_use_fast_once(two_ranks):
    assert two_ranks.run(advice_as_if_large, "exact") == [1, 0]
    assert two_ranks.run(advice_as_if_large, "fast") == [0, 0]


def test_the_precision_policy_changes_what_is_computed(two_ranks):
    strategy = partial(ForgeModelParallelStrategy, param_dtype="bf16", reduce_dtype="fp32")
    runs = two_ranks.run(fit, strategy, [MetaInit()], precision="bf16-mixed")
    assert_same_training(runs, eager()[0], tolerance=0.05)
    assert runs[0].losses != two_ranks.run(fit, "forge_fsdp2", [MetaInit()], precision="bf16-mixed")[0].losses


@pytest.mark.slow
@pytest.mark.parametrize(("data", "shards"), [(2, 2), (1, 1)], ids=["fully_shard", "tensor_parallel"])
def test_the_stock_strategy_with_the_users_own_plan(two_ranks, data, shards):
    strategy = partial(ModelParallelStrategy, data_parallel_size=data, tensor_parallel_size=2 // data)
    runs = two_ranks.run(fit, strategy, all_three(preflight=True), models.OwnPlan)
    assert_all_three_work(runs, shards=shards)
    assert runs[0].held < 0.7 * eager()[0].held


@pytest.mark.parametrize("distributed", [True, False])
def test_resuming_on_two_ranks_and_loading_into_one_process(two_ranks, distributed):
    strategy = partial(ForgeModelParallelStrategy, save_distributed_checkpoint=distributed)
    two_ranks.run(fit, strategy, [MetaInit(), checkpoints()], enable_checkpointing=True)
    path = "checkpoints/epoch=0.ckpt"
    runs = two_ranks.run(fit, strategy, [MetaInit()], ckpt_path=path, max_epochs=2)
    assert_same_training(runs, eager(max_epochs=2)[0], skip=models.STEPS)

    _, loaded = eager(models.CallsChild, MetaInit(weights=path), max_epochs=0)
    torch.testing.assert_close(loaded.state_dict(), eager()[1].state_dict())


def test_resuming_the_checkpoint_of_one_plain_process(two_ranks):
    eager(models.CallsChild, checkpoints(), enable_checkpointing=True)
    runs = two_ranks.run(fit, "forge_fsdp2", [MetaInit()], ckpt_path="checkpoints/epoch=0.ckpt", max_epochs=2)
    assert_same_training(runs, eager(max_epochs=2)[0], skip=models.STEPS)


def test_exporting_the_best_sharded_checkpoint(two_ranks):
    worst_is_first = checkpoints(monitor="val_loss", mode="max")
    callbacks = [MetaInit(), Export("model.onnx", weights="best"), worst_is_first]
    two_ranks.run(fit, "forge_fsdp2", callbacks, enable_checkpointing=True, max_epochs=2)
    assert_file_is(eager()[1])


def fit_then_validate(strategy):
    torch.manual_seed(0)
    module = models.CallsChild()
    trainer = trainer_for(strategy, all_three("model.pt2"))
    trainer.fit(module)
    scores = [trainer.validate(module, verbose=False)]
    trainer = trainer_for(strategy, all_three("model.pt2"))
    scores.append(trainer.validate(module, verbose=False))
    trainer.fit(module)
    return [score[0]["val_loss"] for score in scores], summary(trainer, module)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["forge_fsdp2", "forge_fsdp"])
def test_the_module_goes_on_after_an_export_and_in_another_trainer(two_ranks, strategy):
    expected, module = eager()
    results = two_ranks.run(fit_then_validate, strategy)
    assert results[0][0] == pytest.approx([expected.metrics["val_loss"]] * 2, rel=1e-5)
    assert_same_training([run for _, run in results], eager(lambda: module)[0])


class Standalone(models.Steps, pytorch_lightning.LightningModule):
    pass


def fit_standalone(strategy):
    return fit(strategy, all_three(), Standalone, namespace=pytorch_lightning)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["forge_fsdp2", "forge_fsdp"])
def test_the_other_namespace(two_ranks, strategy):
    assert_all_three_work(two_ranks.run(fit_standalone, strategy), shards=2)


@pytest.mark.slow
def test_four_ranks_with_tensor_parallelism(four_ranks):
    strategy = partial(ForgeModelParallelStrategy, tensor_parallel_size=2)
    runs = four_ranks.run(fit, strategy, all_three(), partial(models.OwnPlan, shards=False), gradient_clip_val=0.1)
    assert_all_three_work(runs, shards=2, gradient_clip_val=0.1)


@pytest.mark.slow
def test_four_ranks_with_hsdp(four_ranks):
    runs = four_ranks.run(fit, partial(ForgeModelParallelStrategy, replicas=2), all_three(), seed_by_rank=True)
    assert_all_three_work(runs, shards=2)
    assert [run.held for run in runs[:2]] == [run.held for run in runs[2:]]


@pytest.mark.slow
@pytest.mark.parametrize("distributed", [True, False])
@pytest.mark.parametrize("tensor", [1, 2])
def test_four_ranks_resume_what_two_saved(two_ranks, four_ranks, distributed, tensor):
    saving = partial(ForgeModelParallelStrategy, save_distributed_checkpoint=distributed)
    two_ranks.run(fit, saving, [MetaInit(init="fast"), checkpoints()], enable_checkpointing=True)
    strategy, model = partial(ForgeModelParallelStrategy, tensor_parallel_size=tensor), partial(models.OwnPlan, False)
    callbacks = [MetaInit(init="fast")]  # the random buffer is in no checkpoint
    runs = four_ranks.run(fit, strategy, callbacks, model, ckpt_path="checkpoints/epoch=0.ckpt", max_epochs=2)
    expected, _ = eager(models.CallsChild, MetaInit(init="fast"), max_epochs=2)
    assert_same_training(runs, expected, skip=models.STEPS)
