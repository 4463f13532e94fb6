"""Each workaround in the source is still needed, in just the versions that it names.

A workaround has the line `Workaround for torch>=2.11 (name)`. The function of that name, here or among the compiler's
probes, shows the fault without this package. When its test fails on a new release, end the range there, and delete the
workaround once no supported version is in it.
"""

import functools
import importlib
import itertools
import math
import re
import sys

import numpy as np
import onnx.parser
import onnxruntime
import pytest
import torch
from packaging.specifiers import SpecifierSet
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.export import Dim
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_forge.compiler import probes
from lightning_forge.exporter._torch import one_onnx_registry
from tests.exporter.models import module_of
from tests.helpers import ROOT, run_python

MARK = re.compile(r"Workaround for (\w+)([<>=][<>=,.\d]+) \((\w+)\)")
MARKS = [found for path in sorted((ROOT / "lightning_forge").rglob("*.py")) for found in MARK.findall(path.read_text())]
SLOW = ("changing_float", "merged_outputs", "layout_of_draws", "package_strides", "distribution_checks")
X = torch.linspace(-1, 1, 12).reshape(3, 4)

compiled = functools.partial(torch.compile, backend="aot_eager")


def raises(pattern, work):
    """Any other error is a fault in the test."""
    try:
        work()
    except Exception as error:
        if not re.search(pattern, f"{type(error).__name__}: {error}"):
            raise
        return True
    return False


def differs(actual, expected):
    return not torch.allclose(torch.as_tensor(actual), expected, rtol=1e-4, atol=0)


def exported(model, x):
    module = model if isinstance(model, nn.Module) else module_of(lambda self, x: model(x))
    return torch.export.export(module.eval(), (x,), dynamic_shapes=[{0: Dim.DYNAMIC}])


def run_onnx(model, x):
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {"x": x.numpy()})[0]


def differs_in_onnx(function, example, other=None, *, optimize=False):
    x, program = example if other is None else other, exported(function, example)
    with one_onnx_registry():  # which only saves time
        model = torch.onnx.export(program, optimize=optimize, verbose=False).model_proto
    return differs(run_onnx(model, x), function(x))


def distribution_checks():
    program = (
        "import torch; torch.compile(abs, backend='eager'); print(torch.distributions.Distribution._validate_args)"
    )
    return run_python("-c", program).stdout.split()[-1] == "False"


def linalg_error():
    return not raises("LinAlgError", lambda: compiled(lambda x: torch.linalg.cholesky(x))(-torch.eye(2)))


def changing_float():
    def function(x, rate):
        return F.rms_norm(x * rate, (4,), eps=rate + 1e-3)

    def average(x, rate):
        return (x * rate).add(x, alpha=1 - rate)

    runs = [(each, torch.compile(each)) for each in (function, average)]
    return any(differs(run(X, rate), each(X, rate)) for each, run in runs for rate in (0.5, 0.7, 0.9, 0.99))


def capturable_optimizer():
    def function(x):
        for group in optimizer.param_groups:
            group["lr"] = 0.5
        return x * 2

    optimizer = torch.optim.AdamW([nn.Parameter(X.clone())])
    compiled(function)(X)
    return optimizer.param_groups[0]["capturable"]


def numpy_draws():
    def function(x):
        return x * torch.from_numpy(np.random.rand(4))

    results = [(np.random.seed(0), run(X))[1] for run in (compiled(function), function)]
    return differs(*results)


def newest_graph_first():
    """So a recomputation can run another graph than its forward pass did, which may save other tensors."""
    numbers, ran = itertools.count(), []

    def backend(graph, inputs):
        number = next(numbers)
        return lambda *args: (ran.append(number), graph(*args))[1]

    run = torch.compile(lambda x: x.sin(), backend=backend)
    for x in (X, X[:2].clone(), X):
        run(x)
    return ran == [0, 1, 1]


def late_retain_graph():
    model = compiled(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 4)))
    model(X).sum().backward()
    return raises("donated buffers", lambda: model(X).sum().backward(retain_graph=True))


def merged_outputs():
    def function(x):
        loss = x.square().sum()
        return 0 + loss, loss.detach() * 1, loss.detach().clone()

    outputs = torch.compile(function)(X.clone().requires_grad_())
    return len({output.data_ptr() for output in outputs}) < 3 or not outputs[0].requires_grad


def layout_of_draws():
    layer, images = nn.Conv2d(4, 4, 3), torch.randn(2, 4, 6, 6)

    def function(x):
        return (mean := layer(x)) + torch.randn_like(mean)

    run = torch.compile(function, options={"fallback_random": True})
    results = [(torch.manual_seed(0), each(images))[1] for each in (run, function)]
    return not torch.allclose(*results, atol=1e-4)


