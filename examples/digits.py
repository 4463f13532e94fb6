"""Classify scikit-learn's digits with LightningCLI, and score the exported int8 file on images it has not seen.

python digits.py fit --config digits.yaml
"""

import lightning as L
import onnxruntime
import torch
from lightning.pytorch.cli import LightningCLI
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_forge import Export


class Digits(L.LightningDataModule):
    def __init__(self, batch_size: int = 64) -> None:
        super().__init__()
        self.batch_size = batch_size
        digits = load_digits()
        images, labels = torch.tensor(digits.images / 16).float().unsqueeze(1), torch.tensor(digits.target)
        rest, test = train_test_split(range(len(labels)), test_size=0.2, stratify=digits.target, random_state=0)
        train, validation = train_test_split(rest, test_size=0.15, stratify=digits.target[rest], random_state=0)
        self.train = TensorDataset(images[train], labels[train])
        self.validation = TensorDataset(images[validation], labels[validation])
        self.test = TensorDataset(images[test], labels[test])

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, self.batch_size, shuffle=True, drop_last=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation, len(self.validation))


class Classifier(L.LightningModule):
    def __init__(self, channels: int = 32, learning_rate: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = None

    def configure_model(self) -> None:
        if self.net is None:
            channels = self.hparams.channels
            self.net = nn.Sequential(
                nn.Conv2d(1, channels, 3, padding=1),
                nn.BatchNorm2d(channels),
                nn.ReLU(),
                nn.Conv2d(channels, channels, 3, stride=2, padding=1),
                nn.ReLU(),
                nn.Flatten(),
                nn.Dropout(0.2),
                nn.Linear(16 * channels, 10),
            )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.net(images)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        images, labels = batch
        self.log("val_acc", (self(images).argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.hparams.learning_rate)


if __name__ == "__main__":
    cli = LightningCLI(Classifier, Digits)
    images, labels = cli.datamodule.test.tensors
    for callback in cli.trainer.callbacks:
        for report in callback.reports if isinstance(callback, Export) else ():
            session = onnxruntime.InferenceSession(report.path, providers=["CPUExecutionProvider"])
            (logits,) = session.run(None, {"images": images.numpy()})
            print(f"Test accuracy of {report.path}: {(logits.argmax(1) == labels.numpy()).mean():.1%}")
