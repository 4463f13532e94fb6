"""Small programs that plain `torch.compile` gets wrong, to confirm on an untested torch that we still get them right.

The corrections recognize things by torch's private names, and after a rename one could match nothing and so do nothing.
A probe takes a function that compiles a module, and returns what must equal eager's result.
"""

import collections
import concurrent.futures
import copy
import functools
import logging
import random
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common.randomness import rewound
from lightning_forge.compiler.method import install
from lightning_forge.compiler.regions import Region
from lightning_forge.compiler.session import CompileSession
from lightning_forge.compiler.settings import CompileSettings

Compiler = Callable[[nn.Module], Any]
Probe = Callable[[Compiler], object]


class _Scales(nn.Module):
    def __init__(self, body: Callable[[Any, Tensor], Any]) -> None:
        super().__init__()
        self.first, self.second = nn.Parameter(_values()), nn.Parameter(_values())
        self.bank, self.body = nn.Buffer(_values()), body

    def forward(self, x: Tensor) -> Any:
        return self.body(self, x)


def _values() -> Tensor:
    return torch.arange(1.0, 4.0, device="cpu")


def double_backward(compiled: Compiler) -> object:
    """A gradient penalty."""
    model, x = _Scales(lambda self, x: (x * self.first).sin()), _values().requires_grad_()
    (slope,) = torch.autograd.grad(compiled(model)(x).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), model.first)


def unused_output(compiled: Compiler) -> object:
    """An output that the loss leaves out gives no gradient."""
    model = _Scales(lambda self, x: (x * self.first, x * self.second))
    compiled(model)(_values())[0].sum().backward()
    return model.first.grad, model.second.grad


def overwritten_input(compiled: Compiler) -> object:
    """An input that eager does not save is changed before the backward pass."""
    model, x = _Scales(lambda self, x: x.clone() * self.first), _values()
    loss = compiled(model)(x).sum()
    x.data.add_(1)
    return torch.autograd.grad(loss, model.first)


def overwritten_buffer(compiled: Compiler) -> object:
    """A queue is read and then written."""
    model = _Scales(lambda self, x: (self.bank.clone() * self.first, self.bank.data.copy_(x + 1))[0])
    return torch.autograd.grad(compiled(model)(_values()).sum(), model.first)


def cached_tensor(compiled: Compiler) -> object:
    """A function under `lru_cache` runs once."""
    noise = functools.cache(lambda: torch.rand(3, device="cpu"))
    run = compiled(_Scales(lambda self, x: x * noise()))
    return [run(_values()) for _ in range(2)]


def python_generator(compiled: Compiler) -> object:
    """A `random.Random` goes on from where it is."""
    generator = random.Random(0)
    run = compiled(_Scales(lambda self, x: x * generator.random()))
    return [run(_values()) for _ in range(3)]


def python_shuffle(compiled: Compiler) -> object:
    """Each call draws another order."""
    run = compiled(_Scales(lambda self, x: x[random.sample(range(3), 3)]))
    return [run(_values()) for _ in range(4)]


def bounded_history(compiled: Compiler) -> object:
    """A `deque` keeps its `maxlen`."""
    history = collections.deque([_values()], maxlen=2)

    def remember(self: nn.Module, x: Tensor) -> Tensor:
        history.append(x * 2)
        return x + len(history)

    run = compiled(_Scales(remember))
    return [run(_values()) for _ in range(3)], list(history)


def shallow_copy(compiled: Compiler) -> object:
    """A copy runs on its own attributes."""
    twin = copy.copy(compiled(_Scales(lambda self, x: x * 2)))
    vars(twin)["body"] = lambda self, x: x * 3
    return twin(_values())


PROBES = (
    *(double_backward, unused_output, overwritten_input, overwritten_buffer, cached_tensor),
    *(python_generator, python_shuffle, bounded_history, shallow_copy),
)


def matches_eager(probe: Probe, compiled: Compiler) -> bool:
    """Whether a probe gives the same with `compiled` as without."""

    def run(compiler: Compiler) -> object:
        with rewound(), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            random.seed(0)
            return probe(compiler)

    expected = run(lambda module: module)
    try:
        torch.testing.assert_close(run(compiled), expected)
    except Exception:
        logging.getLogger(__name__).debug("A probe differs from eager.", exc_info=True)
        return False
    return True


@functools.cache
def first_failure() -> str | None:
    """Return the name of a probe that this package gets wrong. A new thread has none of the caller's torch modes."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return next((x.__name__ for x in PROBES if not thread.submit(matches_eager, x, _ours).result()), None)


def _ours(module: nn.Module) -> nn.Module:
    install([Region(module, "")], CompileSession(CompileSettings(backend="aot_eager")))
    return module
