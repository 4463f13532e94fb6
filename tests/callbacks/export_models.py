"""Modules, data and checks for the tests of `Export`."""

import lightning.pytorch as pl
import onnxruntime
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset


def loader(size=16, batch_size=4, **options):
    generator = torch.Generator().manual_seed(size)
    x, y = torch.randn(size, 6, generator=generator), torch.randint(3, (size,), generator=generator)
    return DataLoader(TensorDataset(x, y), batch_size=batch_size, **options)


def token_loader(lengths=(5, 7, 4, 6), vocabulary=20):
    """Batches of two sequences, as a tokenizer that pads to the longest gives them."""
    batches = []
    for length in lengths:
        ids, mask = torch.randint(3, vocabulary, (2, length)), torch.ones(2, length, dtype=torch.long)
        mask[1, -1] = 0
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)})
    return DataLoader(batches, batch_size=None)


class Steps(pl.LightningModule):
    """A module with no `forward`."""

    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(6, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 3))

    def logits(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(self.logits(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Classifier(Steps):
    def forward(self, x):
        return self.net(x)

    def logits(self, x):
        return self(x)


class Branching(Classifier):
    """Which way it goes depends on the data, and no file can hold that."""

    def forward(self, x):
        return self.net(x) if x.sum() > 0 else -self.net(x)


class Wrapper(pl.LightningModule):
    """The usual module around a Hugging Face model: its step hands the batch on, labels included."""

    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def run_onnx(path, **inputs):
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return [torch.from_numpy(each) for each in session.run(None, {name: x.numpy() for name, x in inputs.items()})]


def assert_file_matches(path, function, name="x"):
    """The file gives what `function` gives, on a batch of a size that no run used."""
    x = torch.randn(7, 6)
    if str(path).endswith(".onnx"):
        (actual,) = run_onnx(path, **{name: x})
    else:
        actual = torch.export.load(path).module()(x)
    torch.testing.assert_close(actual, function(x))
