"""How much of a training step runs compiled, and finding the networks that it uses in ways that were not foreseen."""

from torch import nn

from lightning_forge.compiler.method import install, methods_of
from lightning_forge.compiler.regions import step_regions, work_of
from lightning_forge.compiler.session import CompileSession


class Coverage:
    """Learns from gradients which submodules the steps of one stage use."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._trained = model, set[nn.Module]()

    def note_gradients(self) -> None:
        """Call this after a backward pass."""
        parts = self._model.modules()
        self._trained |= {part for part in parts if any(one.grad is not None for one in part.parameters(False))}

    def compiled_share(self) -> float | None:
        """Return the compiled part of the work of the submodules that have been called or trained."""
        shares = dict.fromkeys(self._trained, 0.0) | self._how_parts_ran()
        work = {part: work_of(part, recurse=False) for part in shares}
        return sum(work[part] * shares[part] for part in work) / total if (total := sum(work.values())) else None

    def extend(self, session: CompileSession) -> bool:
        """Go one level down around weights that were trained past every compiled method, and say if that found any.

        If there is no level left and still nothing has been called, the steps read the weights themselves.
        """
        missed, before = self._trained - self._how_parts_ran().keys(), methods_of(self._model)
        for method in before:
            if not missed.isdisjoint(method.owner.modules()):
                method.compile_submodules()
        if missed and missed == self._trained and len(methods_of(self._model)) == len(before):
            install(step_regions(self._model), session)
        return len(methods_of(self._model)) > len(before)

    def _how_parts_ran(self) -> dict[nn.Module, float]:
        """Return, for each submodule, the compiled part of the calls of the innermost method called around it."""
        shares: dict[nn.Module, float] = {}
        for method in methods_of(self._model):
            if calls := method.compiled_calls + method.eager_calls:
                shares |= dict.fromkeys(method.owner.modules(), method.compiled_calls / calls)
        return shares
