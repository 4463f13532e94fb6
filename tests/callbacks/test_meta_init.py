import contextlib
import copy
import io
import pickle
import sys
import warnings

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import yaml
from lightning.pytorch.callbacks import BaseFinetuning, EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

from lightning_forge import ForgeWarning, MaterializeError, MetaInit, is_meta_init, is_on_meta_device, meta_init
from lightning_forge.callbacks import _lightning
from tests.helpers import make_trainer
from tests.meta.oracle import draws_made


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.head = nn.Embedding(80, 64), nn.Dropout(0.2), nn.Linear(64, 80)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.linspace(0.1, 0.2, 64), persistent=False)

    def forward(self, tokens):
        return self.head(self.drop(self.embed(tokens) * self.scale))


class Steps:
    lr, batch_size = 0.05, 8

    def forward(self, tokens):
        return self.net(tokens)

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self(batch), (batch + 1) % 80)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.training_step(batch)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)

    def train_dataloader(self):
        return DataLoader(torch.arange(24), batch_size=self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(torch.arange(8), batch_size=4)

    test_dataloader = predict_dataloader = val_dataloader


class Configured(Steps, pl.LightningModule):
    builds = ()

    def configure_model(self):
        if not hasattr(self, "net"):
            self.builds += (is_meta_init(),)
            self.net = Network()


class Plain(Steps, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Network()


class Deferred(Plain):
    @meta_init()
    def __init__(self):
        super().__init__()


def run(cls, *callbacks, stage="fit", ckpt_path=None, **arguments):
    torch.manual_seed(0)
    model, trainer = cls(), make_trainer(*callbacks, **arguments)
    result = getattr(trainer, stage)(model, ckpt_path=ckpt_path)
    return model, trainer.callback_metrics, result


def assert_equal(ours, theirs):
    def values(item):
        return (item.state_dict(), dict(item.named_buffers())) if isinstance(item, nn.Module) else item

    torch.testing.assert_close([*map(values, ours)], [*map(values, theirs)], rtol=0, atol=0)


def both(cls, stage="fit", **arguments):
    return run(cls, MetaInit(), stage=stage, **arguments), run(
        Plain if cls is Deferred else cls, stage=stage, **arguments
    )


@pytest.fixture
def checkpoint():
    torch.manual_seed(5)
    trainer = make_trainer()
    trainer.fit(Configured())
    trainer.save_checkpoint("trained.ckpt")
    return "trained.ckpt"


def saved(path):
    return torch.load(path, weights_only=True)["state_dict"]


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "16-true", "bf16-mixed", "64-true"])
@pytest.mark.parametrize("cls", [Configured, Deferred])
@pytest.mark.usefixtures("accelerator")
def test_training_equals_eager(cls, precision):
    ours, theirs = both(cls, precision=precision)
    assert_equal(ours[:2], theirs[:2])
    assert ours[0].net.head.weight is ours[0].net.embed.weight


def test_sixteen_mixed_equals_eager():
    with pytest.warns(UserWarning, match="bf16-mixed"):  # Lightning's stand-in on a CPU
        ours, theirs = both(Configured, precision="16-mixed")
    assert_equal(ours[:2], theirs[:2])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-true"])
def test_training_on_a_gpu_equals_eager(precision):
    ours, theirs = both(Configured, precision=precision, accelerator="cuda", devices=1)
    torch.testing.assert_close(ours[0].state_dict(), theirs[0].state_dict())


@pytest.mark.usefixtures("accelerator")
def test_configure_model_is_recorded_once_and_reported():
    callback = MetaInit(init="fast")
    assert callback.report is None
    model, *_ = run(Configured, callback)
    assert model.builds == (True,)
    assert (callback.report.init, callback.report.parameters, callback.report.tensors) == ("fast", 5200, 3)
    assert "configure_model" not in vars(model)


