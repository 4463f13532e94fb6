import pytest
import torch

from lightning_forge.meta import materialize, meta_init
from tests.meta.idioms import IDIOMS, STAY_DEFERRED
from tests.meta.oracle import assert_as_eager, assert_same, deferred, draws_made, eager, layout_of, tensors_of

pytestmark = pytest.mark.filterwarnings(
    "ignore:`torch.nn.utils.weight_norm` is deprecated",
    "ignore:__array_wrap__ must accept context",
    "ignore:Sparse invariant checks are implicitly disabled",
    "ignore:torch.ao.quantization is deprecated",
    "ignore:torch.quantize_per_tensor, torch.quantize_per_channel and other",
)


@pytest.mark.parametrize("name", IDIOMS)
def test_exact_equals_eager(name):
    assert_as_eager(IDIOMS[name])


@pytest.mark.parametrize("name", IDIOMS)
def test_exact_equals_eager_under_a_default_device(name):
    """Lightning calls `configure_model` under one."""
    with torch.device("cpu"):
        assert_as_eager(IDIOMS[name])


@pytest.mark.parametrize("name", STAY_DEFERRED)
def test_no_parameter_has_data_after_recording(name):
    assert [key for key, value in deferred(IDIOMS[name]).named_parameters() if not value.is_meta] == []


@pytest.mark.parametrize("name", ["stock_layers", "every_initializer", "truncated_normals", "deep_copies", "converted"])
def test_recording_draws_nothing(name, monkeypatch):
    sizes = draws_made(monkeypatch)
    with meta_init():
        IDIOMS[name]()
        assert sizes == []


def test_values_that_are_overwritten_are_never_drawn(monkeypatch):
    sizes = draws_made(monkeypatch)
    assert_as_eager(IDIOMS["tied_weights"])
    assert sorted(sizes) == [90, 5400]


@pytest.mark.parametrize("name", IDIOMS)
def test_fast_is_reproducible_and_finite_with_eagers_layout(name):
    build = IDIOMS[name]
    torch.use_deterministic_algorithms(True, warn_only=True)
    model = materialize(deferred(build), init="fast")
    assert_same(model, materialize(deferred(build), init="fast"))
    assert layout_of(model) == layout_of(eager(build))
    for path, tensor in tensors_of(model):
        if tensor.dtype == torch.float32 and tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor):
            assert tensor.isfinite().all(), path


@pytest.mark.parametrize("name", ["stock_layers", "tied_weights", "converted", "rotary_tables", "recurrent"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_dtype_equals_converting_afterwards(name, dtype):
    assert_same(materialize(deferred(IDIOMS[name]), dtype=dtype), eager(IDIOMS[name]).to(dtype))
