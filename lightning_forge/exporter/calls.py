"""Example calls, as users write them and as a run's batches produce them."""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_forge.common import trees
from lightning_forge.common.arguments import import_object
from lightning_forge.common.files import resolve
from lightning_forge.common.names import qualified_name
from lightning_forge.errors import ExportError, safe_cause

_SAVED = ".pt"


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """The arguments of one call."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors, uncopied, by their place in the call: "0", "1.mask", "attention_mask"."""
        return {".".join(map(str, path[1:])): tensor for path, tensor in trees.tensors(self._tree())}

    def named_tensors(self, signature: inspect.Signature) -> dict[str, Tensor]:
        """Like `tensors`, with the names of positional arguments: "x", "batch.mask"."""
        names = dict(enumerate(parameter.name for parameter in positional_parameters(signature)))
        arguments = {names.get(index, index): value for index, value in enumerate(self.args)} | dict(self.kwargs)
        return {".".join(map(str, path)): tensor for path, tensor in trees.tensors(arguments)}

    def constants(self) -> dict[trees.Path, object]:
        """Return what a file would hold as constants, by place, in a form for `==`. A tensor stands as its rank."""
        return {path: _comparable(leaf) for path, leaf in trees.leaves(self.arguments)}

    @property
    def arguments(self) -> dict[int | str, Any]:
        """The arguments by position and by keyword."""
        return dict([*enumerate(self.args), *self.kwargs.items()])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Call":
        """Return a copy in which `function` has replaced each tensor, in the order of `tensors`."""
        return Call(*trees.map_tensors(function, self._tree()))

    def snapshot(self) -> "Call":
        """Return a copy whose tensors are detached and in CPU memory of their own."""
        return self.map(lambda tensor: tensor.detach().to("cpu", copy=True))

    def _tree(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tuple(self.args), dict(self.kwargs)


@dataclasses.dataclass(frozen=True, eq=False)
class Observed:
    """Real calls of one method.

    Attributes:
        calls: A few calls in one form, which the file has to answer.
        is_evaluation: Whether validation or prediction made them.
        others: Calls from training. Their tensors are further examples, if they are the same by name and rank.
        varying: The constants that differed between calls. They are the batch's data, which no report may show.
        data: The calls whose values the file will really meet, for a quantizer. A guessed call is not one.
    """

    calls: Sequence[Call] = ()
    is_evaluation: bool = False
    others: Sequence[Call] = ()
    varying: frozenset[str] = frozenset()
    data: Sequence[Call] = ()


def _comparable(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return Tensor, leaf.ndim
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.item() if leaf.ndim == 0 else leaf.tobytes()
    return leaf if isinstance(leaf, str | int | float | enum.Enum | None) else qualified_name(leaf)


def positional_parameters(signature: inspect.Signature) -> list[inspect.Parameter]:
    """Return the named parameters that can be given by position."""
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [parameter for parameter in signature.parameters.values() if parameter.kind in kinds]


def check_example(argument: str, value: object) -> None:
    """Raise unless `value` is None, an example call, a function that returns one, an import path or a `.pt` file."""
    if isinstance(value, str):
        if value.endswith(_SAVED):
            return
        value = import_object(argument, value)
    if value is not None and not callable(value) and not trees.has_tensors(value):
        raise TypeError(
            f"`{argument}` holds no tensor: {value!r:.80}. Give a tensor, a tuple of positional arguments, a dict of "
            "keyword arguments, or a function that returns one (in YAML, its import path)."
        )


def evaluate(argument: str, value: Any) -> Any:
    """Load `value` if it names a `.pt` file, import it if it is an import path, and call it if it is a function."""
    if isinstance(value, str):
        value = _load(argument, value) if value.endswith(_SAVED) else import_object(argument, value)
    return value() if callable(value) and not trees.has_tensors(value) else value


def as_call(argument: str, value: Any, signature: inspect.Signature) -> Call:
    """Read `value` as a call that fits `signature`, or raise `TypeError`."""
    value = evaluate(argument, value)
    errors = []
    for call in _readings(value):
        try:
            signature.bind(*call.args, **call.kwargs)
        except TypeError as error:
            errors.append(error)
        else:
            return call
    raise TypeError(
        f"`{argument}` does not fit the method's arguments ({', '.join(signature.parameters)}): {errors[0]}. "
        "A tuple or list holds positional arguments, and a dict keyword arguments."
    )


def _load(argument: str, path: str) -> Any:
    try:
        filesystem, inner = resolve(path)
        with filesystem.open(inner, "rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ExportError(
            f"`{argument}={path!r}` cannot be read ({type(error).__name__}: {error!s:.200}). Give a file from "
            "`torch.save` that holds only tensors, numbers and strings, in tuples, lists and dicts."
        ) from safe_cause(error)


def _readings(value: Any) -> list[Call]:
    """The ways to read an example, the documented one first."""
    if isinstance(value, Call):
        return [value]
    whole = Call((value,))
    if isinstance(value, Mapping):
        return [Call((), dict(value)), whole]
    if not isinstance(value, tuple | list):
        return [whole]
    spread = Call(tuple(value))
    if hasattr(value, "_fields"):
        return [whole, spread]
    if value and isinstance(value[-1], Mapping):
        return [Call(tuple(value[:-1]), dict(value[-1])), spread, whole]
    return [spread, whole]
