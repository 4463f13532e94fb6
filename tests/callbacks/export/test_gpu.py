"""A model exports the same from a GPU run as from a CPU run. The oracle is a second model with the trained weights."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional

from lightning_forge import Compile, Export, MetaInit, export_model
from tests.callbacks.export_models import loader, run_onnx
from tests.helpers import make_trainer

pytestmark = pytest.mark.gpu


class Plain(pl.LightningModule):
    """`configure_model` runs with the GPU as the default device, and Lightning leaves `scale` there after the fit."""

    def configure_model(self):
        if not hasattr(self, "net"):
            self.net = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 3))
            self.scale, self.where = torch.linspace(1, 2, 6), self.net[0].weight.device.type
            self.register_buffer("table", torch.arange(6.0), persistent=False)

    def forward(self, x):
        return self.net(x + self.table)

    def training_step(self, batch):
        return functional.cross_entropy(self(batch[0]).float(), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class NeverCallsForward(Plain):
    def forward(self, x):
        return self.net(x * self.scale)

    def training_step(self, batch):
        return functional.cross_entropy(self.net(batch[0] * self.scale).float(), batch[1])


class Labels(Plain):
    def forward(self, x, labels=None):
        logits = self.net(x * self.scale)
        return logits if labels is None else (functional.cross_entropy(logits.float(), labels), logits)

    def training_step(self, batch):
        return self(batch[0], labels=batch[1])[0]


class NamesItsGpu(Plain):
    def forward(self, x):
        return self.net(x + torch.arange(6, device="cuda"))


class KeepsDeviceAsString(Plain):
    def forward(self, x):
        return self.net(x + torch.arange(6).to(self.where))


class InnerAutocast(Plain):
    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            return self.net(x).float()


@pytest.mark.parametrize(
    ("cls", "path", "tolerance"),
    [
        pytest.param(Plain, "m.onnx", 1e-5, marks=pytest.mark.heavy),
        (NeverCallsForward, "m.pt2", 1e-5),
        (Labels, "m.pt2", 1e-5),
        (NamesItsGpu, "m.pt2", 1e-5),
        (KeepsDeviceAsString, "m.pt2", 1e-5),
        (InnerAutocast, "m.pt2", 3e-2),
    ],
)
def test_all_three_callbacks_under_mixed_precision(cls, path, tolerance):
    model, export = cls(), Export(path, preflight=cls is not Plain)
    callbacks = MetaInit(), Compile(backend="eager"), export
    make_trainer(*callbacks, accelerator="cuda", devices=1, precision="bf16-mixed").fit(model, loader())
    assert [spec.name for spec in (*export.reports[0].inputs, *export.reports[0].outputs)] == ["x", "output"]
    second, x = cls(), torch.randn(7, 6)
    with torch.device("cuda"):
        second.configure_model()
    second.load_state_dict(model.state_dict())
    (actual,) = run_onnx(path, x=x) if path == "m.onnx" else [torch.export.load(path).module()(x)]
    torch.testing.assert_close(actual, second(x.cuda()).cpu(), atol=tolerance, rtol=tolerance)


def test_an_export_leaves_an_rnn_s_weights_in_one_buffer():
    class Flattening(nn.RNN):
        """cuDNN points each weight that it is given at a new buffer, whenever the layer sees other tensors."""

        def flatten_parameters(self):
            if type(self.weight_hh_l0) is nn.Parameter and self.weight_hh_l0.is_cuda:
                buffer = nn.utils.parameters_to_vector(self._flat_weights).detach()
                parts = buffer.split([weight.numel() for weight in self._flat_weights])
                with torch.no_grad():
                    for weight, part in zip(self._flat_weights, parts, strict=True):
                        weight.set_(part.view_as(weight))

    rnn = Flattening(256, 256, batch_first=True).cuda()
    addresses = [weight.data_ptr() for weight in rnn.parameters()]
    assert len({weight.untyped_storage().data_ptr() for weight in rnn.parameters()}) == 1
    export_model(rnn, "m.pt", torch.randn(2, 3, 256), device="cpu", dynamic=False)
    assert [weight.data_ptr() for weight in rnn.parameters()] == addresses
