import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn

from lightning_forge import ForgeWarning, MaterializeError, is_meta_init, is_on_meta_device, materialize, meta_init
from lightning_forge.meta.rng import tracking
from tests.meta.idioms import tied_weights
from tests.meta.oracle import Holder, assert_as_eager, assert_same, deferred, eager, seed


def network():
    return nn.Sequential(nn.Linear(70, 70), nn.BatchNorm1d(70), nn.Linear(70, 5))


def test_it_nests_and_decorates():
    @meta_init()
    def inner():
        assert is_meta_init()
        return nn.Linear(3, 3)

    def build():
        first = inner()
        assert is_meta_init()
        return nn.Sequential(first, inner())

    assert not is_meta_init()
    model = deferred(build)
    assert not is_meta_init()
    assert_same(materialize(model), eager(lambda: nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))))


def test_a_later_block_continues_the_recording():
    def extend(model):
        nn.init.orthogonal_(model[0].weight)
        return model.append(nn.Linear(5, 5)).double()

    model = deferred(network)
    with meta_init():
        extend(model)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert_same(materialize(model), eager(lambda: extend(network())))


def test_an_exception_passes_through_and_restores_everything():
    with pytest.raises(KeyError, match="mine"):
        deferred(lambda: (network(), {}["mine"]))
    assert not is_meta_init()
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert torch.rand(3).sum() > 0


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: torch.empty(3).normal_(0, -1),
        lambda: torch.rand(2, 3) @ torch.rand(2, 3),
        lambda: torch.empty(3).copy_(torch.rand(4)),
        lambda: torch.empty(3, dtype=torch.long).uniform_(),
        lambda: nn.Parameter(torch.rand(3)).zero_(),
        lambda: torch.empty(-1),
    ],
)
def test_a_mistake_raises_while_recording_as_in_eager(mistake):
    with pytest.raises(RuntimeError) as expected:
        mistake()
    with pytest.raises(expected.type):
        deferred(mistake)


@pytest.mark.parametrize(
    "call", [lambda: torch.FloatTensor(torch.rand(3)), lambda: torch.utils.swap_tensors(torch.rand(3), torch.rand(3))]
)
def test_a_call_that_cannot_take_a_deferred_tensor_says_what_to_write(call):
    with pytest.raises((TypeError, RuntimeError), match="Or build this part outside the context"):
        deferred(call)


def test_other_threads_are_not_affected():
    seen = []
    with meta_init():
        thread = threading.Thread(target=lambda: seen.extend([is_meta_init(), torch.ones(3)]))
        thread.start()
        thread.join()
    assert seen[0] is False
    assert seen[1].tolist() == [1, 1, 1]


def test_threads_record_and_fill_side_by_side():
    def build(number, pause):
        generator = torch.Generator().manual_seed(number)
        first = torch.randn(80, 80, generator=generator)
        pause()
        return Holder(first=first, second=torch.rand(9, generator=generator), generator=generator)

    def work(number):
        with meta_init():
            model = build(number, barrier.wait)
        models[number] = materialize(model)

    barrier, models = threading.Barrier(3, timeout=60), {}
    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number in range(3):
        expected = build(number, lambda: None)
        assert_same(models[number], expected)
        assert torch.equal(models[number].generator.get_state(), expected.generator.get_state())


def test_filling_one_model_does_not_disturb_a_recording_in_progress():
    def build():
        first = nn.Linear(9, 9)
        thread = threading.Thread(target=materialize, args=(other,), kwargs={"init": "fast"})
        thread.start()
        thread.join()
        return nn.Sequential(first, nn.Linear(9, 9))

    other = deferred(network, 1)
    assert_same(materialize(deferred(build)), eager(lambda: nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9))))


def test_no_class_is_patched():
    def contents():
        return [dict(vars(owner)) for owner in (nn.Module, nn.Parameter, torch.Tensor, nn.Linear, nn.init)]

    before = contents()
    with meta_init():
        network()
        assert contents() == before


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model(torch.rand(2, 70)),
        lambda model: model[0].weight.sum(),
        lambda model: model[0].bias.tolist(),
        lambda model: model[0].weight.data.zero_(),
        lambda model: nn.init.normal_(model[0].weight),
        lambda model: nn.init.trunc_normal_(model[0].weight),
        lambda model: nn.init.orthogonal_(model[0].weight),
        lambda model: model[1].running_mean.numpy(),
        lambda model: torch.cat([model[0].bias, torch.ones(1)]),
        lambda model: torch.save(model.state_dict(), "file.pt"),
        pickle.dumps,
    ],
)
def test_using_a_tensor_too_early_says_what_to_call(use):
    model = deferred(network)
    with pytest.raises(RuntimeError, match=r"materialize\(module\)"):
        use(model)
    assert_same(materialize(model), eager(network))


def test_loading_a_state_dict_after_the_context_fills_what_it_has():
    model, trained = deferred(network), eager(network, 1)
    model[0].load_state_dict(trained[0].state_dict())
    assert [is_on_meta_device(part) for part in model] == [False, True, True]
    model.load_state_dict(trained.state_dict())
    assert_same(model, trained)


