"""Dtypes, checkpoints, and leaving the live model as it was."""

import builtins
import copy
import random

import lightning.pytorch as pl
import onnx
import pytest
import torch
from torch import nn

from lightning_forge import ExportError, export_model, verify_export
from tests.exporter.models import assert_matches, every_format, mlp, module_of, rows, run_file


def snapshot(model):
    """Every attribute of every submodule by identity, and every weight by value."""
    holders = [(vars(each), each._parameters, each._buffers, each._modules) for each in model.modules()]
    identities = [{key: id(value) for key, value in holder.items()} for each in holders for holder in each]
    values = {name: (each.dtype, each.tolist()) for name, each in model.state_dict().items()}
    return identities, values, [each.training for each in model.modules()]


@every_format
@pytest.mark.heavy
def test_a_training_lightning_module_is_exported_in_eval_mode_and_left_alone(path):
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3.0)
        self.log("mean", x.mean())
        return self.net(x) + self.table

    model = module_of(forward, pl.LightningModule, net=mlp(), table=None, example_input_array={"x": rows()})
    model.net[1].eval()
    before = snapshot(model), torch.get_rng_state().tolist(), random.getstate(), builtins.len
    export_model(model, path)
    assert (snapshot(model), torch.get_rng_state().tolist(), random.getstate(), builtins.len) == before
    x = rows(3)
    torch.testing.assert_close(run_file(path, x=x), [model.net.eval()(x) + torch.arange(3.0)])


def test_a_model_that_remembers_its_calls_in_a_container_is_refused():
    def forward(self, x):
        self.history.append(1)
        return self.net(x) * len(self.history)

    model = module_of(forward, history=[])
    with pytest.raises(ExportError, match="changes `history`"):
        export_model(model, "m.pt", rows())
    assert model.history == []


def test_a_method_may_be_given_bound_and_a_function_must_take_the_module():
    model = module_of(lambda self, x: self.net(x) * 2)
    assert export_model(model, "m.pt", rows(), method=model.net.forward).method == "net.forward"
    assert_matches("m.pt", model.net, rows())
    with pytest.raises(ValueError, match="no function of the module and the inputs"):
        export_model(model, "m.pt", rows(), method=lambda x: x)
    with pytest.raises(ValueError, match="Did you mean 'net'"):
        export_model(model, "m.pt", rows(), method="nett.forward")


@pytest.mark.heavy
def test_a_failed_export_leaves_the_model_alone():
    model = module_of(lambda self, x: self.net(x) if x.sum() > 0 else x[:, :3], net=mlp()).bfloat16()
    before = snapshot(model)
    with pytest.raises(ExportError):
        export_model(model, "m.pt2", rows(), dtype="fp16", swaps={nn.Tanh: lambda layer: nn.Sequential(layer)})
    assert snapshot(model) == before
    assert (torch.get_default_dtype(), torch.is_grad_enabled()) == (torch.float32, True)


@pytest.mark.parametrize("path", ["m.pt2", "m.pt"])
def test_compiled_parts_are_exported_plain_and_stay_compiled(path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model = module_of(lambda self, x: self.last(self.net(x)).sin(), pl.LightningModule)
    model.last = torch.compile(nn.Linear(3, 3), backend=backend)
    model.compile(backend=backend)
    wrapped = torch.compile(model, backend=backend)
    before = snapshot(model)
    export_model(wrapped, path, rows())
    assert (snapshot(model), graphs) == (before, [])
    assert_matches(path, model, rows(3))
    assert graphs


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.heavy
def test_the_caller_s_autocast_or_inference_mode_does_not_reach_the_file(context):
    model = mlp()
    with context():
        export_model(model, ["m.pt2", "m.pt"], rows())
    assert_matches("m.pt2", model, rows())


def test_medium_matmul_precision_is_off_for_the_reference_and_restored():
    seen = set()
    model = module_of(lambda self, x: seen.add(torch.backends.cuda.matmul.fp32_precision) or self.net(x))
    export_model(model, "m.pt", rows())
    torch.set_float32_matmul_precision("medium")
    try:
        seen.clear()
        assert verify_export(model, "m.pt", rows()).passed
        assert (seen, torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == (
            {"ieee"},
            "medium",
            True,
        )
        assert export_model(model, "m.pt2", rows()).passed
    finally:
        torch.set_float32_matmul_precision("highest")
        # That leaves "ieee", which is not the default, and is part of Inductor's cache keys.
        torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize(("trained", "example"), [(torch.bfloat16, torch.float32), (torch.float64, torch.float64)])
@pytest.mark.heavy
def test_any_training_dtype_gives_a_float32_file(trained, example):
    model = mlp().to(trained)
    before = snapshot(model)
    report = export_model(model, ["m.onnx", "m.pt2", "m.pt"], rows().to(example))
    assert (report.dtype, report.tolerance, snapshot(model)) == ("float32", 1e-4, before)
    assert_matches("m.onnx", model.float(), rows())


class MaskedInstanceNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(6) + 1)

    def forward(self, x):
        x = x * (x != 0)
        return x / x.square().mean(1, keepdim=True).sqrt() * self.weight


@every_format
@pytest.mark.heavy
def test_float16_keeps_norms_in_float32(path):
    """The squares of these inputs overflow float16."""
    instance = nn.Sequential(nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2, affine=True, eps=0.1), nn.Flatten())
    model = nn.Sequential(MaskedInstanceNorm(), nn.LayerNorm(6), instance, mlp())
    report = export_model(model, path, rows() * 1000, dtype="float16")
    assert (report.inputs[0].dtype, report.outputs[0].dtype, report.tolerance) == ("float16", "float16", 1e-2)
    assert verify_export(model, path, rows() * 1000).dtype == "float16"
    if path == "m.onnx":
        kinds = {each.name: each.data_type for each in onnx.load(path).graph.initializer}
        assert (kinds["model.0.weight"], kinds["model.3.0.weight"]) == (
            onnx.TensorProto.FLOAT,
            onnx.TensorProto.FLOAT16,
        )
    else:
        weights = torch.export.load(path).state_dict if path == "m.pt2" else torch.jit.load(path).state_dict()
        wide = {name for name, each in weights.items() if each.dtype == torch.float32 and name.endswith("weight")}
        assert wide == {"model.0.weight", "model.1.weight", "model.2.1.weight", "model.3.1.weight"}


