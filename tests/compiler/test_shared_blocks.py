"""Repeated blocks as shared subgraphs of one graph, with blocks that are less alike than they look."""

import copy
import functools

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.backends import registry
from torch.utils.checkpoint import checkpoint

from lightning_forge import Compile, ForgeWarning, compile_model, compile_report
from tests.callbacks.test_compile_idioms import Logs
from tests.compiler.models import Block, attributes, fit, run_like_eager
from tests.compiler.random_models import Residual

pytestmark = pytest.mark.heavy

X = torch.linspace(-1, 1, 12).reshape(3, 4)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.last = nn.Linear(4, 4), nn.Dropout(0.0)
        self.scale, self.offset = 1.0, torch.randn(4)

    def forward(self, x, skip):
        self.penalty = x.cos().mean()
        return self.last(self.linear(x).tanh()) * self.scale + skip.sin() + self.offset


class Tower(nn.Module):
    def __init__(self, layers=4):
        super().__init__()
        self.stem, self.layers = nn.Linear(4, 4), nn.ModuleList(Layer() for _ in range(layers))

    def call(self, layer, x, skip):
        return layer(x, skip) + layer.penalty

    def forward(self, x):
        x = skip = self.stem(x)  # the first layer gets one tensor twice
        for layer in self.layers:
            x = self.call(layer, x, skip)
        return x


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that reach `aot_eager`."""
    seen, original = [], registry.lookup_backend("aot_eager")

    @functools.wraps(original)
    def backend(graph, inputs):
        seen.append(graph)
        return original(graph, inputs)

    monkeypatch.setitem(registry._COMPILER_FNS, "aot_eager", backend)
    return seen


def subgraphs(graph):
    return [name for name, _ in graph.named_modules() if "subgraph" in name]


def test_blocks_share_a_subgraph_and_leave_no_trace(graphs):
    model = Tower(5)
    report, _ = run_like_eager(model, X, backend="aot_eager")
    assert (report.graphs, len(report.shared), len(subgraphs(graphs[0]))) == (1, 5, 2)
    assert "shared subgraphs: layers.* (5)" in str(report)
    assert not any("forward" in found for found in attributes(model.layers).values())


def test_blocks_that_differ_each_do_their_own_work():
    model = Tower(6)
    model.layers[0].requires_grad_(False)
    model.layers[1].scale = 2.0
    model.layers[2].linear.register_forward_hook(lambda *arguments: -arguments[2])
    model.layers[3].linear.weight = model.layers[2].linear.weight
    model.layers[4].last.p = model.layers[5].last.p = 0.5
    report, _ = run_like_eager(model, X, backend="aot_eager")
    assert (report.graphs, len(report.shared)) == (1, 6)


def test_a_new_batch_size():
    expected = (model := Tower())(X[:2])
    compile_model(model, backend="aot_eager")(X)
    torch.testing.assert_close(model(X[:2]), expected)
    assert (len(compile_report(model).shared), compile_report(model).graphs) == (4, 2)


def test_checkpointed_blocks_stay_flat_and_recompute_the_same_dropout():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = checkpoint(layer, x, use_reentrant=False)
            return x

    model = Checkpointed(*(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()) for _ in range(4)))
    report, _ = run_like_eager(model, X, backend="aot_eager")
    assert (report.graphs, report.shared) == (1, ())


def test_so_do_blocks_that_a_memory_budget_may_recompute():
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        (model := compile_model(Tower(), backend="aot_eager")).requires_grad_(False)(X)
    assert (compile_report(model).graphs, compile_report(model).shared) == (1, ())


def test_a_step_with_logging_keeps_its_graph_from_fit_to_fit():
    model = Logs()
    model.blocks = nn.ModuleList(Block() for _ in range(4))
    eager, callback = copy.deepcopy(model), Compile(backend="aot_eager", check=True)
    for _ in range(2):
        torch.testing.assert_close(fit(model, callback, max_steps=3), fit(eager, max_steps=3))
    assert (callback.report.graphs, len(callback.report.shared)) == (1, 4)


class Averaging(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, skip):
        self.total.add_(x.detach().sum(0))
        return super().forward(x, skip)


class Breaking(Layer):
    def forward(self, x, skip):
        print(end="")
        return super().forward(x, skip)


class SpectrallyNormalized(Layer):
    def __init__(self):
        super().__init__()
        nn.utils.spectral_norm(self.linear)  # writes to its buffers with `out=`

    def __deepcopy__(self, memo):
        (other := type(self)()).load_state_dict(self.state_dict())
        other.offset = self.offset
        return other


class Distilling(Layer):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(4, 4)

    def forward(self, x, skip):
        return super().forward(x, skip) + self.teacher(x).detach()


@pytest.mark.parametrize("layer", [Averaging, Breaking, SpectrallyNormalized, Distilling])
def test_blocks_that_cannot_be_subgraphs_compile_flat_and_run_once(layer):
    model = Tower()
    model.layers = nn.ModuleList(layer() for _ in range(4))
    report, _ = run_like_eager(model, X, backend="aot_eager")
    assert report.graphs >= 1
    assert bool(report.graph_breaks) == (layer is Breaking)
    assert not report.shared
    assert layer is Breaking or "is compiled flat" in report.fallbacks[0].reason


@pytest.mark.parametrize(
    ("layers", "last", "settings"),
    [(3, nn.Identity, {}), (4, nn.Identity, {"regions": "steps"}), (4, nn.BatchNorm1d, {})],
)
def test_nothing_is_shared_where_that_would_not_pay_or_is_not_wanted(layers, last, settings, graphs):
    model = Tower(layers)
    for layer in model.layers:
        layer.last = last(4)
    compile_model(model, backend="aot_eager", **settings)(X)
    assert (compile_report(model).shared, list(map(subgraphs, graphs))) == ((), [[]])


def test_a_hugging_face_decoder_shares_its_layers(graphs):
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=4, **sizes))

    def logits_and_cache(output):
        return torch.cat([output.logits.flatten(), *(layer.keys.flatten() for layer in output.past_key_values.layers)])

    report, _ = run_like_eager(model, torch.arange(10).reshape(2, 5), pick=logits_and_cache, backend="aot_eager")
    assert (report.graphs, len(report.shared), len(subgraphs(graphs[0]))) == (1, 4, 1)


@pytest.mark.inductor
def test_inductors_backward_pass_leaves_the_weights_alone():
    class Scaling(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.dropout = nn.Parameter(torch.ones(64)), nn.Dropout()

        def forward(self, x):
            return self.dropout(x * self.weight)

    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.blocks = nn.Parameter(torch.ones(64)), nn.ModuleList(Scaling() for _ in range(4))

        def forward(self, x):
            x = x * self.scale
            return torch.stack([block(x) for block in self.blocks])

    (model := compile_model(Branches()))(torch.ones(64)).sum().backward()
    assert len(compile_report(model).shared) == 4
    assert all((weight == 1).all() for weight in model.parameters())


@pytest.mark.inductor
def test_inductor_keeps_the_inputs_that_blocks_save_for_their_backward_pass():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), *(Residual() for _ in range(4)))
    model[2].requires_grad_(False)  # it is compiled flat, between the subgraphs
    report, _ = run_like_eager(model, X, backend="inductor")
    assert len(report.shared) == 4


def test_a_double_backward_through_shared_blocks():
    def penalty(model):
        torch.autograd.grad(model(x := X.clone().requires_grad_()).sum(), x, create_graph=True)[0].norm().backward()
        return [weight.grad for weight in model.parameters()]

    expected = penalty(copy.deepcopy(model := nn.Sequential(*(Residual() for _ in range(4)))))
    with pytest.warns(ForgeWarning, match="double backward"):
        torch.testing.assert_close(penalty(compile_model(model, backend="aot_eager")), expected)
    assert len(compile_report(model).shared) == 4


@pytest.mark.inductor
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductor_draws_a_mask_for_each_call_of_a_block_and_uses_it_backward_too(device):
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 64, bias=False)

        def forward(self, x):
            return checkpoint(lambda x: nn.functional.dropout(self.linear(x)), x, use_reentrant=False)

    class Twice(nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self for _ in range(2)]

    model = compile_model(Twice(Dropping() for _ in range(4)).to(device))
    outputs = torch.stack([torch.stack(model(X.to(device))) for _ in range(2)])
    assert len(compile_report(model).shared) == 4
    assert len((outputs != 0).reshape(16, -1).unique(dim=0)) == 16
    outputs.sum().backward()
    # The output is linear in the weights, so this holds if, and only if, both passes used the same masks.
    torch.testing.assert_close(
        sum((weight * weight.grad).sum() for weight in model.parameters()), outputs.sum(), rtol=0, atol=1e-3
    )
