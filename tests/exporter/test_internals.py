"""The private APIs in `exporter.internals` still do what the exporter relies on."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.onnx._internal.exporter._registration import ONNXRegistry

from lightning_forge.exporter import internals
from tests.exporter.models import module_of, rows


def trace(model, *args):
    shapes = [dict.fromkeys(range(each.ndim), Dim.AUTO) for each in args]
    return torch.export.export(model, args, dynamic_shapes=shapes)


def test_writes_are_counted():
    x = rows()
    before = internals.writes(x)
    assert internals.writes(x.add_(1)) == before + 1


def test_a_detached_lightning_module_logs_nothing_and_needs_no_trainer():
    model = pl.LightningModule()
    internals.detach_from_trainer(model)
    model.log("loss", 1.0)
    assert model.trainer is None


def test_fake_tensors_have_no_values():
    with internals.fake_mode():
        x = torch.empty(1 << 40)
        with pytest.raises(RuntimeError) as caught:
            bool(x.sum() > 0)
    assert (internals.is_fake(x), internals.is_fake(rows()), internals.is_data_dependent(caught.value)) == (
        True,
        False,
        True,
    )


def test_guards_are_recorded_and_can_be_forgotten():
    seen = []

    def forward(self, x):
        seen.extend([internals.symbol(x.shape[0]), internals.record_guards([x])])
        return self.net(x) if x.shape[0] < 9 else x

    program = trace(module_of(forward), rows())
    symbol, (branch, *inner) = seen
    assert (internals.as_python(branch.condition)[0], branch.is_branch) == (f"{symbol} < 9", True)
    assert not branch.fixes(symbol)
    assert inner
    assert not any(guard.is_branch for guard in inner)
    internals.forget_conditions(program)
    assert program.module()(rows(20)).shape == (20, 3)


def test_the_onnx_registry_is_built_once_for_each_opset():
    with internals.one_onnx_registry():
        first, again, other = (ONNXRegistry().from_torchlib(opset_version=each) for each in (20, 20, 18))
    assert first is again is not other


def test_a_value_serves_as_a_size():
    model = module_of(lambda self, x, n: x.index_select(0, torch.arange(internals.as_size(n, x.shape[0]))))
    assert len(trace(model, rows(), torch.tensor(2)).module()(rows(), torch.tensor(3))) == 3


@pytest.mark.filterwarnings("ignore:The tensor attributes .*_flat_weights")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_keep_their_length_free_and_their_kernels_come_back(kind):
    model, x = kind(6, 2, batch_first=True), torch.randn(2, 5, 6)
    expected = model(x)
    with internals.any_size():
        program = trace(model, x)
    assert program.module()(torch.randn(3, 7, 6))[0].shape == (3, 7, 2)
    torch.testing.assert_close(torch.export.export(model, (x,)).run_decompositions().module()(x)[0], expected[0])


def test_a_transformer_s_mask_is_not_read():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 1, 4), 1, enable_nested_tensor=False).eval()
    x, mask = torch.randn(3, 2, 6), torch.randn(3, 3)
    with internals.masks_taken_as_given():
        program = torch.export.export(layers, (x, mask))
    torch.testing.assert_close(program.module()(x, mask), layers(x, mask))


def test_a_trace_tells_values_from_sizes_and_weights():
    seen = []

    def forward(self, x):
        seen.extend(map(internals.reads_input_values, [x.sum(), x.shape[0] > 2, self.net.bias.sum()]))
        return self.net(x)

    torch.jit.trace(module_of(forward), rows(), check_trace=False)
    assert seen == [(True, False), (False, True), (False, False)]
