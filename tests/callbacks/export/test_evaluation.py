"""The file is the finished model as it is evaluated. The oracle is that model, called as its validation calls it."""

import contextlib
import copy
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from lightning_forge import Compile, Export, ExportError, ForgeWarning, load_export
from tests.callbacks.export_models import loader
from tests.helpers import make_trainer

X = torch.linspace(-2, 2, 30).view(5, 6)


class Base(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.scale = nn.Linear(6, 3), 1.0

    def forward(self, x, alpha=1.0, stage="serve"):
        return self.net(x) * alpha * self.scale + (stage == "train")

    def training_step(self, batch):
        return self(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.1)


class Validated(Base):
    def validation_step(self, batch):
        self(batch[0])


def exported(model, *callbacks, validation=None, epochs=2, trainer=(), **arguments):
    """Fit, and return the loaded file."""
    validation = validation or (loader(10) if isinstance(model, Validated | HasNoForward) else None)
    fitting = make_trainer(Export("m.pt", **arguments), *callbacks, max_epochs=epochs, **dict(trainer))
    fitting.fit(model, loader(), validation)
    return load_export("m.pt")


@pytest.mark.parametrize("compiled", [None, "auto", "steps"])
def test_validation_s_arguments_beat_training_s_and_have_their_final_values(compiled):
    class Model(Validated):
        alpha = 0.0

        def training_step(self, batch):
            return self(batch[0], stage="train").square().mean()

        def validation_step(self, batch):
            self(batch[0], self.alpha)

        def on_fit_end(self):
            self.alpha, self.scale = 0.5, 3.0

    model, others = Model(), [Compile(backend="eager", regions=compiled)] if compiled else []
    torch.testing.assert_close(exported(model, *others)(X), model.net(X) * 1.5)


def test_a_later_callback_s_calibration_is_in_the_file():
    model = Base()
    file = exported(model, LambdaCallback(on_fit_end=lambda trainer, module: setattr(module, "scale", 4.0)))
    torch.testing.assert_close(file(X), model.net(X) * 4)
    assert "on_fit_end" not in vars(model)


@pytest.mark.parametrize("step", ["validation_step", "predict_step"])
@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
def test_a_step_that_the_fit_never_ran_still_beats_training(step):
    steps = {"training_step": lambda self, batch: self(batch[0], stage="train").mean()}
    model = type("Model", (Base,), steps | {step: lambda self, batch: self(batch[0], 2.0)})()
    torch.testing.assert_close(exported(model)(X), model.net(X) * 2)


@pytest.mark.parametrize("clock", ["current_epoch", "global_step"])
def test_training_alone_gives_the_latest_value_of_a_schedule(clock):
    class Model(Base):
        def training_step(self, batch):
            self.last = getattr(self, clock) / 10
            return self(batch[0], alpha=self.last).square().mean()

    model = Model()
    with pytest.warns(ForgeWarning, match="`alpha` of `forward` changed during training"):
        file = exported(model, epochs=5)
    torch.testing.assert_close(file(X), model.net(X) * model.last)


@pytest.mark.parametrize("values", [{"stage": ["serve"] * 30 + ["train"]}, {"alpha": [1.0, 2.0]}], ids=str)
def test_an_argument_that_varies_and_matters_is_refused_with_a_setting_that_works(values):
    ((name, column),) = values.items()

    class Model(Validated):
        def validation_step(self, batch):
            self(**batch)

    batches = DataLoader([{"x": X, name: value} for value in column], batch_size=None)
    with pytest.raises(ExportError, match=f"`{name}` of Model.forward changes between calls.*`inputs=`"):
        exported(Model(), validation=batches)
    model = Model()
    torch.testing.assert_close(exported(model, validation=batches, inputs=X)(X), model.net(X))


def test_the_sanity_check_shows_such_an_argument_before_the_first_step():
    class Model(Validated):
        def validation_step(self, batch, batch_idx):
            self(batch[0], alpha=batch_idx)

    with pytest.raises(ExportError, match=r"(?s)`alpha`.*before the first optimizer step"):
        exported(Model(), trainer={"num_sanity_val_steps": 2})


def test_an_argument_that_varies_and_does_not_matter_is_no_obstacle():
    class Model(Validated):
        def validation_step(self, batch, batch_idx):
            self(batch[0], stage=f"batch {batch_idx}")

    torch.testing.assert_close(exported(model := Model())(X), model.net(X))


def test_a_state_that_is_none_at_first_becomes_an_input_and_the_file_answers_every_call():
    class Stream(Validated):
        def __init__(self):
            super().__init__()
            self.net = nn.GRU(1, 4, batch_first=True)

        def forward(self, x, hidden=None):
            return self.net(x, hidden)

        def training_step(self, batch):
            return self(batch[0][..., None])[0].mean()

        def validation_step(self, batch):
            hidden = None
            for chunk in batch[0][..., None].split(2, 1):
                _, hidden = self(chunk, hidden)
            self.log("last", hidden.mean())

    file, hidden = exported(model := Stream(), validate={"last": 1e-5}), torch.randn(1, 5, 4)
    torch.testing.assert_close(file(X[..., None], hidden), model(X[..., None], hidden))
    assert "without `hidden`, give the file zeros" in str(file.report)
    assert "answered 9 calls" in str(file.report)


def test_an_example_that_cannot_answer_validation_gives_way_to_it():
    class Model(Validated):
        def validation_step(self, batch):
            self(batch[0], 3.0)

    model = Model()
    model.example_input_array = X
    torch.testing.assert_close(exported(model)(X), model.net(X) * 3)


def test_the_longest_validation_batch_has_to_be_answered():
    class Model(Validated):
        def forward(self, x):
            return self.net(x).mean(1) if x.shape[1] < 30 else self.net(x)[:, -1]

        def training_step(self, batch):
            return self(batch[0][:, None].expand(-1, 4, -1)).mean()

    batches = DataLoader([[torch.randn(2, length, 6)] for length in [*range(3, 25), 40, 5]], batch_size=None)
    with pytest.raises(ExportError, match="On real batch"):
        exported(Model(), validation=batches, preflight=False)


class Averaged(Validated):
    def __init__(self):
        super().__init__()
        self.ema = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_batch_end(self, *arguments):
        for average, weight in zip(self.ema.parameters(), self.net.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.1)

    def exchange(self):
        for average, weight in zip(self.ema.parameters(), self.net.parameters(), strict=True):
            kept = weight.detach().clone()
            weight.data.copy_(average)
            average.copy_(kept)


class ScoresCopy(Averaged):
    def validation_step(self, batch):
        self.ema(batch[0])


class HasNoForward(pl.LightningModule):
    on_train_batch_end, validation_step = Averaged.on_train_batch_end, ScoresCopy.validation_step
    configure_optimizers = Base.configure_optimizers

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(6, 3)
        self.ema = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch):
        return self.net(batch[0]).square().mean()


