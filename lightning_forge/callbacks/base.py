"""What the three callbacks share."""

import uuid
from typing import TYPE_CHECKING, Any, Self

import lightning.pytorch as pl
import pytorch_lightning

from lightning_forge.callbacks import relay
from lightning_forge.common.console import print_line

if TYPE_CHECKING:
    _EitherCallback = pl.Callback
else:

    class _EitherCallback(pl.Callback, pytorch_lightning.Callback):
        """A callback for the Trainer and the CLI of both Lightning namespaces."""


class ForgeCallback(_EitherCallback):
    """A callback whose reports reach the process that started a `ddp_spawn` or `ddp_fork` run."""

    _address: str

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._address = uuid.uuid4().hex
        relay.register(self._address, self)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy in the same process gets its own address. One in a spawned worker answers to the original's.
        own = {"_address": self._address} if relay.is_registered(state["_address"]) else {}
        self.__dict__.update(state | own)

    def _send_to_parent(self, trainer: pl.Trainer, *attributes: str) -> None:
        """Have these attributes, as they are when the run ends, set on the parent process's callback."""
        relay.send_at_exit(trainer.strategy, self._address, self, attributes)

    @staticmethod
    def _print(trainer: pl.Trainer, report: object) -> None:
        if trainer.is_global_zero:
            print_line(str(report))