def test_a_model_for_another_process_is_filled():
    assert_same(pickle.loads(ForkingPickler.dumps(deferred(tied_weights))), eager(tied_weights))


def test_what_needs_no_data_works_before_materializing():
    def prepare(model):
        model[0].requires_grad_(False)
        assert list(model.state_dict())[:2] == ["0.weight", "0.bias"]
        assert sum(parameter.numel() for parameter in model.parameters()) == 5465
        return nn.Sequential(model.to("cpu").half(), copy.deepcopy(model).eval())

    model = prepare(deferred(network))
    assert repr(model[1][0].bias) == "<deferred tensor of shape (70,) and torch.float16>"
    assert_same(materialize(model), eager(lambda: prepare(network())))


def test_real_modules_are_left_alone():
    real = network()
    before, address = copy.deepcopy(real), real[0].weight.data_ptr()
    model = deferred(lambda: Holder(real=real, new=nn.Parameter(real[0].weight.detach() + torch.rand(70))))
    assert not is_on_meta_device(real)
    materialize(model, dtype=torch.float64)
    assert_same(real, before)
    assert real[0].weight.data_ptr() == address
    assert model.new.dtype == torch.float64


def test_a_write_to_a_real_tensor_happens_at_once():
    def change(real):
        nn.Linear(9, 9)
        nn.init.normal_(real[0].weight)
        real[2].load_state_dict(nn.Linear(70, 5).state_dict())
        return real

    real, twin = eager(network, 1), eager(network, 1)
    assert_same(deferred(lambda: change(real)), eager(lambda: change(twin)))


def test_draws_before_materializing_are_sound_and_leave_the_weights_alone():
    def run(value):
        model = deferred(network, value)
        drawn = torch.rand(5000)
        return drawn, materialize(model), torch.rand(5000)

    (drawn, model, later), again, other = run(0), run(0), run(1)
    assert_same(model, eager(network))
    assert torch.equal(drawn, again[0])
    assert torch.equal(later, again[2])
    for unrelated in (other[0], later, model[0].weight.detach().flatten()):
        assert torch.corrcoef(torch.stack([drawn[:4900], unrelated[:4900]]))[0, 1].abs() < 0.06
    assert torch.initial_seed() == 0


