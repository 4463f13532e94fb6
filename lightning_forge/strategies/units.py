"""Choosing the submodules that are sharded as one."""

from collections import Counter
from collections.abc import Sequence

from torch import nn

from lightning_forge.common.selection import Pattern, repeated_blocks, select
from lightning_forge.errors import StrategyError


def choose_blocks(module: nn.Module, patterns: Sequence[Pattern] = ()) -> list[nn.Module]:
    """Return the submodules that match, or else the repeated blocks, inner ones first."""
    try:
        candidates = select(module, patterns, "units") if patterns else repeated_blocks(module)
    except ValueError as error:
        raise StrategyError(str(error)) from error
    if containers := [name for name, unit in candidates.items() if type(unit).forward is nn.Module.forward]:
        raise StrategyError(
            f"`units` matches `{containers[0]}`, which is never called, so its weights would never be gathered. "
            f'Name its items: "{containers[0]}.*".'
        )
    return list(reversed(candidates.values()))


def choose_units(module: nn.Module) -> list[nn.Module]:
    """Return the repeated blocks that share no parameter with the rest of the model."""
    uses = _uses(module)
    return [unit for unit in choose_blocks(module) if _is_closed(unit, module, uses)]


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _is_closed(unit: nn.Module, module: nn.Module, uses: Counter[int]) -> bool:
    inside = _uses(unit)
    if all(uses[key] == count for key, count in inside.items()):
        return True
    # A block that is itself listed several times shares its weights with nothing else.
    listed = sum(part is unit for _, part in module.named_modules(remove_duplicate=False))
    return all(uses[key] == count * listed for key, count in inside.items())
