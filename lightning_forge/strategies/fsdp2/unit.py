"""A unit: weights that FSDP2 gathers together for as long as one of their layers runs.

FSDP2 would put other parameters on the layers, one for the shard and one for the gathered copy. Here a layer keeps the
parameter that it was built with, so that lists, marks and hooks go on applying to it. While the unit runs, that
parameter has the gathered data and collects this rank's gradient. At any other time it stands for the shard.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_forge.common import trees
from lightning_forge.common._torch import write_count
from lightning_forge.strategies.fsdp2 import _torch, tensor
from lightning_forge.strategies.ranks.lockstep import Event, Kind, Lockstep

Place = tuple[nn.Module, str]
# The numbers of `SERVED` events: a weight or a gradient below `BACKWARD`, and a unit counted from either of these.
BACKWARD, FORWARD = 1 << 30, 3 << 30


class UnitOwner(Protocol):
    """What a unit needs of the model that it belongs to."""

    lockstep: Lockstep
    keeps_for_backward: bool

    def before_gathering(self, unit: "Unit") -> None:
        """Prepare for a unit's all-gather."""

    def after_forward(self, unit: "Unit") -> None:
        """Learn that a unit's shards have been written back."""

    def expect_gradients(self) -> None:
        """Learn that this backward pass makes gradients."""


class Weight:
    """One parameter of a unit. A tensor subclass, such as that of tensor parallelism, is left to FSDP2 to replace."""

    def __init__(self, slot: _torch.Slot, original: Tensor | None, places: Sequence[Place]) -> None:
        self.slot, self._places, self._original = slot, places, original
        self.parameter = slot.sharded if original is None else original
        if original is not None:
            original.grad = None
            original.requires_grad_(False)
            self._data = slot.gather_into(original)
            # Whatever gets around `__torch_function__` must not read freed memory, or compute something plausible.
            self._absent = self._data.new_full((), math.nan if original.is_floating_point() else 0)
            original.data = self._absent = self._absent.expand(self._data.shape)
            original.requires_grad_(slot.sharded.requires_grad)
        for owner, name in places:
            _torch.put_parameter(owner, name, self.parameter)
        slot.on_switch(self._show)

    def _show(self, parameter: Tensor) -> None:
        if self._original is None:
            for owner, name in self._places:
                _torch.put_parameter(owner, name, parameter)
        else:
            tensor.uncover(self._original)
            self._original.data = self._data if parameter is self._original else self._absent
            if parameter is not self._original:
                tensor.cover(self._original)

    def write_back(self) -> None:
        """Give the shard what has been written to the gathered weight. A write to `.data` leaves no other trace."""
        gathered, shard = self.slot.gathered, _torch.shard_of(self.slot.sharded).data
        if gathered is None or _torch.is_wrapper(shard):
            return
        rows = self.slot.own_rows(gathered)
        if rows.dtype == shard.dtype:
            shard.copy_(rows)
        else:
            torch.where(rows != shard.to(rows.dtype), rows.to(shard.dtype), shard, out=shard)
        if gathered is self._original and not _torch.shares_memory(gathered, self._data):
            self._data.copy_(gathered.data)
            gathered.data = self._data

    @property
    def has_gradient(self) -> bool:
        """Whether this rank has a gradient that is still to be averaged."""
        return self.slot.gathered is not None and self.slot.gathered.grad is not None

    def submit_gradient(self) -> None:
        """Hand in that gradient, or zeros."""
        gathered = self.slot.gathered
        assert gathered is not None
        self.slot.sharded.requires_grad_()
        self.slot.submit(gathered)


