"""What a materialization did."""

import dataclasses

from lightning_forge.common.names import listing
from lightning_forge.errors import without_secrets


@dataclasses.dataclass(frozen=True)
class MetaInitReport:
    """What was materialized, and how.

    Attributes:
        init: "exact" or "fast".
        parameters: The number of parameters in the whole model.
        tensors: The number of tensors that were materialized.
        nbytes: The memory that they take in this process.
        seconds: The time spent materializing them.
        weights: The checkpoint that was read, if any.
        loaded: The number of its entries that were used.
        missing: The model's keys that it lacks, whose tensors were initialized instead.
        unexpected: Its keys that the model lacks.
        reset: The tensors that had no recording and got their values from `reset_parameters`.
        renamed: How the checkpoint's keys were renamed to fit the model, if they were.
        base_weights: On a resume, the `weights` that gave what the run's checkpoint lacks.
    """

    init: str
    parameters: int
    tensors: int
    nbytes: int
    seconds: float
    weights: str | None = None
    loaded: int = 0
    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    reset: tuple[str, ...] = ()
    renamed: str | None = None
    base_weights: str | None = None

    def __str__(self) -> str:
        if not self.tensors and not self.loaded:
            return f"MetaInit: {self.parameters:,} parameters; nothing was deferred"
        source = f"from {without_secrets(self.weights)}" if self.weights else f"with init={self.init!r}"
        lines = [
            f"MetaInit: {self.parameters:,} parameters; filled {self.tensors:,} tensors "
            f"({self.nbytes / (1 << 20):,.1f} MiB) {source} in {self.seconds:.1f} s"
        ]
        notes = {
            "keys were read": (self.renamed,) if self.renamed else (),
            "what the checkpoint lacks was read from": (without_secrets(self.base_weights),)
            if self.base_weights
            else (),
            f"not in the checkpoint, so initialized with init={self.init!r}": self.missing,
            "in the checkpoint but not in the model": self.unexpected,
            "not recorded, so initialized by reset_parameters": self.reset,
        }
        return "\n".join(lines + [f"  {note}: {listing(names, 5)}" for note, names in notes.items() if names])
