import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader
from torchgeo.trainers import ClassificationTask, SemanticSegmentationTask

from tests.libraries.checks import MARKS, TRAINER, assert_serves, train

pytestmark = MARKS


def fit_task(task, samples, callbacks):
    loader = DataLoader(samples, batch_size=4)
    pl.Trainer(max_epochs=1, callbacks=callbacks, enable_checkpointing=False, **TRAINER).fit(task, loader, loader)


def test_classification():
    samples = [{"image": torch.randn(4, 32, 32), "label": torch.tensor(index % 3)} for index in range(8)]
    run = train(
        lambda callbacks: fit_task(ClassificationTask("resnet10t", in_channels=4, num_classes=3), samples, callbacks)
    )
    assert_serves(run, torch.randn(1, 4, 32, 32))
    assert_serves(run, torch.randn(7, 4, 32, 32))


def test_segmentation():
    samples = [{"image": torch.randn(4, 16, 16), "mask": torch.randint(3, (16, 16))} for _ in range(8)]
    run = train(
        lambda callbacks: fit_task(SemanticSegmentationTask("fcn", in_channels=4, num_classes=3), samples, callbacks)
    )
    assert_serves(run, torch.randn(1, 4, 16, 16))
    assert_serves(run, torch.randn(7, 4, 16, 16))
