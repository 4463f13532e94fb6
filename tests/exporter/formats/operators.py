"""Exporting calls of one operator to ONNX, and comparing them with eager PyTorch on edge values."""

import dataclasses
from collections.abc import Callable, Collection

import onnx
import onnxruntime
import torch
from onnxscript import ir
from torch import Tensor, nn

from lightning_forge.common._torch import tree_flatten, tree_leaves, tree_unflatten
from lightning_forge.exporter import diagnostics
from lightning_forge.exporter.formats.onnx import optimizer, translation

TOLERANCE = 1e-4


def _every_other(x):
    return torch.arange(x.numel()).view(x.shape) % 2 == 0


def _zero_row(x):
    return x.index_fill(0, torch.tensor(0), 0) if x.numel() else x


# Each takes a tensor and its position among the call's tensors.
FLOATS = {
    "zeros": lambda x, position: x * 0,
    "a zero row": lambda x, position: _zero_row(x),
    "first is zero": lambda x, position: x if position else torch.zeros_like(x),
    "others are zero": lambda x, position: torch.zeros_like(x) if position else x,
    "negated": lambda x, position: x if position else -x,
    "negative": lambda x, position: -x.abs(),
    "halves and ties": lambda x, position: (x * 2).round() / 2,
    "large": lambda x, position: x if position else x * 30,
    "huge": lambda x, position: x if position else x * 1e4,
    "tiny": lambda x, position: x * 1e-6,
}
INTEGERS = {
    "zeros": lambda x, position: x * 0,
    "duplicates": lambda x, position: x // 2,
    "negated": lambda x, position: x if position else -x,
    "others negated": lambda x, position: -x if position else x,
    "large integers": lambda x, position: x if position else x * 1001 + 1_700_000_000_999,
    "large and negative": lambda x, position: x if position else x * 1001 - 1_700_000_000_999,
    "beyond a double": lambda x, position: x if position else x + 2**55 + 1,
    "around 2**31": lambda x, position: x if position else x + _every_other(x) * 2**31,
}


@dataclasses.dataclass
class Call:
    """A function of tensors, with example tensors. `skipped` names the edge values that are not valid for it."""

    function: Callable
    tensors: list[Tensor]
    label: str = ""
    skipped: Collection[str] = ()
    absolute_error: float = 1e-30

    @classmethod
    def of(cls, function, *args, **kwargs):
        leaves, spec = tree_flatten((args, kwargs))

        def bound(*tensors):
            remaining = iter(tensors)
            args, kwargs = tree_unflatten([next(remaining) if torch.is_tensor(x) else x for x in leaves], spec)
            return function(*args, **kwargs)

        shown = [f"{str(x.dtype)[6:]}{list(x.shape)}" if torch.is_tensor(x) else x for x in leaves]
        tensors = [x.detach().clone().contiguous() for x in leaves if torch.is_tensor(x)]
        return cls(bound, tensors, str(tree_unflatten(shown, spec)).replace("'", ""))

    def run(self, tensors):
        results = [x for x in tree_leaves(self.function(*tensors)) if torch.is_tensor(x)]
        return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]

    def edge_values(self):
        """Name each variation of the tensors."""
        yield "example", self.tensors
        for changes, applies in ((FLOATS, Tensor.is_floating_point), (INTEGERS, lambda x: x.dtype == torch.int64)):
            for name, change in changes.items() if any(map(applies, self.tensors)) else ():
                yield name, [change(x, index) if applies(x) else x for index, x in enumerate(self.tensors)]
        yield "no flag set", [torch.zeros_like(x) if x.dtype == torch.bool else x for x in self.tensors]


class _Calls(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, *groups):
        return [call.run(tensors) for call, tensors in zip(self.calls, groups, strict=True)]


def outcomes(calls):
    """Return for each call "ok", or what "refused" it, or the edge values on which it is "wrong"."""
    try:
        with diagnostics.quiet():
            groups = tuple([x.clone() for x in call.tensors] for call in calls)
            model = translation.to_onnx(torch.export.export(_Calls(calls).eval(), groups)).model
            optimizer.optimize(model)
    except Exception as error:
        if len(calls) == 1:
            return [f"refused: {diagnostics.summary(error)[:150]}"]
        return [outcomes([call])[0] for call in calls]
    for index, value in enumerate(model.graph.outputs):  # the extractor loses an output that is a constant
        model.graph.append(copy := ir.node("Identity", [value], outputs=[ir.Value(name=f"y{index}", type=value.type)]))
        model.graph.outputs[index] = copy.outputs[0]
    inputs, outputs = (iter(value.name for value in values) for values in (model.graph.inputs, model.graph.outputs))
    extractor, found = onnx.utils.Extractor(ir.to_proto(model)), []
    for call in calls:
        names = [next(inputs) for _ in call.tensors], [next(outputs) for _ in call.run(_copies(call.tensors))]
        found.append(_outcome(call, extractor.extract_model(*names), names[0]))
    return found


def _outcome(call, model, names):
    wrong = []
    for case, tensors in call.edge_values():
        if case in call.skipped:
            continue
        try:
            expected = call.run(_copies(tensors))
        except (RuntimeError, ValueError, IndexError, AssertionError):
            continue
        try:
            if case == "example":
                session = _session(model)
            actual = session.run(None, {name: x.contiguous().numpy() for name, x in zip(names, tensors, strict=True)})
        except Exception as error:
            if case == "example":  # verification would refuse this file
                return f"refused: {diagnostics.summary(error)[:150]}"
            wrong.append(f"{case} (raises)")
            continue
        for want, got, exact in zip(
            expected, map(torch.tensor, actual), _in_float64(call, tensors, expected), strict=True
        ):
            if difference := _difference(want, got, exact, call.absolute_error):
                wrong.append(f"{case} ({difference})")
                break
    return f"wrong: {', '.join(wrong)}" if wrong else "ok"


def _copies(tensors):
    return [x.clone() for x in tensors]


def _in_float64(call, tensors, otherwise):
    try:
        return call.run([x.double() if x.is_floating_point() else x.clone() for x in tensors])
    except (RuntimeError, ValueError):
        return otherwise


def _difference(want, got, exact, absolute_error):
    """Describe the worst element that is further off than the tolerance and eager's own rounding error allow."""
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
    excess = (want != got).double()
    if want.is_floating_point() and want.numel():
        want, got = want.double(), got.double()
        rounding = (want - exact).nan_to_num(0, 0, 0).abs().max() if exact.shape == want.shape else 0
        allowed = TOLERANCE * want.nan_to_num(0, 0, 0).abs().max() + 10 * rounding + absolute_error
        excess = ((want - got).abs() - allowed).nan_to_num(torch.inf)
        excess = excess.masked_fill((want == got) | want.isnan(), 0)
    if not excess.gt(0).any():
        return None
    worst = excess.argmax()
    return f"{got.flatten()[worst].item():.12g} for {want.flatten()[worst].item():.12g}"


def _session(model):
    """With ONNX Runtime's default optimizations, as a user has them."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
