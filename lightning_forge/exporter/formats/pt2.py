"""`torch.export` archives."""

import dataclasses
import functools
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.export.passes import move_to_device_pass

from lightning_forge.common._torch import tree_map
from lightning_forge.exporter import _torch, devices, diagnostics, notes
from lightning_forge.exporter.formats import archives
from lightning_forge.exporter.formats.base import Artifact, FileInfo
from lightning_forge.exporter.runtimes import pytorch
from lightning_forge.exporter.tracing import conditions, torch_export
from lightning_forge.exporter.tracing.base import Traced, TraceRequest
from lightning_forge.exporter.tracing.constraints import REFUSAL, ShapeConstraint

TRACERS = (torch_export.NON_STRICT, torch_export.STRICT)

load = pytorch.load_program
device_problem = devices.torch_problem

_STATE = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_KEPT_METADATA = ("val", "nn_module_stack", "torch_fn", "unbacked_bindings")


def convert(traced: Traced) -> Traced:
    """Copy the program, which `write` modifies."""
    with traced.program.copied() as program:
        return dataclasses.replace(traced, program=program)


def write(converted: Traced, constraints: list[ShapeConstraint], file: str) -> Artifact:
    """Save the program."""
    enforced = prepare(converted, constraints, devices.CPU)
    with diagnostics.quiet(), archives.opened_for_writing(converted.request, file) as writer:
        torch.export.save(converted.program, writer)
    return Artifact(enforced)


def prepare(converted: Traced, constraints: list[ShapeConstraint], device: torch.device) -> tuple[str, ...]:
    """Make the program check `constraints`, and return their texts. Drop its data, source paths and unused weights."""
    program, enforced = converted.program, conditions.essential(constraints)
    _torch.forget_conditions(program)
    _drop_unused_state(program)
    _note_libraries(program)
    # AOTInductor needs an example, but only for its sizes and dtypes.
    program.example_inputs = tree_map(lambda x: torch.zeros_like(x, device=device), program.example_inputs)
    if device != devices.CPU:  # before the checks are added, which on a GPU would be device-side asserts
        move_to_device_pass(program, device)
    _enforce(program, converted.request, enforced)
    for module in torch_export.graphs_of(program):
        for node in module.graph.nodes:
            node.meta = {key: value for key, value in node.meta.items() if key in _KEPT_METADATA}
    return tuple(constraint.text for constraint in enforced)


def inspect(file: str) -> FileInfo:
    """Read the dtype and the dynamic axes."""
    program = pytorch.read_program(file)
    inputs = {
        node.name: node.meta["val"]
        for node in torch_export.user_inputs(program)
        if isinstance(node.meta["val"], torch.Tensor)
    }
    dynamic = [
        (name, axis) for name, value in inputs.items() for axis, size in enumerate(value.shape) if type(size) is not int
    ]
    return FileInfo(archives.dtype_of([*inputs.values(), *program.state_dict.values()]), tuple(dynamic))


def _enforce(program: ExportedProgram, request: TraceRequest, enforced: list[ShapeConstraint]) -> None:
    """Put the checks first in the graph itself, where every way of running the program meets them."""
    graph, aten = program.graph, torch.ops.aten
    inputs = dict(zip(request.interface.names, torch_export.user_inputs(program), strict=True))

    def call(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node: fx.Node = graph.call_function(op, args, kwargs)
        with next(iter(inputs.values())).meta["val"].fake_mode:
            node.meta["val"] = op(*fx.node.map_arg(args, lambda operand: operand.meta["val"]), **kwargs)
        return node

    def emit(operation: str, *operands: Any) -> fx.Node:
        number = functools.partial(call, aten.scalar_tensor.default, dtype=torch.int64)
        if operation == "size":
            return number(call(aten.sym_size.int, inputs[operands[0]], operands[1]))
        if operation == "constant":
            return number(*operands)
        packet = getattr(aten, operation)
        return call(packet.Tensor if "Tensor" in packet.overloads() else packet.default, *operands)

    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for constraint in enforced:
            holds = conditions.express(constraint.condition, request.axes, emit)
            graph.call_function(aten._assert_async.msg, (holds, REFUSAL + constraint.text)).meta["val"] = None
    program.graph_module.recompile()


def _note_libraries(program: ExportedProgram) -> None:
    nodes = [node for module in torch_export.graphs_of(program) for node in module.graph.nodes]
    for operator in dict.fromkeys(node.target for node in nodes if hasattr(node.target, "overloadpacket")):
        if operator.namespace not in ("aten", "prims"):
            library = _torch.library_of(operator)
            notes.advise(f"The file calls the operator {operator.name()}, so import `{library}` before you load it.")


def _drop_unused_state(program: ExportedProgram) -> None:
    """A teacher network would double the file, and a queue of past batches is training data."""
    specs = program.graph_signature.input_specs
    for node, spec in list(zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)):
        if spec.kind in _STATE and not node.users:
            program.graph.erase_node(node)
            specs.remove(spec)
            program.state_dict.pop(str(spec.target), None)
            program.constants.pop(str(spec.target), None)
    program.graph_module.recompile()
