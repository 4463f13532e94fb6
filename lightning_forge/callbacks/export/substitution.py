"""Making an exported file stand in for its method while the module's own steps run."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_forge.common import trees
from lightning_forge.common._torch import CALL
from lightning_forge.common.methods import Interceptor
from lightning_forge.errors import ExportError
from lightning_forge.exporter import diagnostics, huggingface, notes
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.generation import stepping
from lightning_forge.exporter.generation.graphs import CacheInterface
from lightning_forge.exporter.inputs.capture import forms
from lightning_forge.exporter.inputs.capture.labels import nearly_equal, unlabelled
from lightning_forge.exporter.model.interface import Interface, Tensors
from lightning_forge.exporter.verification.checks import LoadedFile

logger = logging.getLogger(__name__)

_UNCACHED = {"use_cache": False, "cache_implementation": None}

# Tensors of the model, each with the file's version of it.
_Pairs = list[tuple[Tensor, Tensor]]


def _reflected(x: Tensor) -> Tensor:
    if x.dtype == torch.bool:
        return ~x
    low, high = x.nan_to_num(0, 0, 0).aminmax()
    return torch.where(x.isfinite(), low + (high - x) * 0.9, x) if x.is_floating_point() else low + high - x


def _shuffled(x: Tensor) -> Tensor:
    order = torch.randperm(x.numel(), generator=torch.Generator().manual_seed(x.numel()))
    return x.flatten()[order].view(x.shape)


# Ways to make an output wrong, to see which metrics notice. They keep it within its range, so that it stays valid.
Distortion = Callable[[Tensor], Tensor]
DISTORTIONS: tuple[Distortion, ...] = (_reflected, _shuffled, lambda x: x * 0.5 if x.is_floating_point() else x * False)


class Substitute:
    """Answers the calls of one method with the outputs of its file.

    The model still runs, to give the result its classes. If a call has labels, it runs once more with the file's
    outputs put in the place of its own as soon as it computes those, so that its loss is the file's.

    Attributes:
        served: How many calls were answered with outputs of the file.
        unfit: For each call that the file could not answer, why not.
        from_model: The outputs that were still the model's in calls that the file answered.
    """

    def __init__(
        self,
        file: LoadedFile,
        of_file: Distortion | None = None,
        of_model: Distortion | None = None,
        only: tuple[str, str] | None = None,
    ) -> None:
        """The distortions apply to the file's outputs, or `only` one, and to the model's where it answers a call."""
        self.file, self.target = file, file.interface.target
        self._of_file = [of_file if only in (None, name) else None for name in self.outputs]
        self._of_model = of_model
        self.served = 0
        self.unfit: list[str] = []
        self.from_model: dict[str, None] = {}
        self._is_running = False

    @property
    def outputs(self) -> list[tuple[str, str]]:
        """The file's outputs that reach the steps."""
        return self.file.outputs

    def install(self, module: nn.Module) -> None:
        """Wrap the method of a replica, for good."""
        self._module, owner = module, module.get_submodule(self.target.owner_name)
        if self.target.function is None:
            Interceptor(owner, self.target.method, self._around).install()
        if self.target.function is None and self.target.method == "forward":
            Interceptor(owner, CALL, self._around).install()  # since the file includes the forward hooks
        for layer in filter(huggingface.can_generate, module.modules()):
            Interceptor(layer, "generate", self._left_alone).install()

    def _left_alone(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        was_running, self._is_running = self._is_running, True
        try:
            return method(*args, **kwargs)
        finally:
            self._is_running = was_running

    def _around(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running:
            return method(*args, **kwargs)
        return self._left_alone(self._answer, method, Call(args, kwargs))

    def _answer(self, method: Callable[..., Any], call: Call) -> Any:
        own_form = self.file.interface
        labelled = huggingface.with_decoder_inputs(self._module, call) if self._needs_decoder_inputs else call

        def attempt(interface: Interface, tensors: Tensors) -> Tensors | None:
            given = interface.bind(tensor.clone() for tensor in tensors.values())
            try:
                return interface.outputs(interface.select(method(*given.args, **given.kwargs)))
            except Exception:
                logger.debug("The model raised on a call in the file's form.", exc_info=True)
                return None

        bare = unlabelled(labelled, self.target.signature())
        takes_all = set(Interface(self.target, call).names) <= set(own_form.names)
        form = call if takes_all or bare.tensors().keys() == call.tensors().keys() else bare
        interface = Interface(self.target, form, own_form.selection)
        if (inputs := forms.as_inputs(own_form, interface, attempt, torch.float16)) is None:
            self.unfit.append(f"it was called with another `{forms.differences(own_form, interface)[0]}`")
            return self._by_model(method, call)

        outputs = list(map(_distorted, self._of_file, self._run_file(inputs)))
        copied = form if form is call else form.map(Tensor.clone)  # the model may write to its inputs
        result = method(*copied.args, **copied.kwargs)
        own = interface.outputs(interface.select(result))
        if list(own) != (names := [spec.name for spec in self.file.report.outputs]):
            self.unfit.append(f"a call returned {list(own)}, and the file returns {names}")
            return self._by_model(method, call)
        pairs = [(tensor, output.to(tensor)) for tensor, output in zip(own.values(), outputs, strict=True)]
        if form is call:
            by_id = {id(tensor): output for tensor, output in pairs}
            result, derived = trees.map_tensors(lambda x: by_id.get(id(x), x), result), list(by_id.values())
        else:
            with _Injection(pairs) as injection:
                result = method(*labelled.args, **labelled.kwargs)
            derived = list(injection.derived.values())
        return self._counted(call, result, derived)

    def _counted(self, call: Call, result: Any, derived: list[Tensor]) -> Any:
        with notes.collected():  # they would be about the call, and not about the file
            returned = Interface(self.target, call).outputs(result)
        untouched = [name for name, tensor in returned.items() if not any(tensor is other for other in derived)]
        if len(untouched) == len(returned):
            self.unfit.append("with labels, it computes none of the file's outputs")
        else:
            self.served += 1
            self.from_model |= dict.fromkeys(untouched)
        return result

    def _by_model(self, method: Callable[..., Any], call: Call) -> Any:
        result = method(*call.args, **call.kwargs)
        return trees.map_tensors(functools.partial(_distorted, self._of_model), result) if self._of_model else result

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


class DecoderSubstitute(Substitute):
    """Answers the calls of a Hugging Face model with logits for which its decoding files are fed a token at a time."""

    def __init__(self, files: Sequence[LoadedFile], *distortions: Any) -> None:
        super().__init__(files[0], *distortions)
        self._files, self.target = files, dataclasses.replace(self.target, method="forward", function=None)
        self._encoded: dict[str, Any] | None = None  # during `generate`, the input of the encoder's last call

    @property
    def outputs(self) -> list[tuple[str, str]]:
        return self.file.outputs[:1]

    def install(self, module: nn.Module) -> None:
        self._module = owner = module.get_submodule(self.target.owner_name)
        Interceptor(owner, "forward", self._around).install()
        Interceptor(owner, "generate", self._generate).install()
        if len(self._files) > 1:
            Interceptor(owner.get_encoder(), "forward", self._encode).install()  # type: ignore[operator]

    def _generate(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._encoded = {}
        try:
            return method(*args, **kwargs | _UNCACHED)  # then each step shows the whole text
        finally:
            self._encoded = None

    def _encode(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._encoded is not None:
            name = self._files[1].interface.names[0]
            self._encoded = {name: kwargs[name]} if isinstance(kwargs.get(name), Tensor) else {}
        return method(*args, **kwargs)

    def _with_encoder_input(self, given: dict[str, Any]) -> dict[str, Any]:
        """`generate` passes the encoder's outputs, a copy for each beam, where the files need its input."""
        if not self._encoded or "encoder_outputs" not in given:
            return given
        rows = len(given["encoder_outputs"][0])
        inputs = {name: x.repeat_interleave(rows // len(x), 0) for name, x in self._encoded.items()}
        return {name: value for name, value in given.items() if name != "encoder_outputs"} | inputs

    def _answer(self, method: Callable[..., Any], call: Call) -> Any:
        given = dict(zip(self.target.signature().parameters, call.args, strict=False)) | dict(call.kwargs)
        given = {name: value for name, value in given.items() if value is not None}
        if len(self._files) > 1:
            given = dict(huggingface.with_decoder_inputs(self._module, Call((), given)).kwargs)
        for_files = self._with_encoder_input(given)
        tensors = {name: value.cpu() for name, value in for_files.items() if isinstance(value, Tensor)}
        if (problem := stepping.unfit_argument(self._files, for_files, tensors)) is not None:
            self.unfit.append(problem)
            return self._by_model(method, call)
        own = method(
            **{name: value for name, value in given.items() if name != "labels"} | {"return_dict": True}
        ).logits
        with torch.autocast("cpu", enabled=False):
            logits = _distorted(self._of_file[0], stepping.logits_of(self._files, tensors, own.cpu())).to(own)
        with _Injection([(own, logits)]) as injection:
            result = method(*call.args, **call.kwargs)
        self._counted(call, result, list(injection.derived.values()))
        self.from_model = {name: None for name in self.from_model if name in ("loss", "logits")}
        return result


def substitutes_for(files: Sequence[LoadedFile], *distortions: Any) -> list[Substitute]:
    """Return what stands in for the files of one path. `distortions` are as for `Substitute`."""
    if isinstance(files[0].interface, CacheInterface):
        return [DecoderSubstitute(files, *distortions)]
    return [Substitute(file, *distortions) for file in files]


def _distorted(distortion: Distortion | None, output: Tensor) -> Tensor:
    return output if distortion is None or not output.numel() or output.is_complex() else distortion(output)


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
