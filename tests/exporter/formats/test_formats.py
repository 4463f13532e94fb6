"""What each format's file holds, and what it does not."""

import dataclasses
import functools
import sys
import zipfile
from pathlib import Path

import onnx
import pytest
import scipy.special
import torch
from torch import nn

from lightning_forge import Export, ExportError, ExportReport, export_model, verify_export
from lightning_forge.exporter.formats import registry
from tests.callbacks.export_models import Classifier, loader
from tests.exporter.models import assert_matches, every_format, mlp, module_of, rows, run_file
from tests.exporter.zoo import ZOO
from tests.helpers import ROOT, make_trainer, run_python

pytestmark = pytest.mark.heavy

ALONE = """
import sys
sys.modules.update(dict.fromkeys(["lightning_forge", "lightning", "transformers", "tests"]))
import onnxruntime, torch
inputs, expected = torch.load("case.ckpt")
feed = {name: each.numpy() for name, each in inputs.items()}
results = [
    torch.from_numpy(onnxruntime.InferenceSession("m.ONNX").run(["logits"], feed)[0]),
    torch.export.load("m.pt2").module()(**inputs)["logits"],
    torch.jit.load("m.Ts")(**inputs)["logits"],
]
torch.testing.assert_close(results, [expected] * 3)
"""


@pytest.mark.slow
def test_a_hugging_face_model_loads_without_any_package_of_ours_or_its_own():
    """With its default cache, its output class, and rows that are padded on the left."""
    model, make = ZOO["gpt2"]()
    report = export_model(model, ["m.ONNX", "m.pt2", "m.Ts"], make(2, 6), check_inputs=make(2, 9))
    assert [str(spec) for spec in report.outputs] == ["logits float32[batch, length, 20]"]
    assert any("Cache" in note for note in report.notes)
    inputs = make(3, 12)
    torch.save((inputs, model.eval()(**inputs).logits.detach()), "case.ckpt")
    run_python("-c", ALONE)


def contents(path):
    if path.endswith(".onnx"):
        return Path(path).read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(name.encode() + archive.read(name) for name in archive.namelist())


@every_format
def test_no_data_no_local_path_and_no_unused_weight_is_inside(path, tmp_path):
    def forward(self, x):
        self.last = x
        return self.net(x).relu()

    x, model = rows(), module_of(forward, teacher=nn.Linear(6, 6))
    model.register_buffer("queue", rows())
    export_model(model, path, x)
    inside = contents(path) + Path(f"{path}.json").read_bytes()
    assert model.net.bias.detach().numpy().tobytes() in inside
    for private in (x[0], model.queue[0], model.teacher.weight[0].detach()):
        assert private.numpy().tobytes() not in inside
    for place in (tmp_path, ROOT, sys.prefix, "site-packages", Path(__file__).name):
        assert str(place).encode() not in inside


def test_onnx_is_one_valid_file_with_named_inputs_outputs_and_axes(tmp_path):
    def forward(self, linear, tanh):  # names that the exporter gives to its own values
        y = self.net(linear).tanh()
        return {"add": y + tanh.sum(), "again": y, "same": y, "linear": linear, "weight": self.net.weight}

    model = module_of(forward, net=nn.Linear(6, 300))
    report = export_model(model, "m.onnx", (rows(), rows()))
    assert sorted(each.name for each in tmp_path.iterdir()) == ["m.onnx", "m.onnx.json"]
    onnx.checker.check_model("m.onnx", full_check=True)
    graph = onnx.load("m.onnx").graph
    assert [each.name for each in graph.input] == ["linear", "tanh"]
    assert [each.name for each in graph.output] == ["add", "again", "same", "linear_out", "weight"]
    assert {each.type.tensor_type.shape.dim[0].dim_param for each in (*graph.input, *graph.output[:4])} == {"batch"}
    assert report.opset == onnx.load("m.onnx").opset_import[0].version
    assert_matches("m.onnx", model, rows(7), rows(7))


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    extras: dict
    nothing: None = None


@every_format
def test_nested_and_keyword_inputs_and_a_dataclass_result(path):
    def forward(self, batch, scale, *, unused, flag=False, bias=None, shift):
        y = self.net(batch["pair"][0] - batch["pair"][1]) * scale + shift
        return Result(y if flag else -y, {"none": None, "count": 3, "top": y.max(1)})

    model, x = module_of(forward), rows()
    keywords = {"shift": torch.randn(4, 3), "flag": True, "bias": None, "unused": rows()}
    report = export_model(model, path, ({"pair": [x, x], "name": "text"}, 2.0, keywords))
    assert [spec.name for spec in report.inputs] == ["batch_pair_0", "batch_pair_1", "unused", "shift"]
    assert [spec.name for spec in report.outputs] == [
        "logits",
        "extras_count",
        "extras_top_values",
        "extras_top_indices",
    ]
    pair, shift = [rows(2), rows(2)], torch.randn(2, 3)
    actual = run_file(path, {"pair": pair}, unused=rows(2), shift=shift)
    torch.testing.assert_close(actual[0], model.net(pair[0] - pair[1]) * 2 + shift)
    assert actual[1] == 3


