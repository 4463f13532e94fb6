"""One training run, on whichever ranks call it, and its comparison with plain eager PyTorch."""

import dataclasses
import os

import lightning.pytorch as pl
import onnxruntime
import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lightning_forge import Compile, Export, MetaInit
from lightning_forge.common.selection import repeated_blocks
from tests.helpers import make_trainer
from tests.strategies.models import TOKENS, CallsChild


@dataclasses.dataclass
class Run:
    losses: list
    metrics: dict
    held: int
    graphs: int | None
    exports: list
    built_on: str


def all_three(path="model.onnx", preflight=False, **compile_settings):
    """A preflight costs as much as the export, so each strategy has it in one test."""
    return [MetaInit(), Compile(**{"backend": "aot_eager"} | compile_settings), Export(path, preflight=preflight)]


def trainer_for(strategy, callbacks, **arguments):
    """`strategy` is a name, or a function that makes one: an instance serves only one process."""
    return make_trainer(
        *callbacks,
        strategy=strategy() if callable(strategy) else strategy,
        accelerator=os.environ.get("TEST_ACCELERATOR", "cpu"),
        use_distributed_sampler=False,
        **{"devices": int(os.environ.get("LOCAL_WORLD_SIZE", 1))} | arguments,
    )


def fit(strategy="auto", callbacks=(), model=CallsChild, *, seed_by_rank=False, ckpt_path=None, **arguments):
    torch._dynamo.reset()
    torch.manual_seed(int(os.environ["RANK"]) if seed_by_rank else 0)
    module = model()
    trainer = trainer_for(strategy, callbacks, **arguments)
    trainer.fit(module, ckpt_path=ckpt_path)
    return summary(trainer, module)


def summary(trainer, module):
    local = [getattr(p, "ds_tensor", p.to_local() if hasattr(p, "to_local") else p) for p in module.parameters()]
    return Run(
        losses=module.losses,
        metrics={name: value.item() for name, value in trainer.callback_metrics.items() if name != "loss"},
        held=sum(tensor.numel() for tensor in local),
        graphs=next((c.report.graphs for c in trainer.callbacks if isinstance(c, Compile) and c.report), None),
        exports=[report for c in trainer.callbacks if isinstance(c, Export) for report in c.reports],
        built_on=built_on(trainer.strategy),
    )


def built_on(strategy):
    """The default device during `configure_model`. Its generator gives the weights, so the oracle must use it too."""
    is_replicated = isinstance(strategy, DDPStrategy | SingleDeviceStrategy)
    return strategy.root_device.type if is_replicated and not getattr(strategy, "zero_stage_3", False) else "cpu"


def eager(model=CallsChild, *callbacks, **arguments):
    """The oracle: the same module and batches in one process, with none of our code unless it is passed in."""
    torch.manual_seed(0)
    module = model()
    trainer = make_trainer(*callbacks, **arguments)
    trainer.fit(module)
    return summary(trainer, module), module


def assert_same_training(runs, expected, *, skip=0, tolerance=2e-5):
    losses = torch.tensor([run.losses for run in runs]).mean(0)
    torch.testing.assert_close(losses, torch.tensor(expected.losses[skip:]), rtol=tolerance, atol=tolerance)
    for run in runs:
        torch.testing.assert_close(run.metrics, expected.metrics, rtol=tolerance, atol=tolerance)


def assert_file_is(module, path="model.onnx", tolerance=2e-4):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    tokens = TOKENS[1, :3, :-1]
    (logits,) = session.run(None, {"tokens": tokens.numpy()})
    torch.testing.assert_close(torch.tensor(logits), module.logits(tokens), rtol=tolerance, atol=tolerance)


def assert_all_three_work(runs, oracle=CallsChild, *, shards=1, shared=0, **arguments):
    """The losses, the share that a rank holds and the exported file, against a run in one process.

    The blocks must be sharded, but for `shared` numbers that several of them use.
    """
    expected, module = eager(oracle, accelerator=runs[0].built_on, **arguments)
    assert_same_training(runs, expected)
    assert_file_is(module)
    for run in runs:
        assert run.graphs
        assert [report.passed for report in run.exports] == [True]
    in_blocks = {p for block in repeated_blocks(module).values() for p in block.parameters()}
    sharded = sum(p.numel() for p in in_blocks) - shared
    assert sum(run.held for run in runs) / len(runs) <= (expected.held - sharded + sharded / shards) * 1.02


def checkpoints(**arguments):
    return pl.callbacks.ModelCheckpoint(dirpath="checkpoints", filename="{epoch}", **arguments)