class Unit(_torch.Group):
    """The weights of `holder`, to which `fully_shard` has been applied.

    Attributes:
        wanted: For each weight, whether some rank has a gradient to average now. None if the ranks have not agreed.
    """

    def __init__(self, model: UnitOwner, number: int, name: str, holder: nn.Module) -> None:
        super().__init__(holder)
        self._model, self.number, self.name = model, number, name
        self.weights: list[Weight] = []
        self.wanted: list[int] | None = None
        self._is_kept = self._has_higher_order = self._is_served = False
        self._versions: list[int] = []

    def run_around(self, layer: nn.Module) -> None:
        """Gather the weights for each call of `layer`."""
        layer.register_forward_pre_hook(_Hook(self.enter), prepend=True, with_kwargs=True)
        layer.register_forward_hook(_Hook(self.leave))

    def pre_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.is_gathered and not _torch.is_in_backward():  # the shards may have changed
            super().reshard()
        return super().pre_forward(module, args, kwargs)

    def unshard(self, async_op: bool = False) -> None:
        if self.is_gathered:
            self._each(tensor.uncover)
        elif not self.is_gathering:
            if not self._is_served:
                self._model.lockstep.meet(Event(Kind.SERVED, self._turn(), f"calling `{self.name}`"))
            self._model.before_gathering(self)
            with _torch.without_subclasses():
                for weight in self.weights:
                    weight.slot.sharded.requires_grad_(weight.parameter.requires_grad)
                super().unshard(async_op)
            self._versions = self._current_versions()

    def _turn(self) -> int:
        """Ranks that have parted meet again soonest if the one that is behind goes first."""
        return BACKWARD + self.number if _torch.is_in_backward() else FORWARD - self.number

    def serve(self) -> None:
        """Take part in an all-gather that other ranks need, and be as before."""
        self._is_served = True
        with self.aside():
            was_gathered = self.is_gathered or self.is_gathering
            was_open = self.is_gathered and not tensor.is_sharded(self.weights[0].parameter)
            self.wait()
            super().reshard()
            self.unshard()
            self.wait()
            if not was_gathered:
                super().reshard()
            elif not was_open:
                self._each(tensor.cover)
        self._is_served = False

    def post_forward(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.is_gathered:
            with _torch.without_subclasses():
                output = self._without_views_of_weights(output)
            self._write_back()
        self._is_kept = self._model.keeps_for_backward and torch.is_grad_enabled()
        return super().post_forward(module, args, output)

    def _without_views_of_weights(self, output: Any) -> Any:
        """A table of positions may return some of its rows, whose memory is about to be freed."""
        gathered = [_torch.shard_of(each.slot.gathered) for each in self.weights if each.slot.gathered is not None]

        def is_view(value: Tensor) -> bool:
            return any(_torch.shares_memory(value, each) for each in gathered)

        if not any(map(is_view, _tensors_in(output))):
            return output
        return _torch.map_outputs(lambda value: value.clone() if is_view(value) else value, output)

    def _write_back(self) -> None:
        with _torch.without_subclasses(), torch.no_grad():
            for weight in self.weights:
                weight.write_back()
        self._versions = self._current_versions()
        self._model.after_forward(self)

    def _current_versions(self) -> list[int]:
        with _torch.without_subclasses():
            return [0 if each.slot.gathered is None else write_count(each.slot.gathered) for each in self.weights]

    def watch_outputs(self, output: Any) -> Any:
        # Writing to a view, as `ReLU(inplace=True)` does after a `Linear`, drops its hooks but not those of its base.
        for value in _tensors_in(output) if torch.is_grad_enabled() else ():
            for each in (value, _torch.view_base(value)):
                if each is not None and each.grad_fn is not None:
                    each.register_hook(self.pre_backward)
        return output

    def reshard(self) -> None:
        if self._is_kept or self._has_higher_order:
            self._each(tensor.cover)
        else:
            super().reshard()

    def post_backward(self, *unused: Any) -> None:
        self._is_kept = False
        # The graph of a gradient refers to the gathered weights, and nothing announces its backward pass.
        self._has_higher_order |= self.is_gathered and torch.is_grad_enabled()
        if self.is_gathered and self._versions != self._current_versions():
            self._write_back()
        wanted, self.wanted = self.wanted, None
        if wanted is None and any(flags := self.gradient_flags()):
            self._model.expect_gradients()
            wanted = self._model.lockstep.meet(Event(Kind.OPTIONAL, self.number + 1, "averaging gradients"), flags)
        if wanted is None or not any(wanted):  # what is left is averaged when the backward pass ends
            self.leave_backward()
            return
        with _torch.without_subclasses():
            for weight, is_wanted in zip(self.weights, wanted, strict=True):
                if is_wanted:
                    weight.submit_gradient()
            super().post_backward()

    def gradient_flags(self) -> list[int]:
        """Return for each weight whether this rank has a gradient that is still to be averaged."""
        with _torch.without_subclasses():
            return [int(weight.has_gradient) for weight in self.weights]

    def release(self) -> None:
        """Free the gathered weights, whatever they were kept for."""
        self._is_kept = self._has_higher_order = False
        self.set_idle()
        self.wait()
        super().reshard()

    def _each(self, function: Callable[[Tensor], None]) -> None:
        for weight in self.weights:
            function(weight.parameter)


def _tensors_in(output: Any) -> list[Tensor]:
    return [each for _, each in trees.tensors(output)]


class _Hook:
    """A hook that does nothing on a copy of its layer, which has whole weights."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    @_torch.untraced
    def __call__(self, *args: Any) -> Any:
        return None if self._function is None else self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()