@pytest.mark.parametrize("cls", [Configured, Deferred])
@pytest.mark.usefixtures("accelerator")
def test_repeated_stages_and_a_second_fit(cls):
    def stages(cls, *callbacks):
        torch.manual_seed(0)
        model, trainer = cls(), make_trainer(*callbacks)
        results = [trainer.validate(model, verbose=False), trainer.fit(model), trainer.test(model, verbose=False)]
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model)
        make_trainer(*map(copy.deepcopy, callbacks)).fit(model)
        make_trainer(*(MetaInit() for _ in callbacks)).fit(model)
        return model, results, trainer.predict(model)

    assert_equal(stages(cls, MetaInit()), stages(Plain if cls is Deferred else cls))


@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
@pytest.mark.parametrize("cls", [Configured, Deferred])
def test_ckpt_path_skips_initialization(cls, stage, checkpoint, monkeypatch):
    sizes = draws_made(monkeypatch)
    assert_equal(*both(cls, stage, ckpt_path=checkpoint, max_epochs=2))
    assert sizes == []


@pytest.mark.gpu
def test_resuming_on_a_gpu_equals_eager(checkpoint):
    assert_equal(*both(Configured, ckpt_path=checkpoint, max_epochs=2, accelerator="cuda", devices=1))


class SavesTrainable(Configured):
    strict_loading = False

    def configure_model(self):
        super().configure_model()
        self.net.embed.requires_grad_(False)

    def state_dict(self):
        return {name: value.detach() for name, value in self.named_parameters() if value.requires_grad}


class RestoresFrozen(SavesTrainable):
    strict_loading = True

    def on_load_checkpoint(self, contents):
        contents["state_dict"] = nn.Module.state_dict(self) | contents["state_dict"]


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize("cls", [SavesTrainable, RestoresFrozen])
def test_a_checkpoint_of_the_trainable_weights_resumes_with_the_same_frozen_ones(cls, pretrained, checkpoint):
    weights = checkpoint if pretrained else None
    first, *_ = run(cls, MetaInit(weights=weights))
    first.trainer.save_checkpoint("last.ckpt")
    assert list(saved("last.ckpt")) == ["net.head.bias"]
    resumed, *_ = run(cls, MetaInit(weights=weights), stage="test", ckpt_path="last.ckpt")
    assert_equal([resumed.net], [first.net])
    assert torch.equal(resumed.net.embed.weight, saved(checkpoint)["net.embed.weight"].cpu()) == pretrained


def test_a_resume_that_needs_weights_which_are_gone_says_so():
    run(SavesTrainable)[0].trainer.save_checkpoint("last.ckpt")
    with pytest.warns(ForgeWarning, match=r"resumes without `weights`.*gone\.pt"):
        run(SavesTrainable, MetaInit(weights="gone.pt"), stage="test", ckpt_path="last.ckpt")


def test_a_module_that_keeps_some_initial_weights_on_resuming_has_them(checkpoint):
    class NewHead(Configured):
        def on_load_checkpoint(self, contents):
            contents["state_dict"]["net.head.bias"] = self.net.head.bias.detach().clone()

    assert_equal(*both(NewHead, "test", ckpt_path=checkpoint))


def test_the_best_checkpoint_is_loaded_into_a_new_module():
    trainer = make_trainer(MetaInit(), ModelCheckpoint("out", monitor="loss"), enable_checkpointing=True)
    trainer.fit(Configured())
    trainer.test(model := Configured(), ckpt_path="best", verbose=False)
    assert_equal([model.state_dict()], [saved(trainer.checkpoint_callback.best_model_path)])
    assert trainer.callbacks[0].report.weights.endswith(".ckpt")


def test_a_module_can_still_adapt_the_checkpoint_that_it_resumes_from(checkpoint):
    class Migrating(Configured):
        def on_load_checkpoint(self, contents):
            contents["state_dict"]["net.head.bias"] = contents["state_dict"].pop("old")

    contents = torch.load(checkpoint, weights_only=True)
    contents["state_dict"]["old"] = contents["state_dict"].pop("net.head.bias")
    torch.save(contents, "old.ckpt")
    assert_equal(*both(Migrating, "test", ckpt_path="old.ckpt"))


