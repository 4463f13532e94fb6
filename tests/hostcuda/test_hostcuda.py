"""What the other tests rely on in a CUDA device. These hold on the stand-in and on a real GPU."""

import copy

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.gpu


def test_devices_cannot_be_mixed():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


@pytest.mark.parametrize("sample", [torch.randn_like, nn.functional.dropout])
def test_sampling_uses_the_generator_of_the_device(sample):
    x, cpu_state, state = torch.ones(64, device="cuda"), torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = sample(x), sample(x)
    torch.cuda.set_rng_state(state)
    assert torch.equal(sample(x), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_autocast_applies_to_the_device_alone():
    layer = nn.Linear(2, 2)
    with torch.autocast("cuda", torch.bfloat16):
        assert layer(torch.ones(2)).dtype == torch.float32
        assert layer.cuda()(torch.ones(2, device="cuda")).dtype == torch.bfloat16


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_match_the_cpu(kind):
    on_cpu, x = kind(3, 4), torch.randn(5, 2, 3)
    on_gpu = copy.deepcopy(on_cpu).cuda()
    on_cpu(x)[0].sum().backward()
    on_gpu(x.cuda())[0].sum().backward()
    torch.testing.assert_close(on_gpu.weight_hh_l0.grad.cpu(), on_cpu.weight_hh_l0.grad, rtol=1e-2, atol=1e-2)


def test_tensors_are_saved_and_copied_with_their_device():
    x = torch.randn(3, device="cuda")
    torch.save(x, "x.pt")
    torch.testing.assert_close(torch.load("x.pt", weights_only=True), x)
    torch.testing.assert_close(copy.deepcopy(x), x)


def test_dynamo_traces_forward_and_backward():
    layer, x = nn.Linear(2, 2, device="cuda"), torch.ones(3, 2, device="cuda")
    torch.compile(lambda x: torch.sum(layer(x)), backend="aot_eager", fullgraph=True)(x).backward()
    assert layer.bias.grad.tolist() == [3, 3]