@pytest.mark.heavy
def test_an_overflow_in_float16_is_avoided_or_else_refused():
    model, x = module_of(lambda self, x: self.net(x * 1e3 * 1e3) / 1e6), rows()
    export_model(model, "m.pt2", x, dtype="fp16")
    torch.testing.assert_close(run_file("m.pt2", x.half())[0].float(), model(x), atol=1e-2, rtol=0)
    with pytest.raises(ExportError, match=r"(?s)NaN or infinity.*Leave `dtype` out"):
        export_model(module_of(lambda self, x: self.net(x) * 1e3 * 1e3), "m.pt2", rows(), dtype="fp16")


def test_a_dtype_that_a_layer_accumulates_in_is_not_narrowed():
    def forward(self, x):
        hidden = self.net(x)
        return hidden / (hidden.to(self.accumulate_in) * 1e3).square().mean(1, keepdim=True).sqrt().to(x.dtype)

    model, x = module_of(forward, net=nn.Linear(6, 3), accumulate_in=torch.float32), rows().half()
    export_model(model, "m.pt2", x, dtype="float16", dynamic=False)
    torch.testing.assert_close(run_file("m.pt2", x), [model.half()(x)])


@pytest.mark.heavy
def test_bfloat16_runs_where_the_runtime_has_kernels():
    assert export_model(mlp(), "m.pt2", rows(), dtype="bf16").outputs[0].dtype == "bfloat16"
    select = module_of(lambda self, x, keep: (x.T, ~keep))
    assert export_model(select, "m.onnx", (rows(), rows() > 0), dtype="bf16").outputs[0].dtype == "bfloat16"
    with pytest.raises(ExportError, match=r"does not load.*Leave `dtype` out"):
        export_model(nn.Linear(6, 3), "m.onnx", rows(), dtype="bf16")


def test_a_kernel_that_takes_only_half_precision_gives_the_reference_in_it():
    class HalfOnly(nn.Module):
        def forward(self, x):
            assert x.dtype == torch.bfloat16
            return x.tanh()

    model = nn.Sequential(nn.Linear(6, 3), HalfOnly()).bfloat16()
    report = export_model(model, "m.pt2", rows(), swaps={HalfOnly: lambda layer: nn.Tanh()})
    assert (report.outputs[0].dtype, report.tolerance) == ("float32", 6e-2)


@pytest.mark.heavy
def test_weights_come_from_a_checkpoint_and_the_model_keeps_its_own():
    trained, model = mlp(), mlp()
    trained(rows())
    torch.save({"state_dict": trained.state_dict()}, "best.ckpt")
    before = snapshot(model)
    export_model(model, "m.pt2", rows(), weights="best.ckpt")
    assert snapshot(model) == before
    assert_matches("m.pt2", trained, rows())
    assert verify_export(copy.deepcopy(model).to("meta"), "m.pt2", rows(), weights="best.ckpt").passed
    with pytest.raises(ExportError, match=r"size mismatch for 0\.weight"):
        export_model(mlp(5), "m.pt2", rows(), weights="best.ckpt")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mlp().to("meta"), "has no data"),
        (lambda: nn.LazyLinear(3), "lazy layer"),
        (lambda: nn.ModuleDict({"encoder": mlp()}), "no `forward`.*encoder"),
    ],
)
def test_a_model_that_is_not_ready(make, message):
    with pytest.raises(ExportError, match=message):
        export_model(make(), "m.pt2", rows())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"path": "m.onxx"}, ValueError, "Did you mean '.onnx'"),
        ({"path": ["m.pt", "./m.pt"]}, ValueError, "twice"),
        ({"inputs": None}, ExportError, "no example"),
        ({"inputs": (rows(), rows())}, ExportError, "raised on the example"),
        ({"inputs": [[1.0, 2.0]]}, TypeError, "holds no tensor"),
        ({"tolerence": 1}, TypeError, "Did you mean 'tolerance'"),
        ({"tolerance": "-1e-3"}, ValueError, "not negative"),
        ({"dtype": "float61"}, ValueError, "Did you mean 'float"),
        ({"device": "cdua"}, ValueError, "Did you mean 'cuda'"),
        ({"opset": 18}, ValueError, "applies to ONNX"),
        ({"weights": "best"}, ValueError, "needs a Trainer"),
        ({"check_inputs": torch.ones(2, 2, 6)}, ExportError, "same rank"),
    ],
)
def test_wrong_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        export_model(mlp(), **{"path": "m.pt2", "inputs": rows()} | arguments)