class SwapsInStep(Averaged):
    def validation_step(self, batch):
        self.exchange()
        try:
            self(batch[0])
        finally:
            self.exchange()


class SwapsInHooks(Averaged):
    on_validation_start = on_validation_end = Averaged.exchange


class Swapper(pl.Callback):
    def on_validation_start(self, trainer, pl_module):
        pl_module.exchange()

    on_validation_end = on_validation_start


@pytest.mark.parametrize("cls", [ScoresCopy, HasNoForward, SwapsInStep, SwapsInHooks, Averaged])
@pytest.mark.usefixtures("accelerator")
def test_the_average_that_validation_scores_is_exported(cls):
    model, others = cls(), [Swapper()] if cls is Averaged else []
    plain = copy.deepcopy(model)
    with (
        pytest.warns(ForgeWarning, match="scores `ema`|swaps other")
        if cls is not SwapsInStep
        else contextlib.nullcontext()
    ):
        file = exported(model, *others, device="cpu")
    make_trainer(*others, max_epochs=2).fit(plain, loader(), loader(10))
    torch.testing.assert_close(file(X), plain.ema(X))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


class KeepsItInAList(Validated):
    def __init__(self):
        super().__init__()
        self.kept = [copy.deepcopy(self.net)]

    ema, on_train_batch_end = property(lambda self: self.kept[0].requires_grad_(False)), Averaged.on_train_batch_end
    validation_step = ScoresCopy.validation_step


