"""`torch.export` archives."""

import functools
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.export.passes import move_to_device_pass

from lightning_forge.common.pytree import tree_unflatten
from lightning_forge.exporter import conditions, devices, diagnosis, internals
from lightning_forge.exporter.formats import Choose, Declared, Job, Written, archives
from lightning_forge.exporter.formats.program import traced
from lightning_forge.exporter.interface import Interface, Tensors, on
from lightning_forge.exporter.limits import REFUSAL, Limit

TIED_TO_DEVICE = False

device_problem = devices.torch_problem

_STATE = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_KEPT_NOTES = ("val", "nn_module_stack", "torch_fn", "unbacked_bindings")


def write(job: Job, file: str, choose: Choose) -> Written:
    """Trace the model, and save it without its example, its source paths and the weights that it does not use."""
    with traced(job, flat=False) as trace:
        found = trace.limits()
    program, limits = trace.program, conditions.essential(choose(found))
    internals.forget_conditions(program)
    _enforce(program, job, limits)
    _drop_unused_state(program)
    program.example_inputs = None
    for graph in (each.graph for each in program.graph_module.modules() if isinstance(each, fx.GraphModule)):
        for node in graph.nodes:
            node.meta = {key: value for key, value in node.meta.items() if key in _KEPT_NOTES}
    with diagnosis.quiet(), archives.opened_for_writing(job, file) as writer:
        torch.export.save(program, writer)
    return Written(tuple(limit.text for limit in limits))


def rehearse(job: Job) -> list[str]:
    """Trace the model."""
    with traced(job, flat=False) as trace:
        trace.limits()
    return []


def inspect(file: str) -> Declared:
    """Read the dtype and the free axes."""
    program = _read(file)
    inputs = {node.name: node.meta["val"] for node in _inputs(program) if isinstance(node.meta["val"], torch.Tensor)}
    free = [
        (name, axis) for name, each in inputs.items() for axis, size in enumerate(each.shape) if type(size) is not int
    ]
    return Declared(archives.dtype_of([*inputs.values(), *program.state_dict.values()]), tuple(free))


def load(file: str, device: torch.device) -> "_Runtime":
    """Load the archive onto `device`."""
    return _Runtime(file, device)


class _Runtime(archives.TorchRuntime):
    def __init__(self, file: str, device: torch.device) -> None:
        super().__init__("torch.export", device)
        program = _read(file)
        self._spec = program.call_spec.in_spec
        self._module = (program if device.type == "cpu" else move_to_device_pass(program, device)).module()

    def run(self, interface: Interface, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        args, kwargs = tree_unflatten(on(tensors, self.device, dtype), self._spec)
        return self.outputs(interface, self._module(*args, **kwargs))


def _read(file: str) -> ExportedProgram:
    with diagnosis.quiet(), open(file, "rb") as reader:
        return torch.export.load(reader)


def _inputs(program: ExportedProgram) -> list[fx.Node]:
    placeholders = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in placeholders if spec.kind is InputKind.USER_INPUT]


def _enforce(program: ExportedProgram, job: Job, limits: list[Limit]) -> None:
    """Put the checks first in the graph itself, where every way of running the program meets them."""
    graph, aten = program.graph, torch.ops.aten
    inputs = dict(zip(job.interface.names, _inputs(program), strict=True))

    def call(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node: fx.Node = graph.call_function(op, args, kwargs)
        with next(iter(inputs.values())).meta["val"].fake_mode:
            node.meta["val"] = op(*fx.node.map_arg(args, lambda each: each.meta["val"]), **kwargs)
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
        for limit in limits:
            holds = conditions.spell(limit.condition, job.axes, emit)
            graph.call_function(aten._assert_async.msg, (holds, REFUSAL + limit.text)).meta["val"] = None
    program.graph_module.recompile()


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