@pytest.mark.parametrize("cls", [Configured, Deferred])
@pytest.mark.usefixtures("accelerator")
def test_weights_start_the_run_and_are_not_loaded_again(cls, checkpoint):
    model, trainer = cls(), make_trainer(MetaInit(weights=checkpoint))
    trainer.test(model, verbose=False)
    assert_equal([model.state_dict()], [saved(checkpoint)])
    trainer.fit(model)
    trained = copy.deepcopy(model.state_dict())
    trainer.test(model, verbose=False)
    assert_equal([model.state_dict()], [trained])
    assert not torch.equal(trained["net.head.bias"], saved(checkpoint)["net.head.bias"])


def test_keys_that_a_module_drops_from_the_checkpoint_are_initialized(checkpoint):
    class Dropping(Configured):
        strict_loading = False

        def on_load_checkpoint(self, contents):
            del contents["state_dict"]["net.head.bias"]

    assert_equal(*both(Dropping, "test", ckpt_path=checkpoint))


def test_the_checkpoint_of_an_earlier_run_is_not_used(checkpoint):
    trainer = make_trainer(MetaInit())
    trainer.test(Configured(), ckpt_path=checkpoint, verbose=False)
    torch.manual_seed(0)
    trainer.test(model := Configured(), verbose=False)
    assert_equal([model], run(Configured, stage="test")[:1])


def test_a_checkpoint_that_only_a_plugin_can_read_is_left_to_it(checkpoint):
    class Redirecting(TorchCheckpointIO):
        def load_checkpoint(self, path, *args, **kwargs):
            return super().load_checkpoint(checkpoint, *args, **kwargs)

    with pytest.raises(MaterializeError, match="does not exist"):
        run(Configured, MetaInit(), stage="test", ckpt_path="elsewhere")
    with pytest.warns(ForgeWarning, match="leaves the checkpoint to Lightning"):
        model, *_ = run(Configured, MetaInit(), stage="test", ckpt_path="elsewhere", plugins=[Redirecting()])
    assert_equal([model.state_dict()], [saved(checkpoint)])


def test_ckpt_path_wins_over_weights(checkpoint):
    model, *_ = run(Configured, MetaInit(weights="gone.pt"), stage="test", ckpt_path=checkpoint)
    assert_equal([model.state_dict()], [saved(checkpoint)])


@pytest.mark.parametrize("cls", [Configured, Deferred])
def test_bad_weights_stop_the_run_with_their_own_error(cls):
    with pytest.raises(MaterializeError, match=r"gone\.pt: it does not exist"):
        run(cls, MetaInit(weights="gone.pt"))


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("cls", [Configured, Deferred])
def test_load_from_checkpoint(cls, recorded, checkpoint):
    with meta_init() if recorded else contextlib.nullcontext():
        model = cls.load_from_checkpoint(checkpoint)
    assert model.net.head.weight.is_meta == recorded
    ours = make_trainer(MetaInit()).predict(model, DataLoader(torch.arange(4)))
    assert_equal(ours, make_trainer().predict(Plain.load_from_checkpoint(checkpoint), DataLoader(torch.arange(4))))


@pytest.mark.heavy
def test_the_tuner():
    def tuned(*callbacks):
        torch.manual_seed(0)
        model, trainer = Configured(), make_trainer(*callbacks)
        model.lr, model.batch_size = 0.05, 8
        Tuner(trainer).scale_batch_size(model, max_trials=2, steps_per_trial=1)
        losses = Tuner(trainer).lr_find(model, num_training=14, early_stop_threshold=None).results["loss"]
        trainer.fit(model)
        return model, losses

    assert_equal(tuned(MetaInit()), tuned())


