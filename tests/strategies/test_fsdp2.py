"""`forge_fsdp2` against DDP on the same ranks."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from lightning_forge import Compile, Export, ForgeModelParallelStrategy, StrategyError
from lightning_forge.strategies.fsdp2.layout import LARGE
from tests.strategies import idioms, models
from tests.strategies.against_ddp import assert_equals_ddp, composed_equals_ddp, seeds, train
from tests.strategies.runs import assert_same_training, checkpoints, eager, fit, trainer_for

OTHER_OPTIONS = partial(
    ForgeModelParallelStrategy,
    reshard_after_forward=False,
    activation_checkpointing=True,
    save_distributed_checkpoint=False,
)


@pytest.mark.parametrize("name", idioms.IDIOMS)
def test_an_idiom(two_ranks, name):
    two_ranks.run(assert_equals_ddp, idioms.IDIOMS[name], "forge_fsdp2", deferred=True, resumed=True)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("HasBuffers", "AveragesWeights", "SkipsBlocks") else pytest.mark.slow)
        for name in idioms.IDIOMS
    ],
)
def test_an_idiom_with_the_other_options(two_ranks, name):
    two_ranks.run(assert_equals_ddp, idioms.IDIOMS[name], OTHER_OPTIONS, resumed=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["BlockForEachRank", "BlockWritesToItself", "PenalizesWeights", "ClipsWithTorch"])
def test_an_idiom_with_replicas(four_ranks, name):
    four_ranks.run(assert_equals_ddp, idioms.IDIOMS[name], partial(ForgeModelParallelStrategy, replicas=2))


@pytest.mark.parametrize("seed", seeds(quick=8))
def test_a_composed_model(two_ranks, seed):
    two_ranks.run(composed_equals_ddp, seed, "forge_fsdp2")


@pytest.mark.parametrize(
    ("name", "regions"), [("BlockWritesToItself", "auto"), ("HooksGradients", "auto"), ("PenalizesWeights", "steps")]
)
def test_an_idiom_compiled(two_ranks, name, regions):
    two_ranks.run(compiled_equals_ddp, name, regions)


def compiled_equals_ddp(name, regions):
    class Compiled(idioms.IDIOMS[name]):
        def configure_callbacks(self):
            is_sharded = isinstance(self.trainer.strategy, ModelParallelStrategy)
            return [Compile(backend="aot_eager", regions=regions)] * is_sharded

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Only .* is compiled|Nothing .*compiled")
        assert_equals_ddp(Compiled, "forge_fsdp2")


class Sizes(idioms.Plain):
    def prepare(self):
        self.small, self.large = nn.Embedding(LARGE - 1, 1), nn.Embedding(LARGE, 1)

    def on_train_batch_end(self, *_):
        self(idioms.DATA[0])
        with torch.no_grad():
            self.large(torch.tensor([0]))
        self.seen = [isinstance(each, DTensor) for each in (self.small.weight, self.large.weight, self.net[1].up.bias)]
        with torch._C.DisableTorchFunction():
            self.seen += [each.untyped_storage().nbytes() for each in (self.large.weight, self.net[1].up.weight)]
        self.seen.append(self.large.weight.to_local().numel())


@pytest.mark.parametrize("strategy", ["forge_fsdp2", OTHER_OPTIONS])
def test_what_is_sharded_and_that_a_call_leaves_nothing_gathered(two_ranks, strategy):
    for result in two_ranks.run(train, Sizes, strategy):
        assert result["seen"][:6].tolist() == [False, True, True, 4, 4, LARGE // 2]


class Years(idioms.Constrained):
    def forward(self, x):
        assert x.dtype == self.down.weight.dtype
        self.dtype = x.dtype
        return super().forward(x)


class Regresses(idioms.SharesBetweenBlocks):
    block = Years

    def training_step(self, batch):
        assert torch.equal(batch, idioms.DATA[self.global_step % 3, self.global_rank :: 2])
        is_sharded = isinstance(self.trainer.strategy, ModelParallelStrategy)
        loss = self.loss(batch) + self.net[1].down.weight.square().sum()
        assert (loss.dtype, self.net[1].dtype) == (torch.float32, torch.bfloat16 if is_sharded else torch.float32)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02, foreach=True)


def test_param_dtype_is_that_of_the_units_alone(two_ranks):
    strategy = partial(ForgeModelParallelStrategy, param_dtype="bf16", reduce_dtype="fp32")
    two_ranks.run(assert_equals_ddp, Regresses, strategy, tolerance=3e-3)
    two_ranks.run(assert_equals_ddp, idioms.UnfreezesLater, strategy, tolerance=2e-2)
    weight = two_ranks.run(train, Regresses, strategy)[0]["state"]["net.2.down.bias"]
    assert not torch.equal(weight, weight.bfloat16().float())


class Orthogonalizes(idioms.Plain):
    def configure_optimizers(self):
        return torch.optim.Muon([each for each in self.parameters() if each.ndim == 2], 0.02)


def test_an_optimizer_that_takes_norms_in_bfloat16(two_ranks):
    two_ranks.run(assert_equals_ddp, Orthogonalizes, "forge_fsdp2")


class ShardsItsBlocks(idioms.ClipsWithTorch):
    def configure_model(self):
        if self.device_mesh is not None and not isinstance(self.net[1].up.weight, DTensor):
            for block in self.net[1:3]:
                fully_shard(block, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02, eps=1e-3, foreach=True)


def test_units_of_the_modules_own_beside_whole_parameters(two_ranks):
    two_ranks.run(assert_equals_ddp, ShardsItsBlocks, "forge_fsdp2", resumed=True)


@pytest.mark.parametrize("distributed", [True, False])
def test_resuming_what_lightnings_own_code_saved(two_ranks, distributed):
    """That code also wrote the checkpoints of release 0.2.0."""
    stock = partial(
        ModelParallelStrategy, data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=distributed
    )
    two_ranks.run(fit, stock, [checkpoints()], models.OwnPlan, enable_checkpointing=True)
    runs = two_ranks.run(fit, "forge_fsdp2", ckpt_path="checkpoints/epoch=0.ckpt", max_epochs=2)
    assert_same_training(runs, eager(max_epochs=2)[0], skip=models.STEPS)


class KeepsAWeightInAList(idioms.Plain):
    def prepare(self):
        self.kept = [self.net[1].up.weight]

    def forward(self, x):
        return self.net(x) * self.kept[0].mean()


def exports_with_an_alias():
    module, export = KeepsAWeightInAList(), Export("model.pt2")
    trainer_for("forge_fsdp2", [export]).fit(module)
    expected = module(idioms.DATA[0])
    torch.testing.assert_close(torch.export.load("model.pt2").module()(idioms.DATA[0]), expected)


def test_exporting_a_model_that_keeps_a_weight_in_a_list(two_ranks):
    two_ranks.run(exports_with_an_alias)


class ComputesOnRankZero(idioms.Plain):
    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            self.net[1].up.weight.detach().abs().max()


class ReadsWhatOthersHaveChanged(idioms.Plain):
    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            self.net[1].up.weight.sum()
        self.net[1].up.weight.data.mul_(0.5)


class ChangesItsDtype(idioms.Plain):
    def on_train_start(self):
        self.double()


def is_refused(make, message):
    with pytest.raises(StrategyError, match=message):
        train(make, "forge_fsdp2")
    dist.barrier()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (ComputesOnRankZero, "parted ways.*(computed from `net.1.up.weight`|waiting).*ddp"),
        (ReadsWhatOthersHaveChanged, "Only some ranks use `net.1.up.weight`"),
        (ChangesItsDtype, "`net.1.up.weight` is sharded, so it cannot become torch.float64"),
    ],
)
def test_what_is_refused(two_ranks, make, message):
    two_ranks.run(is_refused, make, message)
