"""Training a module under DDP and under a sharded strategy on the same ranks, and comparing the two."""

import contextlib
import shutil
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

from lightning_forge import MetaInit, StrategyError, meta_init
from tests.strategies.programs import Composed
from tests.strategies.runs import trainer_for

DDP = "ddp_find_unused_parameters_true"


def whole_state(trainer, module):
    """Every weight and buffer, read without this package."""
    with contextlib.ExitStack() as stack:
        if isinstance(trainer.strategy.model, FullyShardedDataParallel):
            stack.enter_context(FullyShardedDataParallel.summon_full_params(trainer.strategy.model, writeback=False))
        elif any(hasattr(parameter, "ds_id") for parameter in module.parameters()):
            from deepspeed.runtime.zero import GatheredParameters

            stack.enter_context(GatheredParameters(list(module.parameters())))
        return {
            name.replace("_fsdp_wrapped_module.", ""): getattr(value, "full_tensor", value.clone)().detach().cpu()
            for name, value in (*module.named_parameters(), *module.named_buffers())
        }


def train(make, strategy, *, deferred=False, resumed=False):
    """Two epochs, with `resumed` in two runs. Returns the weights, and the numbers that the last run saw."""
    path = None
    for epochs in (1, 2) if resumed else (2,):
        torch.manual_seed(0)
        with meta_init() if deferred else contextlib.nullcontext():
            module = make()
        trainer = trainer_for(strategy, [MetaInit()] * deferred, max_epochs=epochs, **module.trainer_arguments)
        trainer.fit(module, ckpt_path=path)
        if epochs == 1:
            if dist.get_rank() == 0:
                shutil.rmtree("saved", ignore_errors=True)
            trainer.save_checkpoint(path := "saved/run.ckpt")
    return {"state": whole_state(trainer, module), "seen": torch.tensor(module.seen)}


def equals_ddp_or_is_refused(make, strategy, **options):
    """Return the message of the refusal, if there is one."""
    try:
        return assert_equals_ddp(make, strategy, **options)
    except StrategyError as error:
        return str(error)


def composed_equals_ddp(seed, strategy, without=()):
    """With `without`, the model is tried whole too, and may then be refused."""
    chosen = Composed(seed)
    options = {"deferred": chosen.is_deferred, "resumed": chosen.resumes}
    if without:
        equals_ddp_or_is_refused(partial(Composed, seed), strategy, **options)
    assert_equals_ddp(partial(Composed, seed, without), strategy, **options)


def seeds(quick):
    return [pytest.param(seed, marks=pytest.mark.slow if seed >= quick else []) for seed in range(100)]


def assert_equals_ddp(make, strategy, *, deferred=False, resumed=False, tolerance=2e-5):
    expected = train(make, DDP, resumed=resumed)
    actual = train(make, strategy, deferred=deferred, resumed=resumed)
    failure = None
    try:
        torch.testing.assert_close(actual, expected, rtol=tolerance * 10, atol=tolerance)
    except AssertionError as error:
        failure = str(error)
    dist.all_gather_object(failures := [None] * dist.get_world_size(), failure)
    assert not any(failures), failures
