import copy
import dataclasses
import pickle

import pytest
import torch
from torch import nn

from lightning_forge import MaterializeError, is_on_meta_device, materialize, meta_init
from lightning_forge.meta import materialization
from lightning_forge.meta.rng import tracking
from tests.meta import idioms
from tests.meta.oracle import Holder, assert_same, deferred, eager, prepared
from tests.meta.recording.test_context import network


def on_meta(build):
    with torch.device("meta"):
        return build()


def test_an_optimizer_and_hooks_made_earlier_stay_valid():
    def train(model, fill):
        optimizer, calls = torch.optim.Adam(model.parameters()), []
        model[0].weight.register_hook(lambda gradient: gradient * 0)
        model[2].bias.register_post_accumulate_grad_hook(calls.append)
        fill(model)(torch.arange(140.0).view(2, 70)).square().sum().backward()
        optimizer.step()
        assert len(calls) == 1
        return model

    assert_same(train(deferred(network), materialize), train(eager(network), lambda model: model))


def test_tensors_keep_their_identity_when_converted():
    model = deferred(network)
    before = [*model.parameters(), *model.buffers()]
    materialize(model, dtype="bf16", device="cpu")
    assert all(a is b for a, b in zip(before, [*model.parameters(), *model.buffers()], strict=True))


def test_gradients_flow_through_a_view_of_a_parameter():
    model = materialize(deferred(lambda: Holder(weight=(weight := nn.Parameter(torch.rand(4))), half=weight[2:])))
    vars(model)["half"].sum().backward()
    assert model.weight.grad.tolist() == [0, 0, 1, 1]


def test_one_submodule_leaves_the_rest_deferred():
    model = deferred(network)
    materialize(model[2])
    assert [is_on_meta_device(part) for part in (model, *model)] == [True, True, True, False]
    assert_same(materialize(model), eager(network))


def test_a_submodule_does_not_fill_its_parent_through_a_reference():
    model = deferred(network)
    model[2].parents = [model]
    materialize(model[2])
    assert is_on_meta_device(model[0])


def test_is_on_meta_device_sees_every_kind_of_tensor():
    assert is_on_meta_device(deferred(lambda: Holder(tables={"a": [torch.ones(2)]})))
    assert is_on_meta_device(on_meta(lambda: Holder(table=torch.ones(2))))
    assert not is_on_meta_device(network())
    assert not is_on_meta_device(nn.ReLU())


def test_materializing_again_changes_nothing():
    assert_same(materialize(materialize(deferred(network)), init="fast"), eager(network))


def test_it_works_inside_the_context_and_in_inference_mode():
    expected = eager(lambda: nn.Sequential(network(), network()))
    model = deferred(lambda: nn.Sequential(materialize(network()), network()))
    assert [is_on_meta_device(part) for part in model] == [False, True]
    with torch.inference_mode():
        materialize(model)
    assert not model[1][0].weight.is_inference()
    assert_same(model, expected)


def test_the_result_is_an_ordinary_model():
    model = materialize(deferred(idioms.tied_weights))
    assert_same(pickle.loads(pickle.dumps(model)), copy.deepcopy(model))
    assert b"lightning_forge" not in pickle.dumps(model)
    assert model.share_memory().head.weight.is_shared()


@pytest.mark.heavy
def test_a_long_chain_of_ops_is_replayed_and_freed():
    def build():
        total = torch.zeros(5000)
        for _ in range(3000):
            total.add_(1)
        return Holder(total=total)

    assert materialize(deferred(build)).total.unique().tolist() == [3000]


def test_on_tensor_sees_each_tensor_once_as_it_is_filled():
    model, seen = deferred(lambda: Holder(tied=idioms.tied_weights(), table=torch.ones(2))), {}

    def note(name, tensor):
        assert name not in seen
        seen[name] = (tensor.is_meta, is_on_meta_device(model))

    materialize(model, on_tensor=note)
    assert sorted(seen) == ["table", "tied.embed.weight", "tied.head.bias"]
    assert list(seen.values()) == [(False, True), (False, True), (False, False)]


@pytest.mark.parametrize(
    ("change", "keeps_identity"),
    [(lambda t: t[:2].clone(), True), (lambda t: t.to(torch.int8), True), (lambda t: idioms.Tagged(t, 1), False)],
)
def test_on_tensor_replaces_a_tensor_everywhere(change, keeps_identity):
    model = deferred(idioms.tied_weights)
    before, expected = model.head.weight, change(eager(idioms.tied_weights).head.weight.detach())
    materialize(model, on_tensor=lambda name, tensor: change(tensor) if name == "embed.weight" else None)
    assert model.head.weight is model.embed.weight
    assert (model.head.weight is before) == keeps_identity
    assert torch.equal(model.head.weight, expected)