def test_seeding_before_materializing_is_respected():
    model = deferred(network)
    state = torch.manual_seed(7).get_state()
    materialize(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(model, eager(network))


def test_models_recorded_one_after_another_can_be_filled_in_any_order():
    expected, state = eager(lambda: [network() for _ in range(3)]), torch.get_rng_state()
    seed()
    models = [meta_init()(network)() for _ in range(3)]
    for place in (2, 0, 1):
        assert_same(materialize(models[place]), expected[place])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.heavy
def test_a_generator_forked_around_a_block_goes_on_as_in_eager():
    def build(make):
        first = make()
        with torch.random.fork_rng(devices=[]):
            second = make()
        gc.collect()
        return nn.Sequential(first, second, make())

    assert_same(materialize(eager(lambda: build(meta_init()(network)))), eager(lambda: build(network)))


def test_a_cache_outside_the_model_is_filled_on_first_use():
    cache = {}
    materialize(deferred(lambda: cache.update(table=torch.arange(3) * 2) or network()))
    assert cache["table"].tolist() == [0, 2, 4]


def test_a_network_that_materialize_did_not_reach_is_filled_on_first_use():
    first, second = deferred(lambda: (network(), network()))
    materialize(first)
    expected = eager(lambda: (network(), network()))[1]
    assert torch.equal(second[0](torch.ones(70)), expected[0](torch.ones(70)))
    assert_same(materialize(second), expected)


def test_a_parameter_in_a_plain_list_is_guarded_too():
    class Lists(nn.Module):
        def __init__(self):
            super().__init__()
            self.extra = [nn.Parameter(torch.ones(3))]

    model = deferred(Lists)
    with pytest.raises(MaterializeError, match="materialize"):
        nn.init.trunc_normal_(model.extra[0])
    assert materialize(model).extra[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("is_inside", [False, True])
def test_the_parameters_of_a_deep_copy_are_guarded_too(is_inside):
    model = deferred(lambda: nn.Sequential(nn.Linear(3, 3)))
    twin = deferred(lambda: copy.deepcopy(model)) if is_inside else copy.deepcopy(model)
    with pytest.raises(MaterializeError, match="materialize"):
        nn.init.trunc_normal_(twin[0].weight)
    assert_same(materialize(twin.to("cpu")), materialize(model))


def test_a_write_to_a_parameter_in_a_list_from_outside_any_module_is_noticed():
    def build():
        return Holder(extra=[nn.Parameter(torch.ones(3).add_(1))])

    assert materialize(deferred(build)).extra[0].tolist() == [2, 2, 2]
    nn.init.zeros_((model := deferred(build)).extra[0])
    with pytest.raises(MaterializeError, match="A write to extra is lost"):
        materialize(model)


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_a_gradient_that_would_pass_through_the_constructor_raises(dtype):
    def build():
        layer = nn.Linear(3, 3)
        layer.register_buffer("start", layer.weight.clone())
        layer.constant = layer.weight.detach().clone()
        return layer

    layer = materialize(deferred(build), dtype=dtype)
    (layer.weight - layer.constant).sum().backward()
    with pytest.raises(MaterializeError, match=r"computed from a parameter.*detach"):
        (layer.weight - layer.start).sum().backward()


def test_a_hook_on_an_accumulator_runs_or_raises():
    calls = []

    def build():
        layer = nn.Linear(3, 3)
        layer.node = torch.autograd.graph.get_gradient_edge(layer.weight).node
        layer.node.register_hook(lambda *_: calls.append(layer.weight.grad.sum().item()))
        return layer

    materialize(deferred(build))(torch.ones(3)).sum().backward()
    assert calls == [9]
    with pytest.raises(MaterializeError, match="get_gradient_edge"):
        deferred(lambda: (nn.Linear(3, 3).weight * 1).grad_fn)


def sampled(size):
    return Holder(table=torch.empty(size).exponential_())


@pytest.mark.parametrize("build", [network, lambda: sampled(100)])
def test_draws_between_recording_and_materializing_are_eagers(build, monkeypatch):
    monkeypatch.setattr(tracking, "_CHEAP", 100)
    expected = eager(build), torch.randperm(20), network(), torch.rand(3)
    first, order = deferred(build), torch.randperm(20)
    with meta_init():
        second = network()
    assert_same(materialize(first), expected[0])
    assert_same(materialize(second), expected[2])
    assert torch.equal(order, expected[1])
    assert torch.equal(torch.rand(3), expected[3])


def test_such_draws_after_a_model_too_large_to_follow_are_refused(monkeypatch):
    monkeypatch.setattr(tracking, "_CHEAP", 100)
    model = deferred(lambda: sampled(101))
    torch.randperm(20)
    with pytest.raises(MaterializeError, match=r"random_split.*manual_seed"):
        materialize(model)
    model = deferred(lambda: sampled(101))
    torch.manual_seed(1), torch.randperm(20)
    assert_same(materialize(model), eager(lambda: sampled(101)))


WRITES = {
    "load": lambda layer: layer.load_state_dict({"weight": torch.ones(2, 2)}),
    "init": lambda layer: nn.init.zeros_(layer.weight),
    "data": lambda layer: layer.weight.data.copy_(torch.ones(2, 2)),
}


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
@pytest.mark.parametrize(("write", "is_older"), [*((name, False) for name in WRITES), ("load", True), ("init", True)])
def test_a_write_from_another_thread_is_refused(write, is_older):
    with ThreadPoolExecutor(1) as pool:
        if is_older:
            pool.submit(int).result()
        with meta_init():
            layer = nn.Linear(2, 2, bias=False)
            pool.submit(WRITES[write], layer).result()
            layer.weight.data.mul_(2)
        assert threading.getprofile() is None
        assert not pool.submit(lambda: torch.overrides.has_torch_function([torch.ones(1)])).result()
    with pytest.raises(MaterializeError, match="A write to weight is lost"):
        materialize(layer, init="fast")


def in_a_thread(build):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(build).result()


@pytest.mark.parametrize("is_last", [True, False])
def test_a_layer_built_in_a_worker_thread_is_refused_in_exact_mode(is_last):
    def build():
        layers = [nn.Linear(9, 9), in_a_thread(lambda: nn.Linear(9, 9))]
        return nn.Sequential(*layers, nn.ReLU() if is_last else nn.Linear(9, 9))

    model = deferred(build)
    with pytest.raises(MaterializeError, match="Another thread drew them"):
        materialize(model)
    assert not torch.equal(materialize(model, init="fast")[0].weight, model[1].weight)


def test_threads_that_leave_the_stream_alone_and_restored_states_are_fine():
    def build():
        first = in_a_thread(network)
        second = network()
        in_a_thread(lambda: torch.rand(9, generator=torch.Generator()))
        torch.set_rng_state(saved)
        return nn.Sequential(first, second, network())

    seed()
    torch.rand(5)
    saved = torch.get_rng_state()
    assert_as_eager(build)


def test_a_device_whose_generator_is_not_followed_is_named(monkeypatch):
    monkeypatch.setattr(tracking, "default_generator", lambda device: None)
    with pytest.warns(ForgeWarning, match="cannot follow the random generator of cpu.*does not skip"):
        model = deferred(network)
    assert_same(materialize(model), eager(network))


@pytest.mark.parametrize("fill", [materialize, lambda model: model])
@pytest.mark.heavy
def test_nothing_outlives_the_model(fill):
    model = fill(deferred(network))
    references = [weakref.ref(model[0].weight), weakref.ref(model[0].weight.untyped_storage())]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_conversion_by_swapping_works():
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model = deferred(lambda: network().double())
        with pytest.raises(MaterializeError, match="has no data yet"):
            nn.init.zeros_(model[0].weight)
        with meta_init():
            model.half()
        assert_same(materialize(model), eager(network).double().half())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
