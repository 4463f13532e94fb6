"""Gradients of compiled graphs, where AOTAutograd alone would give others than eager."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from lightning_forge import CompileError, ForgeWarning, compile_model, compile_report
from tests.compiler.random_models import Queued, WritesWithOut

X = torch.linspace(-1, 1, 16).reshape(4, 4)


class TwoHeads(nn.Module):
    def __init__(self, second=lambda self, features: self.idle(features)):
        super().__init__()
        self.body, self.head, self.idle = (nn.Linear(4, 4) for _ in range(3))
        self.second = second

    def forward(self, x):
        features = self.body(x).tanh()
        return self.head(features), self.second(self, features)


def assert_same_gradients(model, step, rtol=1e-5, **settings):
    """Run `step(model)` compiled and on an eager copy, and compare its result, the state and the gradients."""
    results = []
    for variant in (copy.deepcopy(model), compile_model(model, **{"backend": "aot_eager"} | settings)):
        torch.manual_seed(0)
        result = step(variant)
        results.append((result, variant.state_dict(), {name: p.grad for name, p in variant.named_parameters()}))
    torch.testing.assert_close(*results, rtol=rtol, atol=1e-5)
    return compile_report(model)


@pytest.mark.parametrize(
    "second",
    [
        lambda self, features: self.idle(features),
        lambda self, features: self.idle(features).chunk(2),
        lambda self, features: (self.idle(features), features.relu().sqrt()),
        lambda self, features: checkpoint(self.idle, features, use_reentrant=False),
    ],
    ids=["tensor", "views", "infinite derivative", "checkpointed"],
)
@pytest.mark.heavy
def test_an_output_outside_the_loss_causes_no_gradient(second):
    report = assert_same_gradients(model := TwoHeads(second), lambda model: model(X)[0].sum().backward())
    assert model.idle.weight.grad is None
    assert report.compiled == ("body", "head", "idle")
    assert "several tensors with gradients" in report.fallbacks[0].reason


def test_the_gradients_follow_whichever_outputs_are_used():
    def step(model):
        seen = []
        for used in ([0], [1], [0, 1]):
            model.zero_grad()
            outputs = model(X)
            sum(outputs[index].sum() for index in used).backward()
            seen.append([weight.grad for weight in model.parameters()])
        return seen

    assert_same_gradients(TwoHeads(), step)


def test_a_gradient_that_is_zero_in_eager_stays_zero():
    assert_same_gradients(model := TwoHeads(), lambda model: (0 * model(X)[0]).sum().backward())
    assert not model.head.weight.grad.any()


@pytest.mark.heavy
def test_a_graph_that_feeds_only_an_unused_output_gets_no_gradient():
    class Breaking(TwoHeads):
        def forward(self, x):
            features = self.idle(x)
            print(end="")
            return self.head(x), self.body(features)

    assert assert_same_gradients(Breaking(), lambda model: model(X)[0].sum().backward()).graphs


@pytest.mark.heavy
def test_the_hook_of_an_idle_weight_is_called_only_with_a_gradient():
    def step(model):
        model.idle.weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        seen = []
        for used in (0, 1):
            model(X)[used].sum().backward()
        return seen

    assert_same_gradients(TwoHeads(), step)


@pytest.mark.parametrize(
    ("block", "backend"),
    [(WritesWithOut, "aot_eager"), (Queued, "aot_eager"), pytest.param(Queued, "inductor", marks=pytest.mark.inductor)],
)
@pytest.mark.heavy
def test_the_backward_pass_sees_a_buffer_as_the_forward_pass_did(block, backend):
    assert_same_gradients(block(), lambda model: model(X).sum().backward(), backend=backend)


@pytest.mark.heavy
@pytest.mark.parametrize("whole", [True, False], ids=["the model", "one layer"])
def test_statistics_that_move_between_a_call_in_eval_mode_and_its_backward_pass(whole):
    def step(model):
        for moves in (False, True, True):
            (model if whole else model[1]).eval()
            loss = model(X).square().sum()
            model.train()
            (loss + model(X * 3).sum() if moves else loss).backward()

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=0.5), nn.ReLU(), nn.Linear(4, 2))
    backend = "aot_eager_decomp_partition"  # which, like Inductor, saves other tensors than eager
    assert not assert_same_gradients(model, step, rtol=1e-4, backend=backend).fallbacks


def test_retain_graph_may_begin_later():
    def step(model):
        model(X).sum().backward()
        loss = model(X).square().sum()
        for retain_graph in (True, False):
            loss.backward(retain_graph=retain_graph)

    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 4))
    assert not assert_same_gradients(model, step).fallbacks


@pytest.mark.parametrize(
    ("precision", "backend"),
    [
        (torch.float32, "aot_eager"),
        (torch.bfloat16, "aot_eager"),
        pytest.param(torch.float32, "inductor", marks=pytest.mark.inductor),
    ],
    ids=str,
)
@pytest.mark.heavy
def test_a_gradient_penalty_that_begins_later_has_the_same_dropout_and_updates_buffers_once(precision, backend):
    def step(model):
        model(X).sum().backward()
        model.zero_grad()
        for _ in range(2):
            with torch.autocast("cpu", enabled=precision == torch.bfloat16):
                score = model(x := X.clone().requires_grad_()).square().sum()
            torch.autograd.grad(score, x, create_graph=True)[0].square().sum().backward()

    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh())
    with pytest.warns(ForgeWarning, match="`forward` needs a double backward.*runs eagerly") as caught:
        assert_same_gradients(model, step, rtol=5e-2 if precision == torch.bfloat16 else 1e-3, backend=backend)
    assert sum(warning.category is ForgeWarning for warning in caught) == 1


@pytest.mark.filterwarnings("ignore:.*needs a double backward")
@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model(x),
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        lambda model, x: model(x, finish=lambda y: y.chunk(2, 1))[1],
        lambda model, x: model(x, finish=torch.t),
    ],
    ids=["plain", "checkpointed", "one chunk", "a view"],
)
@pytest.mark.heavy
def test_a_double_backward_through_one_graph(call):
    class Finishing(nn.Linear):
        def forward(self, x, finish=torch.sin):
            return finish(super().forward(x).tanh())

    def step(model):
        for _ in range(2):
            score = call(model, x := X.clone().requires_grad_()).square().sum()
            (score + torch.autograd.grad(score, x, create_graph=True)[0].square().sum()).backward()

    assert assert_same_gradients(Finishing(4, 4), step).compiled == ("forward",)


def test_a_double_backward_never_uses_an_input_that_has_changed():
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x + 1).tanh()

    model = compile_model(Shifted(4, 4), backend="aot_eager")
    score = model(x := X.clone()).sum()
    x.zero_()
    with pytest.raises(CompileError, match=r"double backward.*in place.*`exclude`"):
        torch.autograd.grad(score, model.weight, create_graph=True)


def test_retain_grad_on_a_tensor_that_the_method_goes_on_to_use():
    def step(model):
        output, features = model(X)
        features.retain_grad()
        (output.sum() + features.square().sum()).backward()
        return features.grad

    assert_same_gradients(TwoHeads(lambda self, features: features), step)


@pytest.mark.heavy
def test_a_method_that_differentiates_its_own_intermediate_runs_eagerly():
    class Saliency(TwoHeads):
        def forward(self, x):
            score = self.head(features := self.body(x)).square().sum()
            return score * torch.autograd.grad(score, features, retain_graph=True)[0].norm()

    report = assert_same_gradients(Saliency(), lambda model: [model(X).backward() for _ in range(2)])
    assert report.compiled == ("body", "head")


@pytest.mark.heavy
def test_a_gradient_hook_reads_its_values_in_the_backward_pass():
    class Damped(TwoHeads):
        def forward(self, x):
            (features := self.body(x)).register_hook(lambda gradient: gradient * self.damping)
            return self.head(features)

    def step(model):
        model.damping = 1.0
        loss = model(X).sum()
        model.damping = 0.1
        loss.backward()

    assert_same_gradients(Damped(), step)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@pytest.mark.parametrize(
    "write", [lambda tensor: tensor.add_(1), lambda tensor: tensor.data.add_(1)], ids=["seen", "unseen"]
)
@pytest.mark.heavy
def test_what_eager_does_not_save_may_be_overwritten_before_the_backward_pass(backend, write):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.bank = nn.Parameter(torch.ones(4)), nn.Buffer(torch.randn(4, 8))

        def forward(self, x):
            return ((x * 2).sin() * self.scale * self.bank[:, ::2].clone()).exp() * 1

    def step(model):
        output = model(x := X.clone())
        for tensor in (x, model.bank, output):
            write(tensor)
        output.sum().backward()

    assert assert_same_gradients(Gated(), step, backend=backend).compiled == ("forward",)


@pytest.mark.heavy
def test_checkpointing_recomputes_with_the_graph_that_it_ran():
    def step(model):
        sum(checkpoint(model, X[:rows], use_reentrant=False).sum() for rows in (4, 3, 2)).backward()

    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(), nn.Flatten(0), nn.Softmax(0), nn.Tanh())
    assert assert_same_gradients(model, step).graphs == 2


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.filterwarnings("ignore:.*(needs a double backward|differs from eager)")
@pytest.mark.heavy
def test_dropout_that_is_checkpointed_inside_a_graph_keeps_its_mask(backend, create_graph):
    class Checkpointing(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    def step(model):
        return torch.autograd.grad(model(X).sum(), model[0].weight, create_graph=create_graph)

    report = assert_same_gradients(Checkpointing(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()), step, backend=backend)
    assert "forward" in report.checked or backend == "eager", "from torch 2.13 on, only `eager` draws it again"


def test_checkpointing_frees_the_input_of_a_graph():
    model, inputs = compile_model(nn.Linear(4, 4), backend="aot_eager"), []

    def region(x):
        inputs.append(weakref.ref(hidden := x.sin()))
        return model(hidden)

    model(X)
    for _ in range(2):
        output = checkpoint(region, X, use_reentrant=False)
    assert output.requires_grad
    assert inputs[-1]() is None


@pytest.mark.heavy
def test_selective_checkpointing_saves_and_recomputes_its_own_operations():
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())
    assert_same_gradients(
        model, lambda model: checkpoint(model, X, use_reentrant=False, context_fn=policy).sum().backward()
    )


@pytest.mark.inductor
@pytest.mark.parametrize(("check", "reason"), [(None, "differs from eager"), (False, "activation_memory_budget")])
@pytest.mark.filterwarnings("ignore:.*differs from eager")
def test_a_memory_budget_does_not_draw_dropout_again(check, reason):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        report = assert_same_gradients(model, lambda model: model(X).sum().backward(), backend="inductor", check=check)
    assert reason in report.fallbacks[0].reason


@pytest.mark.parametrize("backward", [False, True])
def test_inputs_are_freed_without_the_garbage_collector(backward):
    model = compile_model(nn.Linear(4, 4), backend="aot_eager")
    model(X.clone())
    gc.disable()
    try:
        alive = weakref.ref(x := X.clone())
        loss = model(x)[0].sum()
        loss = loss.backward() or loss if backward else None
        del x
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.inductor
def test_an_output_keeps_its_gradient_beside_a_detached_copy():
    class Twins(nn.Linear):
        def forward(self, x):
            loss = super().forward(x).square().sum()
            return 0 + loss, loss.detach() * 1, loss.detach().clone(), x.detach()

    eager, x = Twins(4, 2), torch.randn(3, 4)
    model = compile_model(copy.deepcopy(eager), options={"cpp.simdlen": 1})
    actual, expected = model(x), eager(x)
    torch.testing.assert_close(actual, expected)
    assert [output.requires_grad for output in actual] == [True, False, False, False]
    assert len({output.data_ptr() for output in actual[:3]}) == 3
    assert actual[3].data_ptr() == x.data_ptr()
    torch.autograd.backward([actual[0], expected[0]])
    torch.testing.assert_close(model.weight.grad, eager.weight.grad)