@pytest.mark.filterwarnings("ignore:You're using the WeightAveraging callback with a model that overrides")
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("cls", [Configured, Deferred])
@pytest.mark.usefixtures("accelerator")
def test_weight_averaging_in_either_order(cls, first):
    """This fails if Lightning stops letting `MetaInit` move to the front of the callbacks."""
    callbacks = [MetaInit(), EMAWeightAveraging(decay=0.5)]
    model, *_ = run(cls, *(callbacks if first else callbacks[::-1]))
    assert callbacks[0].report.tensors == 3
    assert_equal([model], run(Plain if cls is Deferred else cls, EMAWeightAveraging(decay=0.5))[:1])


def test_weight_averaging_is_not_left_to_build_the_model(monkeypatch):
    monkeypatch.setattr(_lightning, "move_to_front", lambda callback, log: None)
    with pytest.raises(MaterializeError, match="Put `MetaInit` before `WeightAveraging`"):
        run(Plain, EMAWeightAveraging(), MetaInit())


class WithSetup(Deferred):
    def setup(self, stage):
        pass


def test_weight_averaging_starts_from_the_loaded_weights(checkpoint):
    class Never(EMAWeightAveraging):
        def should_update(self, step_idx=None, epoch_idx=None):
            return False

    model, *_ = run(WithSetup, Never(), MetaInit(weights=checkpoint))
    assert_equal([model.state_dict()], [saved(checkpoint)])


def test_a_copy_that_a_callback_makes_early_is_filled_too():
    class Snapshot(pl.Callback):
        def setup(self, trainer, module, stage):
            self.net = copy.deepcopy(module.net)

    model, *_ = run(WithSetup, snapshot := Snapshot(), MetaInit(), stage="test")
    assert_equal([snapshot.net], [model.net])


class FreezeEmbedding(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.embed)

    def finetune_function(self, module, epoch, optimizer):
        pass


def test_a_finetuning_callback_is_set_up_once_the_layers_exist():
    model, *_ = run(Configured, finetuning := FreezeEmbedding(), MetaInit())
    assert not model.net.embed.weight.requires_grad
    assert_equal([model], run(Plain, FreezeEmbedding())[:1])
    assert "setup" not in vars(finetuning)


def test_layers_made_in_setup_under_the_context():
    class InSetup(Steps, pl.LightningModule):
        @meta_init()
        def setup(self, stage):
            self.net = Network()

    assert_equal(run(InSetup, MetaInit())[:2], run(Configured)[:2])


def test_a_plain_meta_module_with_a_buffer_that_nothing_fills_is_refused(checkpoint):
    def on_meta():
        with torch.device("meta"):
            return Plain()

    with pytest.raises(MaterializeError, match=r"net\.scale"):
        run(on_meta, MetaInit(weights=checkpoint))


def test_nothing_to_defer_warns_once_and_trains_as_eager():
    torch.manual_seed(0)
    model, trainer = Plain(), make_trainer(MetaInit())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ForgeWarning)
        trainer.fit(model)
        trainer.test(model, verbose=False)
    assert ["into `configure_model(self)`" in str(warning.message) for warning in caught] == [True]
    assert "    with lightning_forge.meta_init(): model = Plain(...)" in str(caught[0].message).splitlines()
    assert_equal([model], run(Plain)[:1])


def test_an_error_in_configure_model_reaches_the_user_as_itself():
    class Broken(Configured):
        def configure_model(self):
            super().configure_model()
            raise KeyError("mine")

    model = Broken()
    with pytest.raises(KeyError, match="mine"):
        make_trainer(MetaInit()).fit(model)
    assert not is_meta_init()
    assert "configure_model" not in vars(model)


def test_without_the_callback_a_deferred_module_says_what_is_missing():
    with pytest.raises(MaterializeError, match=r"`MetaInit\(\)` callback"):
        run(Deferred)


