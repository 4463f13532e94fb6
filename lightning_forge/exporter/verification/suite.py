"""Choosing the test cases on which an exported model is compared with the eager one."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lightning_forge.common.names import listing
from lightning_forge.errors import ExportError
from lightning_forge.exporter import compare, notes
from lightning_forge.exporter.inputs import edge_values, synthetic
from lightning_forge.exporter.inputs.axes import DynamicAxes, Group, resized
from lightning_forge.exporter.inputs.axis_inference import AxisInference, InferredAxes
from lightning_forge.exporter.inputs.examples import Examples
from lightning_forge.exporter.model import precision
from lightning_forge.exporter.model.interface import Interface, Tensors
from lightning_forge.exporter.model.reference import ReferenceModel
from lightning_forge.exporter.notes import Notes
from lightning_forge.exporter.settings import ExportSettings
from lightning_forge.exporter.verification import determinism, fast_path
from lightning_forge.exporter.verification.cases import CaseMaker, Expectation, TestCase

# A real batch is cut to as many rows as keep its inputs and outputs within this.
MAX_CASE_BYTES = 128 << 20
# A model with more weights than this is run on as few rows as make each check.
_HEAVY_WEIGHTS = 1 << 23
_FEW_ROWS = 4
_MAX_REAL_BATCHES = 4
# With more dynamic axes than this, several change size in each case.
_FEW_AXES = 4


@dataclasses.dataclass(frozen=True, eq=False)
class TestSuite:
    """The dynamic axes and the test cases of one exported method.

    Attributes:
        maker: Makes further cases.
        cases: The example, real batches, and inputs of other values and sizes.
        edge_cases: Inputs with edge values.
        repeated: The case that is run twice, and timed.
        real_inputs: Every batch that is known to be real data, whole. There may be none.
        trace_inputs: The inputs to trace with, in which no dynamic axis has size 1.
        notes: What making the cases showed, for the report of a file that passes them.
    """

    maker: CaseMaker
    cases: tuple[TestCase, ...]
    edge_cases: tuple[TestCase, ...]
    repeated: TestCase
    real_inputs: tuple[Tensors, ...]
    trace_inputs: Tensors
    eager_latency_ms: float
    notes: Notes = dataclasses.field(default_factory=Notes)

    @property
    def reference(self) -> ReferenceModel:
        """The model that gave the expected outputs."""
        return self.maker.reference

    @property
    def interface(self) -> Interface:
        """How the method is called."""
        return self.maker.interface

    @property
    def axes(self) -> DynamicAxes:
        """The dynamic axes."""
        return self.maker.axes


def build_suite(
    reference: ReferenceModel, examples: Examples, settings: ExportSettings, varied: Group = (), *, guess_lengths: bool
) -> TestSuite:
    """Run the model to make its test cases, inside `reference.ready()`. The axes `varied` are known to vary."""
    interface, is_explicit = examples.interface, not isinstance(settings.dynamic, str)
    is_heavy = sum(weight.numel() for weight in interface.target.owner.parameters()) > _HEAVY_WEIGHTS
    example = _example(reference, interface)
    given = [_required(reference, interface, f"check_inputs[{n}]", call) for n, call in enumerate(examples.checks)]
    calls = [example.tensors, *examples.checks, *examples.real]
    reference.errors.clear()
    inference = AxisInference(reference, interface, calls, example.expected)
    if is_explicit:
        inferred = InferredAxes(inference.listed(settings.dynamic))
    else:
        inferred = inference.infer(varied, guess_lengths=guess_lengths)

    cause = _quoted(reference.errors)
    maker = CaseMaker(reference, interface, inferred.axes, example)
    maker = dataclasses.replace(maker, example=_affordable(maker, example))
    reference.errors.clear()
    cases = [maker.example, *given, *_real_batches(maker, examples, is_heavy)]
    maker, other = _other_values(maker)
    cases += filter(None, [other, *_other_batch_sizes(maker, [*cases, *filter(None, [other])], inferred, is_heavy)])
    other = other or maker.example
    repeated = next((case for case in cases if is_heavy and case.label == f"{maker.axes.batch} 1"), other)
    cases += _other_sizes(maker, cases)
    if negated := synthetic.negated(repeated.tensors):
        cases += filter(None, [maker.first("negated values", [negated], Expectation.RUNS_WITHIN_CONSTRAINTS)])
    _check_axes_were_tested(maker, cases, is_explicit)
    cases += _distinct_sizes(maker, cases)
    trace_case = min(cases, key=lambda case: (_flaws(maker.axes, case), is_heavy * _rows(maker.axes, case.tensors)))
    trace_case = _past_a_cache(maker, trace_case, cases) or trace_case
    latency = determinism.check(reference, interface, repeated, cases)
    edge_cases = tuple(_edge_cases(maker, repeated, other, settings.file_dtype))

    fast_path.check(reference, interface, [*cases, *edge_cases])
    _note_axes(inferred)
    real = [call for call in examples.data if _fits(maker, call) and not _is_placeholder(call)]
    if not is_explicit and not any(axis == 0 for _, axis in maker.axes.names) and maker.axes.batch is None:
        notes.warn(
            f"{interface.target} runs at no other batch size than the example's{cause}, so the file's is fixed. "
            "Pass `dynamic=False` if that is intended."
        )
    return TestSuite(maker, tuple(cases), edge_cases, repeated, tuple(real), trace_case.tensors, latency)


def _example(reference: ReferenceModel, interface: Interface) -> TestCase:
    generator = torch.Generator().manual_seed(0)
    tensors = synthetic.without_garbage(interface.tensors, generator, strict=False)
    case = _required(reference, interface, "the example", tensors)
    if compare.has_nan(case.expected):  # as normalizing an example of zeros gives
        tensors = synthetic.without_garbage(tensors, generator, strict=True)
        case = _required(reference, interface, "the example", tensors)
    if reference.accuracy in precision.HALF:
        notes.note(f"The model did not run in float32, so the reference is in {reference.accuracy}.")
    if any(tensor is not interface.tensors[name] for name, tensor in tensors.items()):
        notes.note("The example's values are placeholders, so random ones were used instead.")
    return case


def _is_placeholder(tensors: Tensors) -> bool:
    """Whether a call is constant, as `torch.zeros` is, or holds what `torch.empty` has left."""
    cleaned = synthetic.without_garbage(tensors, torch.Generator(), strict=False)
    is_constant = all(not tensor.numel() or bool((tensor == tensor.flatten()[0]).all()) for tensor in tensors.values())
    return is_constant or any(tensor is not tensors[name] for name, tensor in cleaned.items())


def _required(reference: ReferenceModel, interface: Interface, label: str, tensors: Tensors) -> TestCase:
    return TestCase(label, tensors, reference.require(interface, tensors, label), Expectation.MUST_RUN)


def _quoted(errors: list[str]) -> str:
    return f" (it raised {errors[0]})" if errors else ""


def _rows(axes: DynamicAxes, tensors: Tensors) -> int:
    return axes.sizes(tensors)[axes.batch] if axes.batch else 0


def _with_rows(maker: CaseMaker, label: str, tensors: Tensors, rows: int) -> TestCase | None:
    """A case with the first `rows` rows of a call, if it has more."""
    if maker.axes.batch is None or _rows(maker.axes, tensors) <= rows:
        return None
    return maker.first(label, resized(maker.axes, tensors, {maker.axes.batch: rows}), Expectation.MUST_RUN)


def _affordable(maker: CaseMaker, case: TestCase) -> TestCase:
    """Cut a call that would fill the memory down to fewer rows."""
    rows = max(2, _rows(maker.axes, case.tensors) * MAX_CASE_BYTES // max(case.nbytes, 1))
    return _with_rows(maker, case.label, case.tensors, rows) or case


def _fits(maker: CaseMaker, tensors: Tensors) -> bool:
    """Whether a call differs from the example on dynamic axes only."""
    return all(
        (name, axis) in maker.axes.names or size == maker.example.tensors[name].shape[axis]
        for name, tensor in tensors.items()
        for axis, size in enumerate(tensor.shape)
    )


def _real_batches(maker: CaseMaker, examples: Examples, is_heavy: bool) -> Iterator[TestCase]:
    """The first few real calls, and each later one of evaluation that has new sizes."""
    seen = [maker.axes.sizes(examples.interface.tensors)]
    for number, tensors in enumerate(examples.real, 1):
        label, sizes = f"real batch {number}", maker.axes.sizes(tensors)
        if not _fits(maker, tensors):
            if number <= examples.evaluated:
                notes.note("Evaluation has batches of sizes that `dynamic=` does not allow.")
        elif number <= _MAX_REAL_BATCHES - examples.captured or (number <= examples.evaluated and sizes not in seen):
            seen.append(sizes)
            if is_heavy and (fewer := _with_rows(maker, f"{_FEW_ROWS} rows of {label}", tensors, _FEW_ROWS)):
                yield fewer
            elif (expected := maker.reference.attempt(maker.interface, tensors)) is not None:
                yield _affordable(maker, TestCase(label, tensors, expected, Expectation.MUST_RUN))
            else:
                notes.skip(label, maker.reference.errors[-1])


def _other_values(maker: CaseMaker) -> tuple[CaseMaker, TestCase | None]:
    """Make a case with other values. If the model runs on two rows, later cases have two as well."""
    if maker.axes.batch and _rows(maker.axes, maker.example.tensors) > 2:
        on_two_rows = dataclasses.replace(maker, few_rows={maker.axes.batch: 2})
        if case := on_two_rows.resized("other values", {}):
            return on_two_rows, case
    return maker, maker.resized("other values", {})


def _first_size(maker: CaseMaker, name: str, sizes: list[int]) -> TestCase | None:
    current = maker.axes.sizes(maker.example.tensors)[name]
    attempts = (maker.resized(f"{name} {size}", {name: size}) for size in dict.fromkeys(sizes) if 1 < size != current)
    return next(filter(None, attempts), None)


def _other_batch_sizes(
    maker: CaseMaker, cases: list[TestCase], inferred: InferredAxes, is_heavy: bool
) -> Iterator[TestCase | None]:
    if (batch := maker.axes.batch) is None:
        return
    size = _rows(maker.axes, maker.example.tensors)
    if not is_heavy:
        yield _first_size(maker, batch, [size + 3, 2 * size] if size < 16 else [size + 1, size + 2, size + 8])
    else:  # it is traced on its fewest rows, so any second size is larger
        seen = {_rows(maker.axes, case.tensors) for case in cases} - {1}
        if inferred.other_batch and not compare.has_nan(inferred.other_batch[1]):
            seen.add(rows := _rows(maker.axes, inferred.other_batch[0]))
            yield TestCase(f"{batch} {rows}", *inferred.other_batch, Expectation.RUNS_WITHIN_CONSTRAINTS)
        if len(seen) < 2:
            yield _first_size(maker, batch, [max(seen, default=2) + 1, 2 * max(seen, default=2)])
    if size != 1:
        yield maker.resized(f"{batch} 1", {batch: 1}, Expectation.MUST_RUN)


def _other_sizes(maker: CaseMaker, earlier: list[TestCase]) -> list[TestCase]:
    """Make each dynamic axis but the batch larger, smaller and 1."""
    sizes = maker.axes.sizes(maker.example.tensors)
    names = [name for name in sizes if name != maker.axes.batch]
    cases: list[TestCase | None] = []
    # Of many axes, those whose number has a bit set move together. Any two then move apart in some case.
    for bit in range(len(names).bit_length()) if len(names) > _FEW_AXES else ():
        moved = [name for number, name in enumerate(names, 1) if number >> bit & 1]
        label = f"sizes of {listing(moved, 2)}"
        cases.append(maker.resized(f"larger {label}", {name: sizes[name] + 3 for name in moved}))
        cases.append(maker.resized(f"smaller {label}", {name: max(sizes[name] // 2 | 1, 2) for name in moved}))
        cases.append(maker.resized(f"{label} at 1", dict.fromkeys(moved, 1), Expectation.MAY_RAISE))
    stuck = _stuck(maker, list(filter(None, cases)))
    for name in [name for name in names if name in stuck]:
        size = sizes[name]
        steps = (3, size, 32, 16, 8, 1)  # odd sizes first, then those that patches and strides divide
        cases.append(_first_size(maker, name, [size + step for step in steps]))
        cases.append(_first_size(maker, name, [size // 2 | 1, size // 2, *(size - step for step in steps)]))
        if size != 1:
            cases.append(maker.resized(f"{name} 1", {name: 1}, Expectation.MAY_RAISE))
    if len(stuck := _stuck(maker, [*earlier, *filter(None, cases)])) > 1:  # they may move only together
        label = f"larger {' and '.join(stuck)}"
        doubled = maker.resized(label, {name: sizes[name] * 2 for name in stuck})
        cases.append(doubled or maker.resized(label, {name: sizes[name] + 3 for name in stuck}))
    return list(filter(None, cases))


def _stuck(maker: CaseMaker, cases: list[TestCase]) -> list[str]:
    """The dynamic axes that have the example's size in every case."""
    seen = [maker.axes.sizes(case.tensors) for case in cases]
    example = maker.axes.sizes(maker.example.tensors)
    return [name for name, size in example.items() if all(sizes[name] == size for sizes in seen)]


