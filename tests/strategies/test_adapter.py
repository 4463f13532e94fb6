"""What is accepted and refused before step 1, and the mixin in a third party's strategy."""

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy, Strategy
from torch import nn

from lightning_forge import (
    Compile,
    Export,
    ForgeFSDPStrategy,
    ForgeModelParallelStrategy,
    ForgeStrategyMixin,
    ForgeWarning,
    MetaInit,
    StrategyError,
    check_strategy,
)
from lightning_forge.strategies.compatibility import compatibility_table
from lightning_forge.strategies.units import choose_blocks
from tests.helpers import ROOT, make_trainer
from tests.strategies import models
from tests.strategies.runs import all_three, assert_all_three_work, assert_same_training, eager, fit


@pytest.mark.parametrize(
    "strategy",
    ["auto", "ddp", "DDP_spawn", "fsdp", "forge_fsdp", "forge_fsdp2", ModelParallelStrategy, DDPStrategy()],
)
def test_strategies_that_compile(strategy):
    assert check_strategy(strategy) is None


@pytest.mark.parametrize(
    ("strategy", "settings", "message"),
    [
        (ForgeFSDPStrategy(use_orig_params=False), {}, "use_orig_params=True"),
        (FSDPStrategy(use_orig_params=False), {}, "use_orig_params=True"),
        ("forge_fsdp2", {"regions": "steps", "fullgraph": True}, 'regions="blocks"'),
        ("xla", {}, "xla|XLA"),
    ],
)
def test_settings_that_cannot_compile(strategy, settings, message):
    with pytest.raises(StrategyError, match=message):
        check_strategy(strategy, **settings)


def test_wrong_arguments():
    with pytest.raises(ValueError, match="Did you mean 'forge_fsdp2'"):
        check_strategy("forge-fsdp2")
    with pytest.raises(TypeError, match="Lightning strategy"):
        check_strategy(nn.Linear(1, 1))
    with pytest.raises(ValueError, match="replicas"):
        ForgeModelParallelStrategy(replicas=0)
    with pytest.raises(StrategyError, match="1 ranks cannot be split"):
        fit(ForgeModelParallelStrategy(tensor_parallel_size=2))


def test_units_that_cannot_be_sharded():
    net = models.Net()
    with pytest.raises(StrategyError, match=r"never called.*blocks\.\*"):
        choose_blocks(net, ["blocks"])
    with pytest.raises(StrategyError, match="matches no submodule"):
        choose_blocks(net, ["layers.*"])


def test_a_strategy_of_the_other_namespace():
    with pytest.raises(ValueError, match=r"one of `lightning.pytorch` and `pytorch_lightning`.*strategy='forge_fsdp2'"):
        make_trainer(namespace=pytorch_lightning, strategy=ForgeModelParallelStrategy())


class ThirdParty(Strategy):
    root_device = torch.device("cpu")
    is_global_zero = True
    global_rank = local_rank = node_rank = 0
    world_size = 1

    def __init__(self, greeting: str = "hello") -> None:
        super().__init__()
        self.greeting = greeting

    def model_to_device(self):
        pass

    def barrier(self, name=None):
        pass

    def reduce(self, value, *args, **kwargs):
        return value

    broadcast = all_gather = reduce


class Mixed(ForgeStrategyMixin, ThirdParty):
    def forge_regions(self):
        return ("blocks",)

    def forge_fill(self, module, fill):
        self.waiting = []
        for block in reversed(module.net.blocks):
            fill(block.parameters(), device=self.root_device)
            self.waiting.append(sum(parameter.is_meta for parameter in module.parameters()))


@pytest.mark.parametrize("callback", [MetaInit(), Compile(backend="eager"), Export("model.onnx")], ids=type)
def test_an_unknown_strategy_is_refused_before_step_1(callback):
    module = models.CallsChild()
    with pytest.raises(StrategyError, match=rf"{type(callback).__name__}.*ThirdParty.*ForgeStrategyMixin"):
        make_trainer(callback, strategy=ThirdParty()).fit(module)
    assert not module.losses


def test_an_unknown_strategy_may_train_eagerly():
    with pytest.warns(ForgeWarning, match="ThirdParty"):
        run = fit(ThirdParty(), [Compile(on_unsupported="warn")])
    assert_same_training([run], eager()[0], tolerance=0)


@pytest.mark.heavy
def test_the_mixin_makes_it_work():
    strategy = Mixed()
    assert_all_three_work([fit(strategy, all_three(fullgraph=True))])
    assert strategy.waiting == [14, 8, 2]
    with pytest.raises(StrategyError, match='regions="blocks"'):
        check_strategy(strategy, regions="steps")


@pytest.mark.gpu
def test_all_three_on_one_gpu(monkeypatch):
    monkeypatch.setenv("TEST_ACCELERATOR", "cuda")
    assert_all_three_work([fit("auto", all_three(preflight=True))])


class Empty(pl.LightningModule):
    pass


@pytest.mark.parametrize(
    ("path", "arguments", "check"),
    [
        (f"{__name__}.Mixed", {"greeting": "hi"}, lambda strategy: strategy.greeting == "hi"),
        (
            "lightning_forge.ForgeModelParallelStrategy",
            {"units": "blocks.*", "param_dtype": "bf16", "save_distributed_checkpoint": "false"},
            lambda strategy: (
                strategy._policy.param_dtype is torch.bfloat16 and not strategy._save_distributed_checkpoint
            ),
        ),
        (
            "lightning_forge.ForgeFSDPStrategy",
            {"state_dict_type": "sharded"},
            lambda strategy: strategy._state_dict_type == "sharded",
        ),
    ],
)
def test_own_and_parents_arguments_from_the_command_line(path, arguments, check, monkeypatch):
    pytest.importorskip("jsonargparse")
    monkeypatch.setattr("sys.argv", ["script"])
    given = [f"--trainer.strategy={path}", *(f"--trainer.strategy.{k}={v}" for k, v in arguments.items())]
    cli = LightningCLI(Empty, run=False, seed_everything_default=0, args=["--trainer.logger=false", *given])
    assert check(cli.trainer.strategy)


def test_the_manual_shows_the_table_that_the_checks_use():
    assert compatibility_table() in (ROOT / "docs/strategies.md").read_text()
