"""What every strategy of ours does to stay in step, and to treat buffers as DDP does."""

import contextlib
import functools
import zlib
from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
import torch
from torch.distributed.tensor import DTensor

from lightning_forge.common.edits import applied
from lightning_forge.strategies import _lightning
from lightning_forge.strategies.ranks import replication
from lightning_forge.strategies.ranks.lockstep import Event, Kind, Lockstep

_WAITING = Event(Kind.JOINT, 0, "waiting for the others")
_STARTING = Event(Kind.JOINT, 1, "starting a step")
BACKWARD_PASS = Event(Kind.JOINT, 2, "running a backward pass")


class MeetingMixin(_lightning.Parallel):
    """Has the ranks meet wherever Lightning makes one wait for the others, who may still be running the model."""

    _lockstep: Lockstep | None = None
    _shares_buffers = _is_accumulating = False

    @functools.cached_property
    def _until_teardown(self) -> contextlib.ExitStack:
        return contextlib.ExitStack()

    def _start_meeting(self, trainer: pl.Trainer, lockstep: Lockstep) -> None:
        """Call this at the end of `setup`."""
        self._lockstep, self._shares_buffers = lockstep, trainer.state.fn == "fit"
        self._until_teardown.callback(_lightning.before_sigterm_check(trainer, self._meet).uninstall)

    def teardown(self) -> None:
        self._until_teardown.close()
        super().teardown()

    def _meet(self) -> None:
        if self._lockstep is not None:
            self._lockstep.meet(_WAITING)

    on_train_end = on_validation_end = on_test_end = on_predict_end = _meet

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._meet()
        super().barrier(*args, **kwargs)  # type: ignore[safe-super]

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        self._meet()
        return super().broadcast(*args, **kwargs)  # type: ignore[safe-super]

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        self._meet()
        return super().reduce(tensor, *args, **kwargs)  # type: ignore[safe-super]

    def all_gather(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._meet()
        return super().all_gather(*args, **kwargs)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with super().block_backward_sync(), applied([(vars(self), "_is_accumulating", True)]):
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self.lightning_module is not None
        # DDP shares the buffers before a step if the one before has averaged its gradients in the usual way.
        self._share_buffers(next_time=self.lightning_module.automatic_optimization and not self._is_accumulating)
        return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        self._share_buffers(next_time=False)
        return super().validation_step(*args, **kwargs)

    def _share_buffers(self, *, next_time: bool) -> None:
        is_due, self._shares_buffers = self._shares_buffers, next_time
        if not is_due or self._lockstep is None or self._lockstep.group is None or self.lightning_module is None:
            return
        buffers = [each for each in self.lightning_module.buffers() if each.device == self.root_device]
        buffers = [each for each in buffers if not isinstance(each, DTensor) and not each.is_sparse]
        self._lockstep.meet(_STARTING)
        # A cache may have grown with this rank's data.
        if self._lockstep.agree(zlib.crc32(str([(each.shape, each.dtype) for each in buffers]).encode())):
            replication.broadcast(buffers, self._lockstep.group)
