"""LoRA adapters of the real PEFT are merged in the file, and stay apart in the model."""

import copy

import onnx
import pytest
import torch
from torch import nn

from lightning_forge import export_model
from tests.exporter.models import run_file

IDS = torch.arange(24).view(3, 8) % 10


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.linear, self.head = (
            nn.Embedding(10, 4),
            nn.Conv1d(4, 4, 3),
            nn.Linear(4, 4),
            nn.Linear(4, 10),
        )

    def forward(self, ids):
        return self.head(self.linear(self.conv(self.embed(ids).mT).mT).tanh())


def adapted(net, layers=("embed", "conv", "linear"), **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=list(layers), init_lora_weights=False, **options)
    return peft.get_peft_model(net, config)


def merged_paths(report):
    return [swap.path.rpartition(".")[2] for swap in report.swaps]


@pytest.mark.parametrize(
    ("path", "dtype", "options"),
    [
        pytest.param("m.onnx", torch.float32, {}, marks=pytest.mark.heavy),
        ("m.pt2", torch.bfloat16, {"use_rslora": True}),
        ("m.pt", torch.float32, {"use_dora": True}),
    ],
)
@pytest.mark.heavy
def test_the_file_holds_merged_weights_and_the_model_its_own(path, dtype, options):
    model = adapted(Net().to(dtype), **options)
    untouched = copy.deepcopy(model).eval()
    report = export_model(model, path, IDS[:2])
    assert merged_paths(report) == ["embed", "conv", "linear"]
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    assert torch.equal(model.eval()(IDS), untouched(IDS))
    torch.testing.assert_close(run_file(path, IDS), [untouched.float()(IDS)], rtol=1e-4, atol=1e-5)
    if path == "m.onnx":
        assert [node.op_type for node in onnx.load(path).graph.node].count("MatMul") == 2
    else:
        weights = torch.export.load(path).state_dict if path == "m.pt2" else torch.jit.load(path).state_dict()
        assert sum(map(torch.numel, weights.values())) == sum(map(torch.numel, Net().parameters()))


def test_tied_weights_and_layers_with_a_swap_of_the_user_s_stay_unmerged():
    net = Net()
    net.head.weight = net.embed.weight
    model = adapted(net, ("conv", "linear", "head"))
    report = export_model(model, "m.pt", IDS[:2], swaps={"base_model.model.conv": lambda layer: None})
    assert merged_paths(report) == ["linear"]
    torch.testing.assert_close(run_file("m.pt", IDS), [model.eval()(IDS)])


@pytest.mark.heavy
def test_a_model_that_switches_its_adapters_off_gets_the_base_weights():
    class Preference(nn.Module):
        def __init__(self):
            super().__init__()
            self.policy = adapted(Net())

        def forward(self, ids):
            with self.policy.disable_adapter():
                reference = self.policy(ids)
            return self.policy(ids) - reference

    model = Preference()
    export_model(model, "m.pt2", IDS[:2])
    torch.testing.assert_close(run_file("m.pt2", IDS), [model.eval()(IDS)], rtol=1e-4, atol=1e-5)
    assert model(IDS).abs().max() > 0.01