def transformer_mask():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 1, 4), 1, enable_nested_tensor=False).eval()
    return raises("DataDependent|data-dependent", lambda: torch.export.export(layers, (X[:, None], X[:, :3])))


def recurrent_length():
    return raises("specialized|static shape", lambda: exported(nn.LSTM(4, 2), X[:, None]))


def packed_sequence():
    def forward(self, x, lengths):
        return self.layer(nn.utils.rnn.pack_padded_sequence(x, lengths))[1]

    model = module_of(forward, layer=nn.GRU(1, 2))
    return raises(
        "DataDependent|data-dependent|FakeTensor|allocated",
        lambda: torch.export.export(model, (X[..., None], torch.tensor([3, 2, 2, 1]))),
    )


def builtin_len():
    return raises("specialized|static shape", lambda: exported(lambda x: x.reshape(len(x), -1), X))


def istft_length():
    def function(x):
        spectrum = torch.stft(x, 8, window=torch.ones(8), return_complex=True)
        return torch.istft(spectrum, 8, window=torch.ones(8), length=x.shape[0])

    return raises("specialized|static shape|SymInt", lambda: exported(function, torch.randn(40)))


def branch_on_buffer():
    model = module_of(lambda self, x: x * 2 if self.is_on else x, is_on=nn.Buffer(torch.tensor(True)))
    return raises("DataDependent|data-dependent", lambda: exported(model, X))


def fake_quantizer():
    layer = FakeQuantize()
    layer.disable_observer()
    return raises("DataDependent|data-dependent", lambda: exported(layer, X))


def view_after_attention():
    def function(x):
        heads = x.transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).contiguous().view(-1, 5, 8)

    program = exported(function, x := torch.randn(3, 5, 2, 4))
    with sdpa_kernel(SDPBackend.MATH):  # which a GPU takes for some calls
        return raises("view size is not compatible", lambda: program.module()(x))


def package_strides():
    package = torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(exported(torch.exp, X)))
    transposed = X.reshape(4, 3).T
    return not raises("stride", lambda: package(transposed)) and differs(package(transposed), transposed.exp())


def small_constant():
    return differs_in_onnx(lambda x: (x + 1e-8).log(), torch.zeros(3), optimize=True)


def small_sigmoid():
    return differs_in_onnx(torch.sigmoid, X - 25)


def small_double():
    text = """<ir_version: 8, opset_import: ["": 17]> g (double[3] x) => (double[3] y) <double c = {1e-60}> {
        a = Abs(x)
        z = Add(a, c)
        y = Log(z)
    }"""
    return math.isinf(run_onnx(onnx.parser.parse_model(text), torch.zeros(3).double())[0])


def double_constant():
    return differs_in_onnx(lambda x: (x * 0.1 - 1e14).abs() + 1, torch.full((3,), 1e15, dtype=torch.float64))


def size_arithmetic():
    def function(x):
        return x.new_ones(math.ceil(x.shape[0] * 0.3)).sum()

    return differs_in_onnx(function, torch.ones(21), torch.ones(50))


def stock_operators():
    """A sample of them, all of which must still be wrong."""
    calls = [(torch.log1p, X.abs() * 1e-9), (torch.expm1, X * 1e-9), (F.logsigmoid, X * 200 - 1)]
    return all(differs_in_onnx(*call) for call in calls)


def traced_scalar():
    module = module_of(lambda self, x: x.sum() + 1e-9)
    torch.jit.save(torch.jit.trace(module, mask := X > 0), "m.pt")
    with torch.jit.optimized_execution(False):
        return torch.jit.load("m.pt")(mask).dtype != module(mask).dtype


def version_of(package):
    return importlib.import_module(package).__version__.partition("+")[0]


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("package", "versions", "name"),
    [pytest.param(*mark, id=mark[2], marks=[pytest.mark.slow] * (mark[2] in SLOW)) for mark in MARKS],
)
def test_the_fault_is_there_in_the_versions_that_are_named(package, versions, name):
    torch._dynamo.reset()
    probe = getattr(probes, name, None)
    has_fault = not probes.matches_eager(probe, compiled) if probe else getattr(sys.modules[__name__], name)()
    assert has_fault == SpecifierSet(versions).contains(version_of(package), prereleases=True)


def test_no_mark_is_misspelt():
    lines = sum(path.read_text().count("Workaround for") for path in (ROOT / "lightning_forge").rglob("*.py"))
    assert len({name for _, _, name in MARKS}) == lines
