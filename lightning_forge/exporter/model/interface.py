"""How a method's arguments and result become a file's named tensors."""

import contextlib
import functools
import inspect
import keyword
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_forge.common import trees
from lightning_forge.common.names import listing, suggest
from lightning_forge.errors import ExportError
from lightning_forge.exporter import notes
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.model.huggingface_cache import with_cache
from lightning_forge.exporter.model.targets import Target

Tensors = dict[str, Tensor]

_NUMBERS = (
    ((bool, torch.SymBool), torch.bool),
    ((int, torch.SymInt), torch.int64),
    ((float, torch.SymFloat), torch.float32),
)


class Interface:
    """One way of calling a target: the tensors are the file's inputs, and the other arguments are constants in it.

    Args:
        selection: The outputs to keep, each with its name in the file. None keeps them all.
    """

    def __init__(self, target: Target, call: Call, selection: Mapping[str, str] | None = None) -> None:
        self.target, self.selection = target, selection
        signature = target.signature()
        order = {name: index for index, name in enumerate(signature.parameters)}
        kwargs = sorted(call.kwargs.items(), key=lambda item: order.get(item[0], len(order)))
        self.call = Call(tuple(call.args), dict(kwargs))
        names = [*_positional_names(signature, len(call.args)), *self.call.kwargs]
        self.arguments = dict(
            zip(_unique(map(identifier, names)), [*call.args, *self.call.kwargs.values()], strict=True)
        )
        found = list(trees.tensors(self.arguments))
        self.names = _unique(identifier(_joined(path)) for path, _ in found)
        self.tensors: Tensors = dict(zip(self.names, (tensor for _, tensor in found), strict=True))

    def bind(self, tensors: Iterable[Tensor]) -> Call:
        """Return the call with other tensors, which come in the order of `names`."""
        remaining = iter(tensors)
        return self.call.map(lambda _: next(remaining))

    def invoke(self, owner: nn.Module, tensors: Iterable[Tensor]) -> Any:
        """Call the method with other tensors, and return what the file gives. A cache that goes in comes out again."""
        return self.select(with_cache(functools.partial(self.target.invoke, owner), self.bind(tensors)))

    def file_call(self, tensors: Iterable[Tensor]) -> Call:
        """Return the call as a PyTorch file takes it: without constants, and in built-in containers."""
        call = self.bind(tensors)
        return Call(trees.plain(call.args), {identifier(key): each for key, each in trees.plain(call.kwargs).items()})

    def constants(self) -> dict[str, object]:
        """Return the arguments that are no tensors by name, with the defaults that the call leaves in force."""
        parameters = self.target.signature().parameters.values()
        defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        found = Call((), defaults | self.arguments).constants()
        return {_joined(path): value for path, value in found.items() if not isinstance(value, tuple)}

    def wrap(
        self,
        module: nn.Module,
        watching: Callable[[list[Tensor]], contextlib.AbstractContextManager[None]],
        arrange: Callable[[Any], Any],
    ) -> nn.Module:
        """Return the module to trace, which takes `file_call`'s arguments.

        The model runs inside `watching(inputs)`, and `arrange` turns its result into plain containers of tensors.
        """

        def forward(wrapper: nn.Module, *args: Any, **kwargs: Any) -> Any:
            ordered = [*args, *(kwargs[name] for name in parameters[len(args) :])]
            tensors = [tensor for _, tensor in trees.tensors(ordered)]
            with watching(tensors):
                result = self.invoke(wrapper.get_submodule("model"), tensors)
            return arrange(_kept(result))

        parameters = [name for name, value in self.arguments.items() if trees.has_tensors(value)]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in ["self", *parameters]])
        forward.__signature__ = signature  # type: ignore[attr-defined]
        wrapper: nn.Module = type("Exported", (nn.Module,), {"forward": forward})()
        wrapper.training = False
        wrapper.add_module("model", functools.reduce(getattr, filter(None, self.target.owner_name.split(".")), module))
        return wrapper

    def positional(self, tensors: list[Tensor]) -> tuple[Any, ...]:
        """Return the arguments of `file_call` for a model that takes none by name."""
        call = self.file_call(tensors)
        return (*call.args, *call.kwargs.values())

    def select(self, result: Any) -> Any:
        """Return the part of the method's result that the file gives. A name also stands for the outputs under it."""
        if self.selection is None:
            return result
        outputs, selected = self.outputs(result), Tensors()
        for name, new_name in self.selection.items():
            found = (
                [name]
                if name in outputs
                else [output for output in outputs if output.startswith((f"{name}_", f"{name}."))]
            )
            if not found:
                raise ExportError(
                    f"`outputs` names {name!r}, which {self.target} does not return.{suggest(name, outputs)} "
                    f"Its outputs are: {listing(list(outputs))}."
                )
            selected |= {new_name + output.removeprefix(name): outputs[output] for output in found}
        return selected

    def outputs(self, result: Any) -> Tensors:
        """Return the tensors and numbers in a result by output name. What else it holds is noted."""
        found = list(trees.tensors(_kept(result)))
        if not found:
            raise ExportError(
                f"{self.target} returned no tensor, but {type(result).__name__}, so there is nothing to export or to "
                "compare. Return tensors, or choose another method with `method=`."
            )
        names = (_output_name(path) for path, _ in found)
        unique = _unique(f"{name}_out" if name in self.names else name for name in names)
        return dict(zip(unique, (tensor for _, tensor in found), strict=True))


def identifier(name: str) -> str:
    """Return `name` as a Python identifier."""
    return re.sub(r"\W|^(?=\d)", "_", name) + "_" * keyword.iskeyword(name)


def copy_to(tensors: Mapping[str, Tensor], device: torch.device | str, dtype: torch.dtype) -> list[Tensor]:
    """Return a contiguous copy of each tensor on `device`, with floats as `dtype`.

    No two are one object, which a tracer would take for one value, and a model may write to them.
    """
    return [
        each.to(device, dtype if each.is_floating_point() else each.dtype, copy=True).contiguous()
        for each in tensors.values()
    ]


def _kept(node: Any, path: trees.Path = ()) -> Any:
    """Return a result with numbers as tensors, and None in the place of what a file cannot hold."""
    if node is None or isinstance(node, Tensor):
        return node
    for kinds, dtype in _NUMBERS:
        if isinstance(node, kinds):
            return torch.scalar_tensor(node, dtype=dtype)  # type: ignore[arg-type]
    if isinstance(node, torch.Size):
        node = tuple(node)
    if trees.is_container(node):
        kept = {key: _kept(child, (*path, key)) for key, child in trees.children(node).items()}
        if not isinstance(node, list | tuple):
            return kept
        return node._make(kept.values()) if hasattr(node, "_make") else type(node)(list(kept.values()))
    public = {key: child for key, child in trees.children(node).items() if not key.startswith("_")}
    if trees.is_cache(node) or not trees.has_tensors(public):
        notes.note(f"Non-tensor outputs were not exported: `{_output_name(path)}` ({type(node).__name__}).")
        return None
    return public


def _positional_names(signature: inspect.Signature, count: int) -> list[str]:
    names: list[str] = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{index}" for index in range(count - len(names))]
        names.append(parameter.name)
    return names[:count]


def _output_name(path: trees.Path) -> str:
    return _joined(path if path and isinstance(path[0], str) else ("output", *path)) or "output"


def _joined(path: trees.Path) -> str:
    first, *rest = map(str, path)
    return "_".join([first, *(part for part in rest if not part.startswith("_"))])


def _unique(names: Iterable[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "_"
        taken[name] = None
    return list(taken)