@pytest.mark.parametrize("kind", [torch.bool, torch.float32])
def test_attention_that_may_look_at_nothing_gives_zeros(kind):
    model = module_of(lambda self, x, mask: nn.functional.scaled_dot_product_attention(x, x, x, mask))
    x, mask = torch.randn(2, 1, 3, 4), torch.ones(2, 1, 3, 3, dtype=torch.bool)
    mask[0, 0, 1] = False
    mask = mask if kind is torch.bool else torch.where(mask, 0.0, -torch.inf)
    export_model(model, "m.onnx", (x, mask))
    assert not run_file("m.onnx", x, mask)[0][0, 0, 1].any()


def test_an_opset_is_honoured_or_refused():
    assert export_model(nn.Linear(6, 3), "m.onnx", rows(), opset=17).opset == 17
    assert onnx.load("m.onnx").opset_import[0].version == 17
    assert export_model(nn.LayerNorm(6), "m.onnx", rows(), opset=13).opset == 13  # by the older exporter
    with pytest.raises(ExportError, match=r"opset=13.*cannot be honoured.*opset=18"):
        export_model(nn.Sequential(nn.LayerNorm(6), nn.Fold((2, 3), 1)), "m.onnx", torch.randn(2, 3, 6), opset=13)


def test_an_operator_that_onnx_lacks_is_named_with_its_line():
    def forward(self, x):
        return torch.special.zeta(x.abs() + 2, 2.0)

    model = module_of(forward)
    with pytest.raises(ExportError, match=r"translated to ONNX at .*test_formats.py:\d+.*zeta.*\.pt2"):
        export_model(model, "m.onnx", rows())


@every_format
def test_a_branch_on_values_is_refused_with_its_line(path):
    def forward(self, x):
        if x.abs().sum() > 1e-3:  # which no check would flip
            return self.net(x)
        return x[:, :3]

    with pytest.raises(ExportError, match=r"test_formats.py:\d+ \(`if x.abs.*torch.where"):
        export_model(module_of(forward), path, rows())


@pytest.mark.parametrize("path", ["m.pt2", "m.pt"])
def test_numpy_in_forward_is_refused_with_its_line(path):
    model = module_of(lambda self, x: torch.from_numpy(scipy.special.expit(x.numpy())))
    with pytest.raises(ExportError, match=r"test_formats.py:\d+.*depends on a tensor's values"):
        export_model(model, path, rows())


@every_format
def test_assertions_on_values_are_left_out_and_noted(path):
    def forward(self, x):
        assert not x.isnan().any()
        if x.isinf().any():
            raise ValueError("infinite")
        return self.net(x)

    model = module_of(forward)
    assert "assertions on values at test_formats.py" in str(export_model(model, path, rows()))
    assert_matches(path, model, rows(3))


def test_torch_cond_keeps_both_sides():
    model = module_of(lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.net(x),)))
    export_model(model, ["m.onnx", "m.pt2"], rows())
    for x in (rows().abs(), -rows().abs()):
        expected = (torch.sin if x.sum() > 0 else torch.cos)(model.net(x))
        torch.testing.assert_close(run_file("m.onnx", x) + run_file("m.pt2", x), [expected] * 2)


