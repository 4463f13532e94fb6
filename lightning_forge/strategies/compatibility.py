"""What each kind of strategy supports. The checks before step 1 and the manual's table both read this."""

import dataclasses
from typing import Any

from lightning_forge.errors import StrategyError


@dataclasses.dataclass(frozen=True)
class Abilities:
    """One row of the compatibility table.

    Attributes:
        label: The strategies that the row describes.
        meta_init: Whether `MetaInit` works.
        regions: What `Compile` can compile, best first; nothing when it cannot. A list of names counts as "blocks".
        export: Whether `Export` works.
        sharded: Whether a rank holds only a part of the weights.
        plain_backward: Whether gradients can be computed on one rank alone, which whole steps with
            `fullgraph=True` need.
        instead: What to use for a feature that does not work.
    """

    label: str
    meta_init: bool = True
    regions: tuple[str, ...] = ("blocks", "steps")
    export: bool = True
    sharded: bool = True
    plain_backward: bool = False
    instead: str = ""


REPLICATED = Abilities(
    "one device, `ddp`, `ddp_spawn`, `ddp_fork`", regions=("steps", "blocks"), sharded=False, plain_backward=True
)
MODEL_PARALLEL = Abilities("`ModelParallelStrategy`, `forge_fsdp2`")
FORGE_FSDP = Abilities("`forge_fsdp`")
FORGE_ZERO = Abilities("`forge_deepspeed`, ZeRO 0 to 2", regions=("blocks",), sharded=False)
FORGE_ZERO_3 = Abilities(
    "`forge_deepspeed`, ZeRO 3",
    regions=(),
    instead='ZeRO-3 gathers weights in hooks that break every graph. Use `stage=2` or `strategy="forge_fsdp2"`.',
)
STOCK_FSDP = Abilities(
    "stock `fsdp`",
    meta_init=False,
    instead='Use `strategy="forge_fsdp"` or `lightning_forge.ForgeFSDPStrategy`, which takes the same arguments.',
)
STOCK_DEEPSPEED = Abilities(
    "stock `deepspeed`",
    meta_init=False,
    regions=(),
    instead='Use `strategy="forge_deepspeed"` or `lightning_forge.ForgeDeepSpeedStrategy`, with the same arguments.',
)
UNKNOWN = Abilities(
    "XLA, and any other without the mixin",
    meta_init=False,
    regions=(),
    export=False,
    instead='Use "ddp", "forge_fsdp2", "forge_fsdp" or "forge_deepspeed", or mix `ForgeStrategyMixin` into its class.',
)

_ROWS = (REPLICATED, MODEL_PARALLEL, FORGE_FSDP, FORGE_ZERO, FORGE_ZERO_3, STOCK_FSDP, STOCK_DEEPSPEED, UNKNOWN)

# By class name, so that one entry serves both Lightning namespaces.
_STOCK = {
    "SingleDeviceXLAStrategy": UNKNOWN,
    "XLAStrategy": UNKNOWN,
    "DeepSpeedStrategy": STOCK_DEEPSPEED,
    "FSDPStrategy": STOCK_FSDP,
    "ModelParallelStrategy": MODEL_PARALLEL,
    "DDPStrategy": REPLICATED,
    "SingleDeviceStrategy": REPLICATED,
}


def stock_abilities(strategy: Any) -> Abilities:
    """Return the row of the nearest Lightning class that `strategy` inherits from."""
    for cls in type(strategy).__mro__:
        if cls.__module__.startswith(("lightning.pytorch.", "pytorch_lightning.")) and cls.__name__ in _STOCK:
            return _STOCK[cls.__name__]
    return UNKNOWN


def check_arguments_for_compile(strategy: Any) -> None:
    """Raise `StrategyError` if the strategy can compile, but not with the arguments that it was given."""
    if getattr(strategy, "kwargs", {}).get("use_orig_params") is False:
        raise StrategyError(
            "`Compile` does not work with FSDP's `use_orig_params=False`: Dynamo skips modules whose parameters "
            "are flattened, so nothing would be compiled. Use `use_orig_params=True`, the default."
        )


def compatibility_table() -> str:
    """Return the table as Markdown."""

    def yes(works: bool) -> str:
        return "yes" if works else "refused"

    lines = ["| Strategy | MetaInit | Compile `regions` | Export |", "|---|---|---|---|"]
    for row in _ROWS:
        cells = (row.label, yes(row.meta_init), ", ".join(row.regions) or "refused", yes(row.export))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
