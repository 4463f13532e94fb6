"""Exports from several ranks. The oracle is the same run in one process, or `load_from_checkpoint`."""

from functools import partial

import pytest
import torch
import torchmetrics
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_forge import Export, ExportError, ForgeModelParallelStrategy, MetaInit
from tests.callbacks.export_models import run_onnx
from tests.helpers import make_trainer
from tests.strategies import models
from tests.strategies.models import TOKENS
from tests.strategies.runs import assert_same_training, checkpoints, eager, fit

X = TOKENS[1, :3, :-1]


class Annealed(models.OwnPlan):
    """Training halves `temperature`, as a plan for two ranks halves `heads`."""

    def __init__(self):
        super().__init__()
        self.temperature = 4

    def forward(self, tokens):
        return self.net(tokens) / self.temperature

    def on_train_epoch_end(self):
        self.temperature = 2


class PlainAnnealed(Annealed):
    configure_model = models.CallsChild.configure_model


@pytest.mark.parametrize("tensor", [1, 2])
def test_only_what_a_tensor_parallel_plan_divided_is_put_back(two_ranks, tensor):
    strategy = partial(ModelParallelStrategy, tensor_parallel_size=tensor, data_parallel_size=2 // tensor)
    (report,) = two_ranks.run(fit, strategy, [Export("m.pt", preflight=False, device="cpu")], Annealed)[0].exports
    torch.testing.assert_close(torch.jit.load("m.pt")(X), eager(PlainAnnealed)[1](X), atol=2e-4, rtol=2e-4)
    assert ("`net.blocks.0.heads` from 2 to 4" in str(report)) == (tensor == 2)
    assert "temperature" not in str(report)


class SavesTrainable(models.CallsChild):
    def configure_model(self):
        if self.net is None:
            torch.manual_seed(3)
            self.net, self.strict_loading = models.Net(), False
            self.net.blocks[0].requires_grad_(False)

    def on_train_epoch_end(self):
        self.log("score", float(self.current_epoch))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {
            key: value for key, value in checkpoint["state_dict"].items() if "blocks.0" not in key
        }


@pytest.mark.filterwarnings("ignore:Found keys that are in the model state dict but not in the checkpoint")
def test_a_best_checkpoint_with_only_the_trainable_weights(two_ranks):
    strategy = partial(ForgeModelParallelStrategy, save_distributed_checkpoint=False)
    callbacks = [Export("m.pt", weights="best", preflight=False, device="cpu"), checkpoints(monitor="score")]
    (report,) = two_ranks.run(fit, strategy, callbacks, SavesTrainable, max_epochs=2, enable_checkpointing=True)[
        0
    ].exports
    best = SavesTrainable.load_from_checkpoint("checkpoints/epoch=0.ckpt", map_location="cpu", strict=False)
    torch.testing.assert_close(torch.jit.load("m.pt")(X), best.net(X))
    assert "lacks net.blocks.0.norm.weight" in str(report)


class Measured(models.CallsChild):
    def __init__(self):
        super().__init__()
        self.total = torchmetrics.SumMetric()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.total.update(self.loss(batch) * len(batch))
        self.log("total", self.total)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(TOKENS.flatten(0, 1), batch_size=4)


def fit_with_samplers(strategy):
    torch.manual_seed(0)
    export = Export("m.pt", validate={"val_loss": 1e-4}, device="cpu")
    trainer = make_trainer(export, strategy=strategy, devices=2, max_steps=1, val_check_interval=1)
    trainer.fit(Measured())
    return export.reports[0].metrics, trainer.callback_metrics["val_loss"].item()


@pytest.mark.parametrize("strategy", ["ddp", "forge_fsdp2"])
def test_rank_zero_validates_on_all_of_the_data(two_ranks, strategy):
    for metrics, of_the_run in two_ranks.run(fit_with_samplers, strategy):
        assert metrics["total"] == pytest.approx((32 * of_the_run, 32 * of_the_run), rel=1e-5)
        assert metrics["val_loss"] == pytest.approx((of_the_run, of_the_run), rel=1e-5)


def fit_with_an_unknown_metric():
    export = Export("m.pt", validate={"val_los": 0.1})
    trainer = make_trainer(export, strategy="forge_fsdp2", devices=2, num_sanity_val_steps=1)
    with pytest.raises(ExportError, match="Did you mean 'val_loss'"):
        trainer.fit(Measured())
    return trainer.global_step


@pytest.mark.slow
def test_the_sanity_check_of_a_sharded_run_shows_an_unknown_metric(two_ranks):
    assert two_ranks.run(fit_with_an_unknown_metric) == [0, 0]


@pytest.mark.parametrize("distributed", [True, False])
def test_resuming_from_a_checkpoint_with_only_the_trainable_weights(two_ranks, distributed):
    strategy = partial(ForgeModelParallelStrategy, save_distributed_checkpoint=distributed)
    two_ranks.run(fit, strategy, [MetaInit(), checkpoints()], SavesTrainable, enable_checkpointing=True)
    runs = two_ranks.run(
        fit, strategy, [MetaInit()], SavesTrainable, ckpt_path="checkpoints/epoch=0.ckpt", max_epochs=2
    )
    assert_same_training(runs, eager(SavesTrainable, max_epochs=2)[0], skip=models.STEPS)


@pytest.mark.slow
def test_rank_zero_decodes_alone_to_verify_a_file_for_generation(two_ranks):
    pytest.importorskip("transformers")
    model = partial(models.HuggingFace, "gpt2")
    runs = two_ranks.run(fit, "forge_fsdp2", [MetaInit(), Export("model.onnx", generate=True, preflight=False)], model)
    assert "greedy tokens were the model's own" in str(runs[1].exports[0])
    cache = {
        f"past_key_values.{n}.{kind}": torch.zeros(3, 2, 0, models.WIDTH // 2)
        for n in "01"
        for kind in ("key", "value")
    }
    logits, *_ = run_onnx("model.onnx", input_ids=X, attention_mask=torch.ones_like(X), **cache)
    torch.testing.assert_close(logits, eager(model)[1](X)[:, -1:], rtol=2e-4, atol=2e-4)
