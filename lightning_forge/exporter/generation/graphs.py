"""The graphs that decoding needs, with their dynamic axes and their test cases.

The general search for dynamic axes cannot know that a mask is as long as the cache and the new tokens together, nor
that a cache may be empty, so both are stated here.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_forge.common import trees
from lightning_forge.exporter import _torch
from lightning_forge.exporter.calls import Call
from lightning_forge.exporter.generation import huggingface, prompts
from lightning_forge.exporter.generation.huggingface import GenerativeModel
from lightning_forge.exporter.inputs.axes import DynamicAxes, Group
from lightning_forge.exporter.model.huggingface_cache import CROSS, PAST, PRESENT
from lightning_forge.exporter.model.interface import Interface, Tensors
from lightning_forge.exporter.model.reference import ReferenceModel
from lightning_forge.exporter.model.targets import Target
from lightning_forge.exporter.tracing.constraints import Sizes
from lightning_forge.exporter.verification import determinism
from lightning_forge.exporter.verification.cases import CaseMaker, Expectation, TestCase
from lightning_forge.exporter.verification.suite import TestSuite

ENCODER = "encoder"
# The operator with which a file writes its cache in place, and what it cannot do.
IN_PLACE, IN_PLACE_LIMIT = "GroupQueryAttention", "a batch of 1 for several new tokens after a cache"
# transformers.js finds the batch axis of the cache by its name.
BATCH, NEW, CACHED, TOTAL, SOURCE = "batch_size", "sequence", "past_sequence", "total_sequence", "source_sequence"

# No two are equal and none is 1, so that a tracer takes no axis for another or for one that broadcasts.
_TRACE_SIZES = {BATCH: 2, NEW: 3, CACHED: 4, SOURCE: 5}
_DECODER_CASES = {
    "one token after a cache": {BATCH: 1, NEW: 1, CACHED: 6, SOURCE: 9},
    "one token for each of three rows": {BATCH: 3, NEW: 1, CACHED: 7, SOURCE: 12},
    "a prompt, with an empty cache": {BATCH: 3, NEW: 8, CACHED: 0, SOURCE: 6},
    "one token, with an empty cache": {BATCH: 1, NEW: 1, CACHED: 0, SOURCE: 1},
    "several tokens after a cache": {BATCH: 1, NEW: 3, CACHED: 5},
    "one token after one token": {BATCH: 1, NEW: 1, CACHED: 1},
}
_ENCODER_CASES = {"one row": {BATCH: 1, SOURCE: 8}, "three rows": {BATCH: 3, SOURCE: 7}}


class CacheInterface(Interface):
    """Names each input by its path with dots, as `past_key_values.0.key`."""

    def __init__(self, target: Target, arguments: Mapping[str, Any]) -> None:
        super().__init__(target, Call((), arguments))
        self.names = [".".join(map(str, path)) for path, _ in trees.tensors(self.arguments)]
        self.tensors = dict(zip(self.names, self.tensors.values(), strict=True))


@dataclasses.dataclass(frozen=True)
class Graph:
    """One file to export. The tensors of `interface` are real values, which are cut or repeated to other sizes."""

    interface: Interface
    axes: DynamicAxes

    def inputs(self, sizes: Sizes) -> Tensors:
        """Return inputs with the named axes at `sizes`, and the others as they are traced."""
        sizes, tensors = _TRACE_SIZES | sizes, dict(self.interface.tensors)
        if TOTAL in sizes:
            sizes[NEW] = max(min(sizes[NEW], sizes[TOTAL]), 1)
            sizes[CACHED] = max(sizes[TOTAL] - sizes[NEW], 0)
        sizes[TOTAL] = sizes[CACHED] + sizes[NEW]
        for (name, axis), label in self.axes.names.items():
            length = tensors[name].shape[axis]
            # Padding is on the left, so every row has tokens at the end.
            start = 0 if label == BATCH else -sizes[TOTAL if label == CACHED else label]
            tensors[name] = tensors[name].index_select(axis, torch.arange(start, start + sizes[label]) % length)
        return tensors


@dataclasses.dataclass(frozen=True)
class _GraphCases(CaseMaker):
    """Makes the further cases that a trace's shape constraints call for, with sizes that fit each other."""

    def _candidates(self, label: str, sizes: Sizes) -> Iterator[Tensors]:
        yield Graph(self.interface, self.axes).inputs(sizes)


