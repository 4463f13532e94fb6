"""Each private part of Lightning that the strategies use. When one changes, the test here says which."""

import inspect
import signal

import lightning.pytorch as pl
import pytest
import pytorch_lightning
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_forge.strategies import _lightning
from tests.helpers import make_trainer

either_namespace = pytest.mark.parametrize("namespace", [pl, pytorch_lightning], ids=lambda module: module.__name__)


def test_only_a_running_trainers_signal_handlers_are_recognized():
    seen = []
    watch = pl.callbacks.LambdaCallback(on_train_start=lambda *_: seen.extend(_lightning.signal_handlers()))
    make_trainer(watch, limit_train_batches=1).fit(BoringModel())
    assert seen == [signal.SIGTERM]
    assert _lightning.signal_handlers() == {}


def test_clipping_by_norm_goes_through_the_precision_plugin():
    trainer, values = make_trainer(limit_train_batches=1, gradient_clip_val=0.5), []
    _lightning.clip_by_norm_with(trainer.strategy, lambda optimizer, value: values.append(value))
    trainer.fit(BoringModel())
    assert values == [0.5]


@either_namespace
@pytest.mark.parametrize(
    ("strategy", "method", "parameters"),
    [
        ("FSDPStrategy", "_setup_model", ["self", "model"]),
        ("DeepSpeedStrategy", "_load_config", ["self", "config"]),
        ("DeepSpeedStrategy", "_init_optimizers", ["self"]),
        ("DeepSpeedStrategy", "_init_config_if_needed", ["self"]),
        ("DeepSpeedStrategy", "_init_deepspeed_distributed", ["self"]),
    ],
)
def test_private_methods(namespace, strategy, method, parameters):
    assert list(inspect.signature(vars(getattr(namespace.strategies, strategy))[method]).parameters) == parameters


@either_namespace
def test_private_attributes(namespace):
    registry = namespace.strategies.StrategyRegistry
    assert registry["forge_fsdp"]["strategy"](state_dict_type="full")._forge_saves_one_file()
    assert not registry["forge_fsdp"]["strategy"](state_dict_type="sharded")._forge_saves_one_file()
    assert registry["forge_fsdp2"]["strategy"](tensor_parallel_size=2)._forge_mesh_sizes == ("auto", 2)