class Gate(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return torch.stack([row.cumsum(0) for row in x])
        return -x


@pytest.mark.parametrize("script", ["1", "."])
def test_script_keeps_branches_and_loops(script):
    model = nn.Sequential(nn.Identity(), Gate(), nn.Linear(6, 2))
    export_model(model, "m.pt", rows(), script=script)
    assert type(model[1]) is Gate
    assert_matches("m.pt", model, rows(7).abs())
    assert_matches("m.pt", model, -rows(2).abs())


def test_script_names_what_it_cannot_find_or_compile():
    model = module_of(lambda self, x: self.odd(x), odd=module_of(lambda self, *args, **kwargs: args[0]))
    with pytest.raises(ExportError, match="Did you mean 'odd'"):
        export_model(model, "m.pt", rows(), script="od")
    with pytest.raises(ExportError, match="cannot compile"):
        export_model(model, "m.pt", rows(), script="odd")


def test_submodules_get_the_inputs_that_they_receive():
    model = module_of(lambda self, x: self.decoder(self.encoder(x)), encoder=nn.Linear(6, 4), decoder=nn.Linear(4, 2))
    assert export_model(model, "m.pt2", rows(), submodules=["encoder", "decoder"]).path == "encoder-m.pt2"
    assert ExportReport.load("decoder-m.pt2").inputs[0].shape == ("batch", 4)
    assert_matches("decoder-m.pt2", model.decoder, torch.randn(3, 4))
    assert verify_export(model, "m.pt2", rows(), submodules=["encoder", "decoder"]).passed


def test_the_method_that_is_exported():
    model, x = module_of(lambda self, x: self.net(x)), rows()
    type(model).forward_for_export = lambda self, x: self.net(x).softmax(1)
    type(model).embed = lambda self, x: x * 2
    for method, function in {None: model.forward_for_export, "embed": model.embed, "net": model.net}.items():
        export_model(model, "m.pt", x, method=method)
        torch.testing.assert_close(run_file("m.pt", x), [function(x)])
    with pytest.raises(ValueError, match="Did you mean 'embed'"):
        export_model(model, "m.pt", x, method="embd")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "gru", "packed_lstm", "packed_gru"])
def test_recurrent_layers_take_any_length_in_every_export_of_a_process(name):
    model, make = ZOO[name]()
    paths = ["m.pt2", "m.pt", "m.onnx"] if "lstm" in name else ["m.pt2"]
    export_model(model, paths, make(3, 6), check_inputs=make(2, 9))
    for path in paths:
        assert_matches(path, model, **make(4, 13))
    if "lstm" in name:
        assert onnx.load("m.onnx").graph.output[0].type.tensor_type.shape.dim[1].dim_param


@pytest.mark.parametrize(
    ("kind", "written", "refused", "refusal"),
    [
        (nn.RNN, ["m.pt", "m.onnx"], "m.pt2", "fixes the axis"),
        (functools.partial(nn.LSTM, proj_size=3), ["m.pt", "m.pt2"], "m.onnx", "not written"),
    ],
    ids=["rnn", "projected_lstm"],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_other_recurrent_layers_take_any_length_or_are_refused(kind, written, refused, refusal):
    model, free = module_of(lambda self, x: self.net(x)[0], net=kind(4, 6, batch_first=True)), {"x": [0, 1]}
    export_model(model, written, torch.randn(3, 5, 4), dynamic=free)
    for path in written:
        assert_matches(path, model, torch.randn(2, 9, 4))
    with pytest.raises(ExportError, match=refusal):
        export_model(model, refused, torch.randn(3, 5, 4), dynamic=free)
    assert not Path(refused).exists()


def test_a_packed_batch_is_as_long_as_its_longest_row():
    model, make = ZOO["packed_gru"]()
    export_model(model, "m.pt2", make(3, 6))
    assert_matches("m.pt2", model, words=make(2, 6)["words"], lengths=torch.tensor([2, 4]))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        pytest.param(name, path, marks=() if path == "m.pt" or name == "transformer" else pytest.mark.slow)
        for name in ("distilbert", "t5", "resnet", "vit", "whisper", "wav2vec2", "transformer", "lora")
        for path in ("m.onnx", "m.pt2", "m.pt")
    ],
)
def test_well_known_architectures(name, path):
    model, make = ZOO[name]()
    export_model(model, path, make(2, 6), check_inputs=make(2, 9))
    inputs = make(3, 11)
    expected = model.eval()(**inputs)
    torch.testing.assert_close(run_file(path, **inputs)[0], getattr(expected, "logits", expected))


def test_a_missing_package_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(f"{registry.__package__}.onnx")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ExportError, match=r"cannot be imported.*onnxscript"):
        export_model(mlp(), "m.onnx", rows())


def test_a_torch_without_torchscript_says_what_to_use(monkeypatch):
    monkeypatch.delattr(torch.jit, "trace", raising=False)
    monkeypatch.delitem(sys.modules, "lightning_forge.exporter.formats.torchscript", raising=False)
    with pytest.raises(ExportError, match=r"no TorchScript.*\.pt2"):
        export_model(mlp(), "m.pt", rows())
    trainer = make_trainer(Export("m.pt", preflight=False))
    with pytest.raises(ExportError, match=r"no TorchScript.*2\.14\.$"):
        trainer.fit(Classifier(), loader())
    assert trainer.global_step == 0