class SharesAHead(Averaged):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.net(x))

    def validation_step(self, batch):
        self.head(self.ema(batch[0]))


class CallsFunctionally(Validated):
    def __init__(self):
        super().__init__()
        self.shadow = {name: weight.detach() * 2 for name, weight in self.net.named_parameters()}

    def ema(self, x):
        return torch.func.functional_call(self.net, self.shadow, (x,))

    validation_step = ScoresCopy.validation_step


class SwapsThroughTheOptimizer(Validated):
    def configure_optimizers(self):
        class Optimizer(torch.optim.SGD):
            def negate(self):
                for weight in self.param_groups[0]["params"]:
                    weight.data.neg_()

        return Optimizer(self.parameters(), 0.1)

    def on_validation_model_eval(self):
        self.eval()
        self.trainer.optimizers[0].negate()

    def on_validation_end(self):
        self.trainer.optimizers[0].negate()

    def ema(self, x):
        return -self.net(x)


@pytest.mark.parametrize("cls", [KeepsItInAList, SharesAHead, CallsFunctionally, SwapsThroughTheOptimizer])
@pytest.mark.filterwarnings("ignore:.*(scores `|swaps other):lightning_forge.ForgeWarning")
def test_other_ways_to_score_an_average(cls):
    plain = copy.deepcopy(model := cls())
    file = exported(model)
    make_trainer(max_epochs=2).fit(plain, loader(), loader(10))
    torch.testing.assert_close(file(X), getattr(plain, "head", nn.Identity())(plain.ema(X)))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_several_copies_are_refused_at_the_start_and_method_settles_it():
    class Model(ScoresCopy):
        def __init__(self):
            super().__init__()
            self.slow = copy.deepcopy(self.ema)

        def validation_step(self, batch):
            self.ema(batch[0]), self.slow(batch[0])

    with pytest.raises(ExportError, match=r"(?s)scores `ema`, `slow`.*`method=`.*before the first"):
        exported(Model(), trainer={"num_sanity_val_steps": 1})
    torch.testing.assert_close(exported(model := Model(), method="slow")(X), model.slow(X))


@pytest.mark.parametrize("hook", ["on_validation_model_eval", "on_validation_start", "on_validation_batch_start"])
def test_a_mode_that_a_hook_sets_for_validation_is_in_the_file(hook):
    class Model(Validated):
        def on_validation_end(self):
            self.scale = 1.0

    setattr(Model, hook, lambda self, *arguments: setattr(self, "scale", 5.0))
    torch.testing.assert_close(exported(model := Model())(X), model.net(X) * 5)
    assert model.scale == 1


def test_a_tensor_that_a_hook_computes_for_validation_is_in_the_file():
    class Model(Validated):
        def on_validation_epoch_start(self):
            self.scale = self.net(X).mean(0)

        def on_validation_epoch_end(self):
            self.scale = 1.0

    torch.testing.assert_close(exported(model := Model())(X), model.net(X) * model.net(X).mean(0))


def test_an_attribute_that_a_hook_sets_for_each_loader_is_refused():
    class Model(Validated):
        def on_validation_batch_start(self, batch, batch_idx, dataloader_idx):
            self.scale = dataloader_idx + 2.0

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self(batch[0])

    with pytest.raises(ExportError, match="several states, which differ in `scale`"):
        exported(Model(), validation=[loader(10), loader(10)])


