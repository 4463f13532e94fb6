"""The checks that keep FSDP1 and ZeRO from training differently from DDP."""

import contextlib
import functools
import inspect
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_forge.common import trees
from lightning_forge.errors import StrategyError
from lightning_forge.strategies import _torch
from lightning_forge.strategies.flat import guard
from lightning_forge.strategies.ranks.lockstep import Event, Kind, Lockstep
from lightning_forge.strategies.ranks.meeting import BACKWARD_PASS, MeetingMixin


class FlatMixin(MeetingMixin):
    """For a strategy whose engine needs all ranks to do the same, and its weights to be left alone."""

    _engine: str
    _leaves: dict[int, int]

    def _refuse(self, problem: str, way_out: str = "") -> StrategyError:
        return guard.refusal(self._engine, problem, way_out)

    def _start_checking(self, trainer: pl.Trainer, gathered: dict[str, nn.Module], leaves: Iterable[Tensor]) -> None:
        """Call this at the end of `setup`.

        Args:
            gathered: The modules whose call is a collective, by name.
            leaves: The tensors that collect gradients, in an order that all ranks share.
        """
        self._start_meeting(trainer, Lockstep([list(range(self.world_size))], self.root_device))
        self._leaves = {id(leaf): index for index, leaf in enumerate(leaves)}
        for index, (name, layer) in enumerate(gathered.items()):
            event = Event(Kind.JOINT, BACKWARD_PASS.number + 1 + index, f"calling `{name or 'the model'}`")
            before = functools.partial(self._before_call, event)
            self._until_teardown.enter_context(layer.register_forward_pre_hook(before, prepend=True))
            self._until_teardown.enter_context(layer.register_forward_hook(self._after_call, prepend=True))

    @_torch.untraced
    def _before_call(self, event: Event, *_: object) -> None:
        assert self._lockstep is not None
        self._lockstep.meet(event)

    @_torch.untraced
    def _after_call(self, layer: nn.Module, args: Any, output: Any) -> None:
        for _, value in trees.tensors(output) if torch.is_grad_enabled() else ():
            if value.grad_fn is not None:
                value.grad_fn.register_prehook(functools.partial(self._before_gradient, itertools.count()))

    def _before_gradient(self, passes: Iterator[int], *_: object) -> None:
        if torch.is_grad_enabled():
            raise self._refuse("a gradient cannot be differentiated again (`create_graph=True`)")

    def _check_graph(self, loss: Tensor) -> None:
        """Raise unless the loss depends on the same leaves on every rank, and gives them gradients in one order."""
        assert self._lockstep is not None
        if self._lockstep.group is None:
            return
        used = [self._leaves[id(leaf)] for leaf in _torch.leaves_by_first_use(loss) if id(leaf) in self._leaves]
        self._lockstep.meet(BACKWARD_PASS)
        if not self._lockstep.agree(zlib.crc32(str(used).encode())):
            raise self._refuse(
                "every rank must use the same layers in the same order, and these use different heads or experts"
            )

    def _check_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            if _depends_on_shapes(optimizer, self.root_device):
                problem = f"`{type(optimizer).__name__}` would get flat pieces of the weights, and needs whole ones"
                raise self._refuse(problem, "Choose an optimizer that treats each number by itself, such as AdamW.")


def checksum(tensors: Sequence[Tensor]) -> Tensor:
    """Return a number for each tensor that changes when the tensor does, without waiting for its device."""
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return torch.stack([each.detach().view(bits[each.element_size()]).sum() for each in tensors])


def _depends_on_shapes(optimizer: Optimizer, device: torch.device) -> bool:
    """Try a new optimizer of this class on a matrix and on its pieces. One that cannot be made anew is trusted."""
    cls: Any = type(optimizer)
    options = {key: value for key, value in optimizer.defaults.items() if key in inspect.signature(cls).parameters}
    start = torch.linspace(-1, 2, 12, device=device)

    def trained(pieces: Iterable[Tensor]) -> Tensor:
        weights = [nn.Parameter(piece.clone()) for piece in pieces]
        trial = cls(weights, **options | {"lr": 0.1})
        for _ in range(2):
            for weight in weights:
                weight.grad = (5 * weight.detach()).sin()
            trial.step()
        return torch.cat([weight.detach().flatten() for weight in weights])

    with torch.random.fork_rng([device] if device.type == "cuda" else []), contextlib.suppress(Exception):
        whole = trained([start.view(3, 4)])
        try:
            return not torch.allclose(whole, trained(start.split([5, 7])), atol=1e-4)
        except (ValueError, RuntimeError):  # it asks for matrices
            return True
    return False
