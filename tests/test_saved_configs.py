"""The `config.yaml` files that LightningCLI saved with each release still load. Never edit the fixtures."""

import inspect

import lightning.pytorch as pl
import pytest
import yaml
from lightning.pytorch.cli import LightningCLI

import lightning_forge as forge
from tests.helpers import ROOT

pytest.importorskip("jsonargparse")


@pytest.mark.parametrize(
    ("name", "cls", "is_configured"),
    [
        ("0.2.0-fsdp2", forge.ForgeModelParallelStrategy, lambda strategy: strategy._checkpoint_activations),
        ("0.1.0-fsdp2", forge.ForgeModelParallelStrategy, lambda strategy: strategy._checkpoint_activations),
        ("0.1.0-fsdp", forge.ForgeFSDPStrategy, lambda strategy: not strategy._forge_saves_one_file()),
        pytest.param(
            "0.1.0-deepspeed",
            forge.ForgeDeepSpeedStrategy,
            lambda strategy: strategy.config["zero_optimization"]["stage"] == 2,
            marks=[pytest.mark.deepspeed],
        ),
    ],
)
def test_a_released_config_builds_its_callbacks_and_strategy(name, cls, is_configured, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    config = yaml.safe_load((ROOT / f"tests/fixtures/config-{name}.yaml").read_text())
    known = inspect.signature(pl.Trainer).parameters  # an older Lightning lacks some of its own arguments
    config["trainer"] = {key: value for key, value in config["trainer"].items() if key in known}
    trainer = LightningCLI(run=False, args=config).trainer
    meta_init, compiling, export = trainer.callbacks[:3]
    assert type(trainer.strategy) is cls
    assert is_configured(trainer.strategy)
    assert (type(meta_init), meta_init.init) == (forge.MetaInit, "fast")
    assert (compiling.settings.backend, compiling.settings.regions) == ("eager", "blocks")
    assert type(export) is forge.Export


def test_the_command_line_reads_a_released_config():
    from lightning_forge.cli.run_config import RunConfig

    (arguments,) = RunConfig.read(str(ROOT / "tests/fixtures/config-0.1.0-fsdp2.yaml")).export_arguments()
    assert (arguments["path"], arguments["tolerance"], arguments["dynamic"]) == ("model.pt2", 1e-3, {"x": [0]})