def test_best_weights_come_with_the_hyperparameters_of_their_time():
    class Model(Validated):
        def __init__(self, temperature=2.0):
            super().__init__()
            self.save_hyperparameters()

        def forward(self, x):
            return self.net(x) / self.hparams.temperature

        def on_train_epoch_start(self):
            self.hparams.temperature *= 0.7

        def validation_step(self, batch):
            self.log("score", abs(self.current_epoch - 1.0) + self(batch[0]).sum() * 0)

    keeper = ModelCheckpoint("kept", monitor="score")
    file = exported(Model(), keeper, weights="best", epochs=4, trainer={"enable_checkpointing": True})
    torch.testing.assert_close(file(X), Model.load_from_checkpoint(keeper.best_model_path).eval()(X))


@pytest.mark.parametrize("where", ["argument", "forward", "logging"])
def test_validate_and_the_file_agree_on_the_epoch(where):
    class Model(Validated):
        def forward(self, x, alpha=1.0):
            return self.net(x) * (self.current_epoch + 1 if where == "forward" else alpha)

        def validation_step(self, batch):
            output = self(batch[0], self.current_epoch + 1 if where == "argument" else 3)
            if where != "logging" or self.current_epoch == 1:
                self.log("score", output.mean())

    torch.testing.assert_close(exported(model := Model(), validate={"score": 1e-6})(X), model.net(X) * 3)


def test_validate_gives_hooks_an_optimizer_to_read():
    class Model(Validated):
        def validation_step(self, batch):
            self.log("score", self(batch[0]).mean() * self.trainer.optimizers[0].param_groups[0]["lr"])

    export = Export("m.pt", validate={"score": 1e-6})
    (trainer := make_trainer(export)).fit(Model(), loader(), loader(10))
    assert export.reports[0].metrics["score"][1] == pytest.approx(trainer.callback_metrics["score"].item())


def test_an_attribute_that_the_step_sets_for_each_batch_is_refused():
    class Model(Validated):
        def validation_step(self, batch, batch_idx):
            self.scale = batch_idx + 2.0
            self(batch[0])

    with pytest.raises(ExportError, match="several states, which differ in `scale`"):
        exported(Model())


def test_what_validation_writes_to_files_is_not_written_again():
    class Model(Validated):
        def on_validation_epoch_start(self):
            Path("predictions").write_text("")

        def validation_step(self, batch):
            with open("predictions", "a") as file:
                print(self(batch[0]).shape, file=file)

    exported(Model())
    assert len(Path("predictions").read_text().splitlines()) == 3


@pytest.mark.parametrize("only_in_training", [False, True])
def test_a_batch_hook_is_named_if_it_changes_what_is_evaluated(only_in_training):
    class Model(Validated):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch if only_in_training and not self.trainer.training else [batch[0] / 7, batch[1]]

    warned = pytest.warns(ForgeWarning, match="`on_after_batch_transfer` changes the batch.*`x`")
    with contextlib.nullcontext() if only_in_training else warned:
        exported(model := Model())
    assert "on_after_batch_transfer" not in vars(model)


def test_best_weights_have_a_new_model_s_attributes_and_caches():
    class Model(Validated):
        def __init__(self):
            super().__init__()
            self.register_buffer("shift", torch.zeros(()), persistent=False)

        def forward(self, x):
            if self.training:
                vars(self).pop("unit", None)
                return self.net(x)
            if not hasattr(self, "unit"):
                self.unit = nn.functional.normalize(self.net.weight)
            return x @ self.unit.T * self.scale + self.shift

        def on_train_epoch_end(self):
            self.scale += 1
            self.shift += 1
            self.log("score", float(self.current_epoch))

    keeper = ModelCheckpoint("kept", monitor="score", save_on_train_epoch_end=True)
    file = exported(Model(), keeper, weights="best", epochs=3, trainer={"enable_checkpointing": True})
    torch.testing.assert_close(file(X), Model.load_from_checkpoint(keeper.best_model_path).eval()(X))