def test_after_an_error_in_on_tensor_the_rest_can_be_filled():
    model = deferred(network)
    with pytest.raises(TypeError, match=r"must return a tensor or None, but for `0\.bias`"):
        materialize(model, on_tensor=lambda name, tensor: 3 if name == "0.bias" else None)
    assert_same(materialize(model), eager(network))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"init": "fsat"}, ValueError, "Did you mean 'fast'"),
        ({"dtype": torch.int8}, ValueError, "not a float dtype"),
        ({"device": "meta"}, ValueError, "holds data"),
        ({"device": "cuda:99"}, ValueError, "cannot be used"),
        ({"strict": "no"}, TypeError, "True or False"),
        ({"on_tensor": 3}, TypeError, "must be a function"),
        ({"weights": {}}, TypeError, "weights"),
    ],
)
def test_a_bad_argument_changes_nothing(arguments, error, message):
    model = deferred(network)
    with pytest.raises(error, match=message):
        materialize(model, **arguments)
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("function", [materialize, is_on_meta_device])
def test_only_modules_are_accepted(function):
    with pytest.raises(TypeError, match=r"nn\.Module, not Tensor"):
        function(torch.ones(1))


def test_the_report_counts_what_was_filled():
    report = prepared(deferred(idioms.tied_weights)).finish()
    assert (report.init, report.parameters, report.tensors, report.nbytes) == ("exact", 5490, 2, 4 * 5490)
    assert str(report).startswith("MetaInit: 5,490 parameters; filled 2 tensors")
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.tensors = 0


@pytest.mark.parametrize(("delay", "shown"), [(0.0, True), (1000.0, False)])
def test_only_long_work_shows_a_progress_bar(delay, shown, monkeypatch, capsys):
    monkeypatch.setattr(materialization, "PROGRESS_DELAY", delay)
    materialize(deferred(network))
    assert ("Materializing" in capsys.readouterr().err) == shown


@pytest.mark.parametrize("init", ["exact", "fast"])
@pytest.mark.parametrize("build", [idioms.stock_layers, idioms.truncated_normals])
def test_another_random_start_gives_the_other_model(build, init):
    theirs, ours = deferred(build, 1), deferred(build, 2)
    source, plan = prepared(theirs, init=init), prepared(ours, init=init)
    plan.random_start = pickle.loads(pickle.dumps(source.random_start))
    plan.finish()
    source.finish()
    assert_same(ours, theirs)


def test_a_plain_meta_model_is_reset():
    def build():
        return nn.ModuleList([network(), nn.Embedding(9, 3, padding_idx=1), nn.LSTM(3, 3)])

    model = on_meta(build)
    torch.manual_seed(0)
    report = prepared(model).finish()
    assert_same(model, eager(build))
    assert report.reset[0] == "0.0.weight"
    assert "reset_parameters" in str(report)


def test_resetting_keeps_ties_and_spares_tensors_that_have_data():
    attention = on_meta(lambda: nn.MultiheadAttention(8, 2))
    attention.out_proj = nn.Linear(8, 8)  # its parent's reset would zero the bias
    before = copy.deepcopy(attention.out_proj)
    model = materialize(Holder(attention=attention, tied=on_meta(idioms.tied_weights)))
    assert_same(attention.out_proj, before)
    assert attention.in_proj_weight.std() > 0.1
    assert model.tied.head.weight is model.tied.embed.weight


def test_a_plain_meta_tensor_that_nothing_writes_is_an_error():
    class Half(nn.Module):
        def __init__(self):
            super().__init__()
            self.whole, self.partly, self.scaled = (nn.Parameter(torch.ones(4)) for _ in range(3))
            self.register_buffer("forgotten", torch.ones(2), persistent=False)

        def reset_parameters(self):
            self.whole[:2], self.whole[2:], self.partly[:2] = 1, 2, 3
            self.scaled.mul_(2)

    model = on_meta(Half)
    with pytest.raises(MaterializeError, match=r"value: partly, scaled, forgotten\. Build the model under `meta_init"):
        materialize(model)
    assert model.whole.is_meta


def test_the_plain_meta_device_inside_the_context_stays_unrecorded():
    with meta_init():
        model = Holder(table=torch.ones(3, device="meta"))
        assert model.table.is_meta
    with pytest.raises(MaterializeError, match="table"):
        materialize(model)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["stock_layers", "recurrent", "truncated_normals", "tied_weights"])
def test_on_a_gpu(name):
    build = idioms.IDIOMS[name]
    moved = materialize(deferred(build), device="cuda").state_dict()
    torch.testing.assert_close(moved, eager(build).cuda().state_dict(), rtol=0, atol=0)
    with torch.device("cuda"):
        expected, state = eager(build), torch.cuda.get_rng_state()
        model = deferred(build)
    torch.testing.assert_close(materialize(model).state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    last = torch.cuda.device_count() - 1
    first, other = (materialize(deferred(build), device=index, init="fast").cpu().state_dict() for index in (0, last))
    torch.testing.assert_close(first, other, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_gpus_generator_ends_as_in_eager_after_weights_of_any_size(monkeypatch):
    monkeypatch.setattr(tracking, "_CHEAP", 0)
    torch.save(network().state_dict(), "weights.pt")
    with torch.device("cuda"):
        eager(network)
        state, model = torch.cuda.get_rng_state(), deferred(network)
    materialize(model, weights="weights.pt")
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_a_config_that_raises_when_a_field_is_read():
    @dataclasses.dataclass
    class Config:
        width: int = 2

        def __getattribute__(self, name):
            if name == "width":
                raise RuntimeError("It differs between layers.")
            return super().__getattribute__(name)

    with meta_init():
        layer = nn.Linear(2, 2)
        layer.config = Config()
    assert materialize(layer).weight.any()
