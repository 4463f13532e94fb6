"""The library supplies the detectors. The LightningModule around them is the user's."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.models.detection import FasterRCNN, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

from tests.libraries.checks import MARKS, TRAINER, assert_serves, train

pytestmark = MARKS

SIZES = {"min_size": 64, "max_size": 96}


class Detector(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images, targets=None):
        return self.model(images, targets)

    def training_step(self, batch):
        losses = self(*batch)
        self.log_dict(losses, batch_size=len(batch[0]))
        return sum(losses.values())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def backbone():
    layers = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.Conv2d(8, 8, 2, stride=2))
    layers.out_channels = 8
    return layers


def anchors():
    return AnchorGenerator(sizes=((16, 32),), aspect_ratios=((1.0,),))


def faster_rcnn():
    heads = {"box_head": TwoMLPHead(8 * 7 * 7, 16), "box_predictor": FastRCNNPredictor(16, 3)}
    return FasterRCNN(backbone(), rpn_anchor_generator=anchors(), box_detections_per_img=5, **heads, **SIZES)


def retinanet():
    model = RetinaNet(backbone(), 3, anchor_generator=anchors(), score_thresh=0.005, detections_per_img=5, **SIZES)
    # A head this narrow starts out with one score for every box, so that rounding would choose the detections.
    for weight in model.head.classification_head.parameters():
        if weight.ndim > 1:
            nn.init.kaiming_normal_(weight)
    return model


def sample(height, width):
    corners = torch.rand(2, 2) * 20
    target = {"boxes": torch.cat([corners, corners + 20], 1), "labels": torch.tensor([1, 2])}
    return torch.rand(3, height, width), target


@pytest.mark.parametrize("build", [faster_rcnn, retinanet])
def test_detector(build):
    # The last is 58 by 55, which torchvision resizes to another size while it is traced.
    samples = [sample(48 + 2 * index, 70 - 3 * index) for index in range(6)]
    loader = DataLoader(samples, batch_size=2, collate_fn=lambda batch: tuple(map(list, zip(*batch, strict=True))))

    def fit(callbacks):
        trainer = pl.Trainer(max_epochs=1, callbacks=callbacks, enable_checkpointing=False, **TRAINER)
        trainer.fit(Detector(build()), loader)

    run = train(fit)
    assert_serves(run, [torch.rand(3, 80, 50), torch.rand(3, 41, 67)])
    assert_serves(run, [torch.rand(3, 45, 45), torch.rand(3, 100, 120)])
