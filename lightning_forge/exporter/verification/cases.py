"""A test case, and how one is made from the example."""

import dataclasses
import enum
import itertools
import zlib
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from lightning_forge.exporter import compare, notes
from lightning_forge.exporter.inputs import synthetic
from lightning_forge.exporter.inputs.axes import DynamicAxes, resized
from lightning_forge.exporter.model.interface import Interface, Tensors
from lightning_forge.exporter.model.reference import ReferenceModel


class Expectation(enum.Enum):
    """Whether the exported model must run a test case, or may raise. It may never give a wrong result."""

    MUST_RUN = enum.auto()
    RUNS_WITHIN_CONSTRAINTS = enum.auto()  # it may raise for sizes that a declared shape constraint excludes
    MAY_RAISE = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class TestCase:
    """Inputs, and the model's outputs on them.

    Attributes:
        ordinary: For a case of edge values, the ordinary case that it was made from.
    """

    label: str
    tensors: Tensors
    expected: Tensors
    expectation: Expectation
    ordinary: "TestCase | None" = None

    @property
    def is_well_defined(self) -> bool:
        """Whether every expected output holds floats and no NaN. Integers may flip on a rounding error."""
        return all(map(compare.is_inexact, self.expected.values())) and not compare.has_nan(self.expected)

    @property
    def nbytes(self) -> int:
        """The size of the inputs and outputs."""
        return sum(tensor.nbytes for tensor in (*self.tensors.values(), *self.expected.values()))


@dataclasses.dataclass(frozen=True)
class CaseMaker:
    """Makes test cases from an example. Use it inside `reference.ready()`.

    Attributes:
        few_rows: The size of the batch axis in cases that are about another axis.
    """

    reference: ReferenceModel
    interface: Interface
    axes: DynamicAxes
    example: TestCase
    few_rows: dict[str, int] = dataclasses.field(default_factory=dict)

    def first(self, label: str, candidates: Iterable[Tensors], expectation: Expectation) -> TestCase | None:
        """Return a case for the first inputs that the model accepts. NaN counts as a refusal, unless it is usual."""
        cause = ""
        for tensors in candidates:
            expected = self.reference.attempt(self.interface, tensors)
            if expected is not None and set(compare.has_nan(expected)) <= set(compare.has_nan(self.example.expected)):
                return TestCase(label, tensors, expected, expectation)
            cause = cause or ("NaN in its outputs" if expected is not None else self.reference.errors[-1])
        if cause:
            notes.skip(label, cause)
        return None

    def resized(
        self, label: str, sizes: dict[str, int], expectation: Expectation = Expectation.RUNS_WITHIN_CONSTRAINTS
    ) -> TestCase | None:
        """Return a case with the named axes at `sizes` and with other values, if the model accepts such inputs."""
        return self.first(label, self._candidates(label, sizes), expectation)

    def shaped(self, sizes: dict[str, int]) -> Tensors:
        """Return inputs with the named axes at `sizes`, without running the model."""
        return next(self._candidates("", sizes))

    def _candidates(self, label: str, sizes: dict[str, int]) -> Iterator[Tensors]:
        generator = torch.Generator().manual_seed(zlib.crc32(label.encode()))
        tables = (layer.num_embeddings for layer in self.reference.module.modules() if isinstance(layer, nn.Embedding))
        vocabulary = next(tables, None)
        for shaped in resized(self.axes, self.example.tensors, self.few_rows | sizes):
            fresh = synthetic.refreshed(shaped, generator, vocabulary)
            yield from itertools.islice(fresh, 1)
            if self.reference.attempt(self.interface, shaped) is not None:  # the values were at fault, not the sizes
                yield from fresh