def _check_axes_were_tested(maker: CaseMaker, cases: list[TestCase], is_explicit: bool) -> None:
    """Note each dynamic axis that the model took at one size only. If the user listed it, raise."""
    for name in _stuck(maker, cases):
        size, listed = maker.axes.sizes(maker.example.tensors)[name], _described(maker.axes.groups[name])
        if is_explicit:
            raise ExportError(
                f"`dynamic` frees {listed}, but {maker.interface.target} ran at no other size than {size}"
                f"{_quoted(maker.reference.errors)}. Free the axes that must match it too, give `check_inputs` of "
                "another size, or leave it fixed."
            )
        notes.note(f"No check had another size than {size} on {listed}.")


def _note_axes(inferred: InferredAxes) -> None:
    if guessed := [slot for name in inferred.axes.guessed for slot in inferred.axes.groups[name]]:
        notes.note(f"Made dynamic because the model accepts other lengths there: {_described(guessed)}.")
    if inferred.flexible:
        notes.note(
            f"Fixed at the example's size, although the model accepts others: {_described(inferred.flexible)}. "
            "`dynamic=` can change that."
        )


def _described(slots: Group | list[synthetic.Slot]) -> str:
    return listing([f"axis {axis} of `{name}`" for name, axis in slots], 6)


def _flaws(axes: DynamicAxes, case: TestCase) -> tuple[bool, bool]:
    """A tracer takes an axis of size 1 for one that broadcasts, and two axes of one size for the same axis."""
    sizes = list(axes.sizes(case.tensors).values())
    return min(sizes, default=2) < 2, len(set(sizes)) < len(sizes)


