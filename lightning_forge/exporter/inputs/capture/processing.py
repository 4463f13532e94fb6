"""Noticing preprocessing and postprocessing in the steps, which the exported method and so the file leave out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_forge.common import trees
from lightning_forge.common.methods import Interceptor
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.inputs.capture.recording import MethodPath, StopReplay
from lightning_forge.exporter.inputs.capture.replay import Replayer
from lightning_forge.exporter.inputs.capture.sampling import Sample
from lightning_forge.exporter.model.device_asserts import no_device_asserts
from lightning_forge.exporter.model.targets import Target

_VALUES_TRIED = 64
_KEEP_VALUES = {
    *("__get__", "__getitem__", "to", "cpu", "cuda", "float", "double", "detach", "clone", "contiguous"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "unbind", "split"),
}
_LEAVE_TORCH = {"numpy", "tolist", "item", "__array__", "__reduce_ex__"}
_REMEDY = "Do the same where it is served, or give `method=` a method or function that includes it."


def left_out_processing(replayer: Replayer, target: Target, samples: Sequence[Sample]) -> tuple[list[str], list[str]]:
    """Return notes and warnings on what the steps do around `target`.

    Preprocessing in a training step alone may be augmentation, which a served model does not want, so it is a note.
    """
    if not (where := MethodPath.of(target)).method or not samples:
        return [], []
    firsts = {sample.source: sample for sample in reversed(samples)}
    calls = {source.split()[0]: (s.calls[where], s.batch) for source, s in firsts.items() if where in s.calls}
    notes = []
    if target.method != "predict_step" and (predicted := _replay_prediction(replayer, target, samples[0])):
        calls["predict_step"] = (predicted.call or Call(), samples[0].batch)
        if predicted.operation:
            notes.append(
                f"`predict_step` goes on to apply `{predicted.operation}` to the result of {target}, and the exported "
                f"model does not. {_REMEDY}"
            )
    # What evaluation does decides, and training only where there is no evaluation.
    steps = [step for step in calls if not step.startswith("train")]
    for step in steps or calls:
        call, batch = calls[step]
        computed = [name for name, x in call.named_tensors(target.signature()).items() if _is_computed(x, batch)]
        if computed:
            message = (
                f"`{step}` computes `{'`, `'.join(computed)}` before it calls {target}, so the exported model takes "
                f"those values, and not the batch's own. {_REMEDY}"
            )
            return (notes, [message]) if steps else ([message, *notes], [])
    return notes, []


def _is_computed(tensor: Tensor, batch: Call) -> bool:
    """Whether a float tensor has values that are nowhere in the batch. Reshaping, casting and padding make none."""
    sources = [source.flatten().to(tensor.dtype) for source in batch.tensors().values() if _is_dense(source)]
    if not tensor.is_floating_point() or not _is_dense(tensor) or not sources:
        return False
    values = tensor.flatten()[:: tensor.numel() // _VALUES_TRIED | 1].cpu()
    values = values[values.isfinite() & (values != 0)]
    return any(all(not (source == value).any() for source in sources) for value in values)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_complex() or tensor.is_quantized)


class _Prediction(TorchFunctionMode):
    """Follows `predict_step` until it first computes with the target's result, and ends it before it can write files.

    Attributes:
        call: The target's call.
        results: The tensors of its result, and their views and copies.
        operation: The first function that changed the values of its result.
    """

    def __init__(self) -> None:
        super().__init__()
        self.call: Call | None = None
        self.operation = ""
        self.results: list[Tensor] = []

    def around_target(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.call is None:
            self.call = Call(args, kwargs).snapshot()
        result = method(*args, **kwargs)
        self.results += [tensor for _, tensor in trees.tensors(result)]
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(func, "__name__", ""), [tensor for _, tensor in trees.tensors((args, kwargs))]
        uses_result = any(tensor is result for tensor in given for result in self.results)
        if uses_result and name in _LEAVE_TORCH:
            raise StopReplay
        value = func(*args, **(kwargs or {}))
        made = [tensor for _, tensor in trees.tensors(value)]
        if made and self.call is None and any(isinstance(tensor, nn.Parameter) for tensor in given):
            raise StopReplay  # it runs the network in some other way, such as `generate`
        if made and uses_result:
            if name not in _KEEP_VALUES:
                self.operation = name.strip("_")
                raise StopReplay
            self.results += made
        return value


def _replay_prediction(replayer: Replayer, target: Target, sample: Sample) -> _Prediction | None:
    """Try `predict_step` on a training batch, and on its first item, since batches to predict on have no labels."""
    if sample.predict is None:
        return None
    (batch,) = sample.batch.args
    for candidate in (batch, *(batch[:1] if isinstance(batch, list | tuple) else ())):
        prediction = _Prediction()
        with replayer.attempt(), no_device_asserts(replayer.device):
            owner = replayer.module.get_submodule(target.owner_name)
            Interceptor(owner, target.method, prediction.around_target).install()
            with prediction:
                replayer.run_step(sample.predict, Call((candidate,)))
        if prediction.results:
            return prediction
    return None
