"""Comparing a deferred construction with the eager one. This walks objects by itself, not as the package does."""

import dataclasses
import functools
import random
import types

import numpy as np
import torch
from torch import Tensor, nn

from lightning_forge.meta import InitSettings, is_on_meta_device, materialize, meta_init, prepare
from lightning_forge.meta.rng.sampler import RandomSampler


class Holder(nn.Module):
    """A module with the given attributes."""

    def __init__(self, **attributes):
        super().__init__()
        for name, value in attributes.items():
            setattr(self, name, value)


def seed(value=0):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def deferred(build, value=0):
    seed(value)
    with meta_init():
        return build()


def eager(build, value=0):
    seed(value)
    return build()


def prepared(module, **settings):
    return prepare(module, InitSettings(**settings))


def draws_made(monkeypatch):
    """A list that gets the size of each draw that is replayed from now on."""
    sizes, draw_part, run = [], RandomSampler.draw_part, RandomSampler.run

    def noting_run(self, call, *args):
        if not self.can_draw_part(call):
            sizes.append(call.outputs[0].layout.numel)
        return run(self, call, *args)

    monkeypatch.setattr(RandomSampler, "draw_part", lambda *args: sizes.append(args[-1].numel()) or draw_part(*args))
    monkeypatch.setattr(RandomSampler, "run", noting_run)
    return sizes


def tensors_of(value, name="", seen=None):
    """Yield the path and the tensor for every way to reach a tensor."""
    seen = {} if seen is None else seen
    if isinstance(value, Tensor) and not hasattr(value, "__tensor_flatten__"):  # a wrapper has no data of its own
        yield name, value
    if id(value) in seen:
        return
    seen[id(value)] = value
    if isinstance(value, dict):
        parts = [(key if isinstance(key, str) else place, item) for place, (key, item) in enumerate(value.items())]
    elif isinstance(value, list | tuple):
        parts = enumerate(value)
    elif isinstance(value, types.FunctionType):
        parts = enumerate([*(cell.cell_contents for cell in value.__closure__ or ()), value.__defaults__])
    elif isinstance(value, functools.partial):
        parts = enumerate([value.args, value.keywords])
    elif isinstance(value, nn.Module | Tensor | types.SimpleNamespace):
        parts = vars(value).items()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = (getattr(value, "__dict__", None) or {key: getattr(value, key) for key in value.__slots__}).items()
    else:
        parts = []
    for key, part in parts:
        yield from tensors_of(part, f"{name}.{key}", seen)


def layout_of(module):
    """All but the values: each tensor's kind and geometry, and which others it is or shares memory with."""
    objects, storages, layout = {}, {}, {}
    for name, tensor in tensors_of(module):
        facts = [type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, objects.setdefault(id(tensor), name)]
        if not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided:
            facts += [tensor.shape, tensor.stride(), tensor.storage_offset()]
            facts.append(tensor.numel() and storages.setdefault(tensor.untyped_storage().data_ptr(), name))
        layout[name] = facts
    return layout


def bits(tensor):
    plain = tensor.detach().as_subclass(Tensor) if tensor.layout == torch.strided else tensor.detach().to_dense()
    plain = plain.int_repr() if plain.is_quantized else plain.resolve_conj().resolve_neg()
    return torch.empty(plain.numel(), dtype=plain.dtype).copy_(plain.reshape(-1).cpu()).view(torch.uint8)


def assert_same(actual, expected):
    ours, theirs = layout_of(actual), layout_of(expected)
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    for name in theirs:
        assert ours[name] == theirs[name], (name, ours[name], theirs[name])
    pairs = zip(tensors_of(actual), tensors_of(expected), strict=True)
    wrong = [name for (name, a), (_, b) in pairs if not nn.parameter.is_lazy(b) and not torch.equal(bits(a), bits(b))]
    assert not wrong, f"values differ: {wrong[:8]}"


def assert_as_eager(build):
    """The model, and the generator afterwards, are eager's. Memory that nothing wrote holds NaN on both sides."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    expected, state = eager(build), torch.get_rng_state()
    model = materialize(deferred(build))
    assert not is_on_meta_device(model)
    assert_same(model, expected)
    assert torch.equal(torch.get_rng_state(), state), "the generator's state differs"
    return model