def _past_a_cache(maker: CaseMaker, chosen: TestCase, cases: list[TestCase]) -> TestCase | None:
    """A smaller case to trace with, if the model keeps a tensor for the `chosen` size and computes it for others."""

    def lengths(case: TestCase) -> list[int]:
        return [size for name, size in maker.axes.sizes(case.tensors).items() if name != maker.axes.batch]

    def count_cached(module: nn.Module) -> int:
        held = (*module.buffers(), *(value for layer in module.modules() for value in vars(layer).values()))
        return sum(isinstance(value, Tensor) and not sizes.isdisjoint(value.shape) for value in held)

    sizes = set(lengths(chosen))
    smaller = [case for case in cases if lengths(case) < lengths(chosen) and not any(_flaws(maker.axes, case))]
    if not smaller or not (before := count_cached(maker.reference.module)):
        return None
    maker.reference.attempt(maker.interface, smaller[0].tensors, replica := maker.reference.replica())
    return smaller[0] if count_cached(replica.module) < before else None


def _distinct_sizes(maker: CaseMaker, cases: list[TestCase]) -> list[TestCase]:
    """A case that is fit to trace with, if there is none yet."""
    if not all(any(_flaws(maker.axes, case)) for case in cases):
        return []
    sizes: dict[str, int] = {}
    for name, size in maker.axes.sizes(maker.example.tensors).items():
        sizes[name] = next(other for other in itertools.count(max(size, 2)) if other not in sizes.values())
    return list(filter(None, [maker.resized("distinct sizes above 1", sizes)]))


def _edge_cases(maker: CaseMaker, cheapest: TestCase, varied: TestCase, dtype: torch.dtype) -> Iterator[TestCase]:
    """Cases made from `cheapest`, but for padding, which needs the two rows of `varied`. Their outputs may hold NaN."""
    half = dtype in precision.HALF or maker.reference.accuracy in precision.HALF
    for ordinary, is_padding in ((cheapest, False), (varied, True)):
        for kind in edge_values.edge_values(ordinary.tensors, maker.axes, half_precision=half):
            guard: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
            if kind.label == edge_values.LARGE_INTEGERS:
                guard = edge_values.IntegersStayIntegers()  # type: ignore[no-untyped-call]
            if (kind.label == edge_values.PADDED_ROW) != is_padding or not kind.candidates:
                continue
            for tensors in kind.candidates:
                with guard:
                    expected = maker.reference.attempt(maker.interface, tensors)
                if expected is not None:
                    yield TestCase(kind.label, tensors, expected, Expectation.MAY_RAISE, ordinary)
                    break
            else:
                notes.skip(kind.label, maker.reference.errors[-1])