def test_the_other_namespace():
    class Other(Steps, pytorch_lightning.LightningModule):
        def configure_model(self):
            self.net = Network()

    assert_equal(run(Other, MetaInit(), namespace=pytorch_lightning)[:2], run(Configured)[:2])


def test_one_callback_serves_several_modules_and_pickles(checkpoint):
    callback = MetaInit(weights=checkpoint)
    for _ in range(2):
        model, *_ = run(Configured, callback, stage="test")
        assert_equal([model.state_dict()], [saved(checkpoint)])
    assert pickle.loads(pickle.dumps(callback)).report == callback.report


def zeroed(name, tensor):
    return torch.zeros_like(tensor) if name.endswith("bias") else None


@pytest.mark.heavy
def test_every_argument_works_from_the_command_line_and_survives_print_config(checkpoint, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    values = {"init": "fast", "weights": checkpoint, "strict": "false", "on_tensor": f"{__name__}.zeroed"}
    arguments = ["--trainer.callbacks+=lightning_forge.MetaInit", "--trainer.logger=false", "--seed_everything=0"]
    arguments[1:1] = [f"--trainer.callbacks.{name}={value}" for name, value in values.items()]
    with contextlib.redirect_stdout(printed := io.StringIO()), pytest.raises(SystemExit):
        LightningCLI(Configured, args=["test", *arguments, "--print_config"])
    assert yaml.safe_load(printed.getvalue())["trainer"]["callbacks"][0]["init_args"] == values | {"strict": False}
    with open("config.yaml", "w") as file:
        file.write(printed.getvalue())
    cli = LightningCLI(Configured, args=["test", "--config=config.yaml"], save_config_callback=None)
    assert not is_on_meta_device(cli.model)
    assert cli.model.net.head.bias.count_nonzero() == 0
    assert torch.equal(cli.model.net.head.weight, saved(checkpoint)["net.head.weight"])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"init": "exakt"}, ValueError, "Did you mean 'exact'"),
        ({"strict": "false"}, TypeError, "True or False"),
        ({"weights": 3}, TypeError, "weights"),
        ({"on_tensor": "no.such.function"}, ValueError, "cannot be imported"),
        ({"on_tensor": 3}, TypeError, "must be a function"),
    ],
)
def test_a_bad_argument_raises_in_the_constructor(arguments, error, message):
    with pytest.raises(error, match=message):
        MetaInit(**arguments)


class FreezesTheBackbone(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net)

    def finetune_function(self, module, epoch, optimizer):
        pass


class AddsAnAdapter(Steps, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(Network())

    def configure_model(self):
        self.net.append(nn.Linear(80, 80))


def test_a_finetuning_callback_leaves_later_adapters_trainable():
    weights = []
    for callbacks in ([], [MetaInit()]):
        torch.manual_seed(0)
        make_trainer(*callbacks, FreezesTheBackbone()).fit(module := AddsAnAdapter())
        assert [weight.requires_grad for weight in module.parameters()] == [False, False, True, True]
        weights.append(module.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


class MixesAsItLoads(Configured):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({key: (value + state[key]) / 2 for key, value in self.state_dict().items()})


class AddsAsItLoads(Configured):
    def configure_model(self):
        super().configure_model()
        self.extra = nn.Linear(2, 2)
        self.extra.register_load_state_dict_pre_hook(self.add_what_it_has)

    @staticmethod
    def add_what_it_has(layer, state, prefix, *_):
        state[f"{prefix}bias"] = state[f"{prefix}bias"] + layer.bias.detach()


@pytest.mark.parametrize("model", [MixesAsItLoads, AddsAsItLoads])
def test_resuming_runs_the_models_own_loading_once(model):
    trainer = make_trainer()
    trainer.fit(model())
    trainer.save_checkpoint("first.ckpt")
    weights = []
    for callbacks in ([], [MetaInit()]):
        torch.manual_seed(1)
        make_trainer(*callbacks, max_epochs=2).fit(module := model(), ckpt_path="first.ckpt")
        weights.append(module.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
