"""The private APIs in `exporter._torch` still do what the exporter relies on."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.onnx._internal.exporter._registration import ONNXRegistry

from lightning_forge.exporter import _torch
from lightning_forge.exporter.torchscript._torch import reads_input_values
from tests.exporter.models import module_of, rows


def trace(model, *args):
    shapes = [dict.fromkeys(range(each.ndim), Dim.AUTO) for each in args]
    return torch.export.export(model, args, dynamic_shapes=shapes)


def test_a_detached_lightning_module_logs_nothing_and_needs_no_trainer():
    model = pl.LightningModule()
    _torch.detach_from_trainer(model)
    model.log("loss", 1.0)
    assert model.trainer is None


def test_fake_tensors_have_no_values():
    with _torch.fake_mode():
        x = torch.empty(1 << 40)
        with pytest.raises(RuntimeError) as caught:
            bool(x.sum() > 0)
    assert (_torch.is_fake(x), _torch.is_fake(rows()), _torch.is_data_dependent(caught.value)) == (
        True,
        False,
        True,
    )


def test_guards_are_recorded_and_can_be_forgotten():
    symbols, guards = [], _torch.Guards()

    def forward(self, x):
        symbols.append(_torch.symbol(x.shape[0]))
        guards.follow([x])
        return self.net(x) if x.shape[0] < 9 else x

    program = trace(module_of(forward), rows())
    (symbol,), (branch, *inner) = symbols, guards.read()
    assert (_torch.as_python(branch.condition)[0], branch.is_branch) == (f"{symbol} < 9", True)
    assert not branch.fixes(symbol)
    assert inner
    assert not any(guard.is_branch for guard in inner)
    _torch.forget_conditions(program)
    assert program.module()(rows(20)).shape == (20, 3)


def test_a_guard_that_was_not_observed_counts_as_a_branch():
    program, guards = trace(module_of(lambda self, x: x * 2 if x.shape[0] < 9 else x), rows()), _torch.Guards()
    guards.follow(node.meta["val"] for node in program.graph.find_nodes(op="placeholder"))
    assert [guard.is_branch for guard in guards.read() if "< 9" in str(guard.condition)] == [True]


def test_frozen_backend_flags_can_be_set(monkeypatch):
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", False)
    with pytest.raises(RuntimeError, match="not allowed"):
        torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark
    with _torch.backend_flags_unfrozen():
        assert not torch.backends.flags_frozen()


def test_the_onnx_registry_is_built_once_for_each_opset():
    with _torch.one_onnx_registry():
        first, again, other = (ONNXRegistry().from_torchlib(opset_version=each) for each in (20, 20, 18))
    assert first is again is not other


def test_an_exporter_that_does_not_ask_for_our_operators_is_refused():
    with pytest.raises(RuntimeError, match="no way to correct"), _torch.onnx_decompositions(lambda *tables: {}):
        pass


def test_a_value_serves_as_a_size():
    model = module_of(lambda self, x, n: x.index_select(0, torch.arange(_torch.as_size(n, x.shape[0]))))
    assert len(trace(model, rows(), torch.tensor(2)).module()(rows(), torch.tensor(3))) == 3


@pytest.mark.filterwarnings("ignore:The tensor attributes .*_flat_weights")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.heavy
def test_recurrent_layers_keep_their_length_free_and_their_kernels_come_back(kind):
    model, x = kind(6, 2, batch_first=True), torch.randn(2, 5, 6)
    expected = model(x)
    with _torch.any_size():
        program = trace(model, x)
    assert program.module()(torch.randn(3, 7, 6))[0].shape == (3, 7, 2)
    torch.testing.assert_close(torch.export.export(model, (x,)).run_decompositions().module()(x)[0], expected[0])


def test_a_transformer_s_mask_is_not_read():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 1, 4), 1, enable_nested_tensor=False).eval()
    x, mask = torch.randn(3, 2, 6), torch.randn(3, 3)
    with _torch.masks_taken_as_given():
        program = torch.export.export(layers, (x, mask))
    torch.testing.assert_close(program.module()(x, mask), layers(x, mask))


def test_a_trace_tells_values_from_sizes_and_weights():
    seen = []

    def forward(self, x):
        seen.extend(map(reads_input_values, [x.sum(), x.shape[0] > 2, self.net.bias.sum()]))
        return self.net(x)

    torch.jit.trace(module_of(forward), rows(), check_trace=False)
    assert seen == [(True, False), (False, True), (False, False)]
