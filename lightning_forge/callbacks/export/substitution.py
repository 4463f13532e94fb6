"""Making an exported file stand in for its method while the module's own steps run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_forge.common import trees
from lightning_forge.common.methods import Interceptor
from lightning_forge.errors import ExportError
from lightning_forge.exporter import diagnostics, huggingface
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.inputs.capture.labels import nearly_equal, unlabelled
from lightning_forge.exporter.model.interface import Interface
from lightning_forge.exporter.verification.checks import LoadedFile

# Tensors of the model, each with the file's version of it.
_Pairs = list[tuple[Tensor, Tensor]]


class Substitute:
    """Answers the calls of one method with the outputs of its file.

    The model still runs, to give the result its classes. If a call has labels, it runs once more with the file's
    outputs put in the place of its own as soon as it computes those, so that its loss is the file's.

    Attributes:
        served: How many calls were answered with outputs of the file.
        unfit: For each call that the file could not answer, why not.
        from_model: The outputs that were still the model's in calls that the file answered.
    """

    def __init__(self, file: LoadedFile) -> None:
        self.file, self.target = file, file.interface.target
        self.served = 0
        self.unfit: list[str] = []
        self.from_model: dict[str, None] = {}
        self._is_running = False

    def install(self, module: nn.Module) -> None:
        """Wrap the method. Use it inside `sandbox.preserved`, which takes the wrappers off."""
        self._module, owner = module, module.get_submodule(self.target.owner_name)
        if self.target.function is None:
            Interceptor(owner, self.target.method, self._around).install()
        if self.target.function is None and self.target.method == "forward":
            # The file includes the forward hooks, and `nn.Module.__call__` runs those in `_call_impl`.
            Interceptor(owner, "_call_impl", self._around).install()

    def _around(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running:
            return method(*args, **kwargs)
        self._is_running = True
        try:
            return self._answer(method, Call(args, kwargs))
        finally:
            self._is_running = False

    def _answer(self, method: Callable[..., Any], call: Call) -> Any:
        wanted = self.file.interface.names
        labelled = huggingface.with_decoder_inputs(self._module, call) if self._needs_decoder_inputs else call
        for form in (call, unlabelled(labelled, self.target.signature())):
            interface = Interface(self.target, form, self.file.interface.selection)
            if set(interface.names) == set(wanted):
                break
        else:
            given = Interface(self.target, call).names
            self.unfit.append(f"it was called with the tensors {given}, and the file takes {wanted}")
            return method(*call.args, **call.kwargs)

        outputs = self._run_file({name: interface.tensors[name] for name in wanted})
        copied = form if form is call else form.map(Tensor.clone)  # the model may write to its inputs
        result = method(*copied.args, **copied.kwargs)
        own = interface.outputs(interface.select(result))
        if list(own) != (names := [spec.name for spec in self.file.report.outputs]):
            self.unfit.append(f"a call returned {list(own)}, and the file returns {names}")
            return result if form is call else method(*call.args, **call.kwargs)
        pairs = [(tensor, output.to(tensor)) for tensor, output in zip(own.values(), outputs, strict=True)]
        if form is call:
            by_id = {id(tensor): output for tensor, output in pairs}
            result, derived = trees.map_tensors(lambda x: by_id.get(id(x), x), result), list(by_id.values())
        else:
            with _Injection(pairs) as injection:
                result = method(*labelled.args, **labelled.kwargs)
            derived = list(injection.derived.values())

        returned = Interface(self.target, call).outputs(result)
        untouched = [name for name, tensor in returned.items() if not any(tensor is other for other in derived)]
        if len(untouched) == len(returned):
            self.unfit.append("with labels, it computes none of the file's outputs")
        else:
            self.served += 1
            self.from_model |= dict.fromkeys(untouched)
        return result

    @property
    def _needs_decoder_inputs(self) -> bool:
        return any(name.endswith(huggingface.DECODER_INPUT) for name in self.file.interface.names)

    def _run_file(self, tensors: dict[str, Tensor]) -> list[Tensor]:
        try:
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                return list(self.file.run(tensors).values())
        except Exception as error:
            shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
            raise ExportError(
                f"{self.file.report.path} raised on a validation batch with the shapes {shapes}: "
                f"{diagnostics.summary(error)}. Make the axes that differ dynamic with `dynamic=`."
            ) from error


class _Injection(TorchFunctionMode):
    """Replaces the first tensor that equals an output of the model by the file's output.

    Attributes:
        derived: The file's outputs and all that was computed from them, by `id`.
    """

    def __init__(self, pairs: _Pairs) -> None:
        super().__init__()
        self.derived: dict[int, Tensor] = {}
        self._pending = [(own, output) for own, output in pairs if own.shape == output.shape]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = [tensor for _, tensor in trees.tensors(result)]
        if self.derived and any(id(tensor) in self.derived for _, tensor in trees.tensors((args, kwargs))):
            self.derived |= {id(tensor): tensor for tensor in made}
            return result
        replacements = {}
        for tensor in made:
            index = next((i for i, (own, _) in enumerate(self._pending) if nearly_equal(tensor, own)), None)
            if index is not None:
                output = self._pending.pop(index)[1]
                is_in_place = args and tensor is args[0] and getattr(func, "__name__", "").endswith("_")
                replacements[id(tensor)] = new = tensor.copy_(output) if is_in_place else output
                self.derived[id(new)] = new
        return trees.map_tensors(lambda x: replacements.get(id(x), x), result) if replacements else result