def build_graphs(reference: ReferenceModel, model: GenerativeModel, prompt: Tensors) -> list[Graph]:
    """Return the decoder, and then the encoder if there is one. Raises `ExportError` for another kind of cache."""
    width = run(reference, model.path, huggingface.probe, prompt)["encoded"].shape[-1]
    if not model.has_encoder:
        past = _layers(run(reference, model.path, huggingface.decode, prompt | {PAST: []}), PRESENT)
        return [_graph(reference, model, "", huggingface.decode, prompt | {PAST: past})]
    cross = _layers(run(reference, model.path, huggingface.encode, prompt), CROSS)
    rows = len(prompt[model.input_name])
    ids = torch.randint(model.vocabulary, (rows, 8), generator=torch.Generator().manual_seed(0))
    arguments: dict[str, Any] = {"input_ids": ids, PAST: [], CROSS: cross, "encoded_width": width}
    arguments |= {"encoder_attention_mask": prompt["attention_mask"]} if "attention_mask" in prompt else {}
    arguments[PAST] = _layers(run(reference, model.path, huggingface.decode_encoded, arguments), PRESENT)
    return [
        _graph(reference, model, "", huggingface.decode_encoded, arguments),
        _graph(reference, model, ENCODER, huggingface.encode, prompt),
    ]


def build_suite(reference: ReferenceModel, model: GenerativeModel, graph: Graph, real: list[Tensors]) -> TestSuite:
    """Run the model on the sizes that decoding meets, inside `reference.ready()`."""
    interface, is_encoder = graph.interface, graph.interface.target.key == ENCODER
    sizes = {"the example": {}, **(_ENCODER_CASES if is_encoder else _DECODER_CASES)}
    if not is_encoder:
        cached = min(prompts.long_length(model), (model.max_length or 1 << 62) - 1)
        sizes[f"one token after {cached}"] = {BATCH: 1, NEW: 1, CACHED: cached}
    inputs = {label: graph.inputs(chosen) for label, chosen in sizes.items()}
    cases = [
        TestCase(label, tensors, reference.require(interface, tensors, label), Expectation.MUST_RUN)
        for label, tensors in inputs.items()
    ]
    empty = {name: tensor for name, tensor in graph.inputs({BATCH: 1, CACHED: 0}).items() if name.startswith(PAST)}
    return TestSuite(
        maker=_GraphCases(reference, interface, graph.axes, cases[0]),
        cases=tuple(cases),
        edge_cases=(),
        repeated=cases[1],
        real_inputs=tuple(prompt | empty for prompt in real if is_encoder or not model.has_encoder),
        trace_inputs=cases[0].tensors,
        eager_latency_ms=determinism.check(reference, interface, cases[1], cases),
    )


def in_place_suite(suite: TestSuite) -> TestSuite:
    """Return the cases whose cache has the same layout in a file that writes it in place. Decoding tests the rest."""

    def fits(tensors: Tensors) -> bool:
        (rows, new), mask = tensors["input_ids"].shape, tensors["attention_mask"]
        return bool(mask.all()) and (rows == 1 or new in (1, mask.shape[1]))

    return dataclasses.replace(suite, cases=tuple(case for case in suite.cases if fits(case.tensors)))


def run(
    reference: ReferenceModel, path: str, function: Callable[..., Tensors], arguments: Mapping[str, Any]
) -> Tensors:
    """Return `function(submodule, **arguments)` as the reference computes it. With fake weights that is zeros."""
    interface = CacheInterface(_target(reference, path, "", function), arguments)
    outputs = reference.require(interface, interface.tensors, "a prompt")
    return {name.removesuffix("_out"): _torch.zeros_if_fake(output) for name, output in outputs.items()}


def _target(reference: ReferenceModel, path: str, key: str, function: Callable[..., Tensors]) -> Target:
    owner = reference.module.get_submodule(path)
    return Target(key, owner, path, f"{path or type(owner).__name__}.{function.__name__.partition('_')[0]}", function)


def _graph(
    reference: ReferenceModel,
    model: GenerativeModel,
    key: str,
    function: Callable[..., Tensors],
    arguments: Mapping[str, Any],
) -> Graph:
    interface = CacheInterface(_target(reference, model.path, key, function), arguments)
    groups: dict[str, Group] = {BATCH: tuple((name, 0) for name in interface.names)}
    lengths = {"input_ids": (1, NEW), "attention_mask": (1, TOTAL), PAST: (2, CACHED)} if key != ENCODER else {}
    if model.input_name == "input_ids":
        source = {"input_ids": 1, "attention_mask": 1, "encoder_attention_mask": 1, CROSS: 2}
        lengths = {name: (axis, SOURCE) for name, axis in source.items()} | lengths
    for name in interface.names:
        if (argument := name.partition(".")[0]) in lengths:
            axis, label = lengths[argument]
            groups[label] = (*groups.get(label, ()), (name, axis))
    return Graph(interface, DynamicAxes(groups, BATCH))


def _layers(outputs: Tensors, prefix: str) -> list[dict[str, Tensor]]:
    """The cache among flat outputs, as the decoder takes it."""
    count = sum(name.startswith(f"{prefix}.") for name in outputs) // 2
    return [{kind: outputs[f"{prefix}.{index}.{kind}"] for kind in ("key", "value")} for index in range(count)]
