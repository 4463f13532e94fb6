"""Every use of torch's private compiler and autograd APIs. tests/compiler/test_torch.py fails when one changes.

Paths in comments are those of the upstream source that was read, in torch 2.13.
"""

import contextlib
import dataclasses
import functools
import inspect
import logging
import sys
import traceback
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch._dynamo
from torch import Tensor, fx, nn
from torch._dynamo import convert_frame, eval_frame, exc, symbolic_convert, utils
from torch._dynamo.variables.misc import RandomVariable
from torch._functorch import config as aot_config
from torch.fx import _symbolic_trace
from torch.utils import _python_dispatch

from lightning_forge.common.arguments import suggest

F = TypeVar("F", bound=Callable[..., Any])

GraphBreak = (exc.Unsupported, exc.UserError)
CompilerFailure = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)
SkipFrame = exc.SkipFrame
# What Dynamo looks for on a backend (`_dynamo/eval_frame.py`, `_optimize`).
BACKEND_ATTRIBUTES = ("__name__", "compiler_name", "get_compiler_config", "backend_ctx_ctor", "reset")
KERNEL_SUFFIXES = (".so", ".pyd")
# Part of every key in Inductor's caches. The keys know nothing of `aot_settings`, so change this whenever those do.
_CACHE_TAG = "forge4"
_log = logging.getLogger(__name__)

# Newer releases can give each `torch.compile` call a recompile limit of its own.
ISOLATION: dict[str, Any] = dict.fromkeys(
    {"isolate_recompiles"} & set(inspect.signature(torch.compile).parameters), True
)


def inline_only(function: F) -> F:
    """Let Dynamo trace through `function`, but never compile it as a frame of its own."""
    eval_frame.skip_code(function.__code__)
    return function


def is_disabled(function: object) -> bool:
    """Whether `function` is decorated with `torch.compiler.disable`."""
    return bool(getattr(function, "_torchdynamo_disable", False))


def is_observed() -> bool:
    """Whether a tracer or a dispatch mode, such as a FLOP counter, is watching for eager operations."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return bool(
        torch._C._is_tracing()
        or torch.compiler.is_exporting()
        or _symbolic_trace.is_fx_symbolic_tracing()
        or any(not mode.ignore_compile_internals() for mode in modes)
    )


def is_in_backward() -> bool:
    """Whether autograd is running, as it is while activation checkpointing recomputes."""
    return bool(torch._C._current_graph_task_id() != -1)


def may_be_recomputed() -> bool:
    """While Dynamo traces: whether the backward pass may run the current code again, as under checkpointing."""
    tracer = symbolic_convert.InstructionTranslator.current_tx().output.current_tracer
    return tracer.parent is not None or aot_config.activation_memory_budget < 1


def is_in_ddp() -> bool:
    """Whether DDP's `forward` is running. Dynamo then splits each graph at the gradient buckets."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def has_global_module_hooks() -> bool:
    """Whether `register_module_forward_hook` or one of its like is in use."""
    return bool(nn.modules.module._has_any_global_hook())


def is_hook_wrapper(module: nn.Module) -> bool:
    """Whether `module` is a wrapper whose `forward` gathers shards or checkpoints, and must stay out of graphs."""
    return any(name in module._modules for name in ("_fsdp_wrapped_module", "_checkpoint_wrapped_module"))


@contextlib.contextmanager
def _assigned(*settings: tuple[Any, str, Any]) -> Iterator[None]:
    """Set attributes for a block. `config.patch` leaves a context variable behind, which adds up over a long run."""
    before = [
        (owner, name, (vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)))
        for owner, name, _ in settings
    ]
    try:
        for owner, name, value in settings:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)


@contextlib.contextmanager
def dynamo_settings(dynamic_sources: Iterable[str], *, one_graph: bool) -> Iterator[None]:
    """Configure Dynamo for one call. Integers whose source matches a pattern are symbolic at once.

    With `one_graph`, a graph break or a failure raises. Without it, a function that fails to compile runs eagerly.
    """
    dynamo, compiler = torch._dynamo.config, torch.compiler.config
    with (
        _assigned(
            (dynamo, "allow_unspec_int_on_nn_module", True),
            (dynamo, "skip_nnmodule_hook_guards", False),
            (dynamo, "use_numpy_random_stream", True),  # or NumPy's draws would come from torch's generator
            (dynamo, "suppress_errors", not one_graph),
            (compiler, "dynamic_sources", ",".join(filter(None, [compiler.dynamic_sources, *dynamic_sources]))),
            (compiler, "cache_key_tag", f"{compiler.cache_key_tag}{_CACHE_TAG}".replace(2 * _CACHE_TAG, _CACHE_TAG)),
            # Dynamo copies the state of a `random.Random` into the graph, with no guard (`variables/builder.py`).
            (RandomVariable, "is_supported_random_obj", staticmethod(lambda generator: False)),
            (convert_frame.log, "filters", [*convert_frame.log.filters, _is_worth_printing]),
        ),
        torch._dynamo.error_on_graph_break(one_graph),
    ):
        yield


def _is_worth_printing(record: logging.LogRecord) -> bool:
    """Move the traceback of a suppressed error to our debug log. The user gets one warning about it."""
    if is_suppressed := str(record.msg).startswith("WON'T CONVERT"):
        _log.debug("%s", record.msg, exc_info=record.exc_info)
    return not is_suppressed


def aot_settings(joint_pass: Callable[..., fx.GraphModule]) -> contextlib.AbstractContextManager[None]:
    """Configure AOTAutograd while one graph is compiled (`_functorch/config.py`)."""
    return _assigned(
        # Inductor applies the positions of donated buffers to subgraphs too, and so overwrites their weights
        # (`_inductor/graph.py`, `bw_donated_idxs`). They also rule out `retain_graph=True`.
        (aot_config, "donated_buffer", False),
        # A backward pass that cannot be compiled then fails before the forward pass has run.
        (aot_config, "force_non_lazy_backward_lowering", True),
        (aot_config, "backward_pass_autocast", "off"),  # Lightning calls `backward` outside autocast
        (
            aot_config,
            "joint_custom_pass",
            joint_pass if aot_config.joint_custom_pass is None else aot_config.joint_custom_pass,
        ),
    )


def without_buffer_reuse() -> contextlib.AbstractContextManager[None]:
    """Keep Inductor from writing into memory that it takes to be free, while a graph with subgraphs is compiled.

    A subgraph returns the inputs that its backward pass needs, and Inductor does not know that those are the same
    memory (`_inductor/ir.py`, `InvokeSubgraph`).
    """
    from torch._inductor import config

    return _assigned((config, "allow_buffer_reuse", False), (config, "inplace_buffers", False))


def backends_wrapped(wrap: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
    """Make `torch.compile` use `wrap(backend)`, after it has bound `mode` and `options` to the backend."""
    resolve = eval_frame.get_compiler_fn
    return _assigned((eval_frame, "get_compiler_fn", lambda name: resolve(wrap(torch._dynamo.lookup_backend(name)))))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_first_in_trace() -> bool:
    """While Dynamo traces: whether this is the first call of this function in the graph."""
    marks = vars(symbolic_convert.InstructionTranslator.current_tx().output)
    is_first, marks["forge_seen"] = "forge_seen" not in marks, True
    return is_first


def traced_length(items: list[Any]) -> int | None:
    """In a backend: how long the traced code leaves `items`, or None if it never saw it (`_dynamo/side_effects.py`)."""
    traced = symbolic_convert.InstructionTranslator.current_tx().output.side_effects.id_to_variable.get(id(items))
    return len(traced.items) if hasattr(traced, "items") else None  # type: ignore[union-attr]


def is_recompile_limit(error: BaseException) -> bool:
    """Whether Dynamo raised `error` because it will not compile a function yet again."""
    return "recompile limit" in str(error).partition("\n")[0]


def graph_end() -> tuple[str, list[traceback.FrameSummary]]:
    """In a backend: why and where Dynamo ended the graph."""
    end: Any = symbolic_convert.InstructionTranslator.current_tx().output.compile_subgraph_reason
    return end.reason, end.user_stack


def example_value(node: Any) -> Any:
    """Return the fake value that Dynamo computed for a node."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def was_written(value: object) -> bool:
    """Whether a fake tensor has been changed in place."""
    return isinstance(value, Tensor) and not value.is_inference() and value._version > 0


def subgraph_calls(graph: fx.GraphModule) -> list[tuple[Any, list[Any], Sequence[Any]]]:
    """Return the subgraph, the fake operands and the fake results of each call of a `nested_compile_region`."""
    calls = graph.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph)
    return [
        (getattr(graph, node.args[0].target), list(map(example_value, node.args[2:])), example_value(node))
        for node in calls
    ]


class EagerInterpreter(fx.Interpreter):
    """Runs one of Dynamo's graphs with plain autograd. The operator that calls a subgraph would compile it."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.extra_traceback = False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.higher_order.invoke_subgraph:
            return args[0](*args[2:])
        return super().call_function(target, args, kwargs)


def tangents(joint: fx.GraphModule) -> list[fx.Node]:
    """Return the inputs of a joint graph that hold its outputs' gradients (`_functorch/partitioners.py`)."""
    return [node for node in joint.graph.find_nodes(op="placeholder") if "tangents" in str(node.target)]


def insert_node(graph: fx.Graph, operator: Any, args: Any, kwargs: dict[str, Any], *, backward: bool) -> fx.Node:
    """Add a node to a joint graph, with the metadata that the partitioner reads."""
    node = graph.call_function(operator, args, kwargs)
    with torch._guards.TracingContext.get().fake_mode:  # type: ignore[union-attr]
        value = operator(*fx.map_arg(args, lambda argument: argument.meta["val"]), **kwargs)
    node.meta.update(val=value, partitioner_tag="is_backward" if backward else "is_forward")
    return node


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_compiled_node(node: object) -> bool:
    """Whether an autograd node is the backward pass of a graph that AOTAutograd compiled."""
    return type(node).__name__ == "CompiledFunctionBackward"


def allow_retain_graph(node: Any) -> None:
    """Record that a compiled node has no donated buffers. torch takes None for some (`runtime_wrappers.py`)."""
    if node._forward_cls.metadata.bw_donated_idxs is None:
        node._forward_cls.metadata.bw_donated_idxs = []


def backward_keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def after_backward(function: Callable[[], None]) -> None:
    """Call `function` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def gradient_hooks(node: object) -> dict[int, Any]:
    """Return what `Tensor.register_hook` has put on the leaf that an autograd node accumulates into."""
    return getattr(getattr(node, "variable", None), "_backward_hooks", None) or {}


def eager_randomness() -> contextlib.AbstractContextManager[Any]:
    """Make Inductor draw the numbers that eager draws. A dropout mask follows the memory layout, so that stays too."""
    from torch._inductor import config

    return config.patch(fallback_random=True, layout_optimization=False)  # type: ignore[no-any-return]


@functools.cache
def inductor_modes() -> dict[str, dict[str, Any]]:
    """Return the options that each `mode` stands for."""
    from torch._inductor import list_mode_options

    return list_mode_options()


def inductor_options() -> list[str]:
    """Return the names that `options` takes."""
    from torch._inductor import list_options

    return [*list_options(), "guard_filter_fn"]


def check_inductor_options(options: dict[str, Any]) -> None:
    """Raise for an option that Inductor does not have, or a value of the wrong type."""
    from torch._inductor import config

    names = inductor_options()
    for name, value in options.items():
        if name not in names:
            raise ValueError(
                f"Inductor has no option {name!r}.{suggest(name, names)} `torch._inductor.list_options()` lists them."
            )
        expected = object if name == "guard_filter_fn" else config.get_type(name)  # type: ignore[attr-defined]
        if typing.get_origin(expected) is None and not isinstance(value, expected):
            raise TypeError(f"The option {name!r} must be of type {expected.__name__}, not {value!r}.")


def context_arguments(context: Any) -> dict[str, Any]:
    """Return the arguments of the `torch.compile` call that made a wrapper's `dynamo_ctx`."""
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    arguments = {"fullgraph": bool(context.fullgraph), "dynamic": context._dynamic}
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        mode = next((name for name, options in inductor_modes().items() if options == backend.config), None)
        if not backend.config:
            return arguments
        return arguments | ({"mode": mode} if mode else {"options": dict(backend.config)})
    if isinstance(backend, torch._TorchCompileWrapper):
        named = backend.compiler_name in torch.compiler.list_backends(exclude_tags=())
        same = named and torch._dynamo.lookup_backend(backend.compiler_name) is backend.compiler_fn
        return arguments | backend.kwargs | {"backend": backend.compiler_name if same else backend.compiler_fn}
    return arguments | {"backend": backend}


def dynamo_problem() -> str | None:
    """Return why Dynamo cannot run in this interpreter, if it cannot."""
    try:
        eval_frame.check_if_dynamo_supported()
    except RuntimeError as error:
        return str(error)
    return None


def cpp_compiler() -> str | None:
    """Return the C++ compiler that Inductor will call, or None if there is none."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        return get_cpp_compiler()
    except (RuntimeError, OSError):
        return None


def has_triton() -> bool:
    """Whether Triton is installed and supports this machine's GPU."""
    from torch.utils import _triton

    return _triton.has_triton()


@dataclasses.dataclass(frozen=True)
class FrameRecord:
    """One attempt by Dynamo to compile a frame, or the later compilation of its backward pass."""

    compile_id: str
    function: str
    file: str
    line: int
    seconds: float
    recompile_reason: str | None
    failure: str | None
    is_graph_break: bool
    failed_at: tuple[str, int] | None


class Activity:
    """Reads what Dynamo has done since the last reading, from the records that it keeps for the whole process."""

    def __init__(self) -> None:
        self._last: object = None
        self._breaks = 0
        self._counts = (0, 0, 0)
        self.read()

    def is_new(self) -> bool:
        """Whether there is anything to read. This is cheap enough for every step."""
        records = utils.get_compilation_metrics()
        return bool(records) and records[-1] is not self._last

    def read(self) -> tuple[list[FrameRecord], list[tuple[str, list[traceback.FrameSummary]]], tuple[int, ...]]:
        """Return the attempts, the graph breaks with their stacks, and the counts of graphs, cache hits and misses."""
        records = utils.get_compilation_metrics()
        start = next((index + 1 for index, record in enumerate(records) if record is self._last), 0)
        reasons = utils.graph_break_reasons
        breaks = reasons[self._breaks if self._breaks <= len(reasons) else 0 :]
        breaks = [found for found in breaks if not found.reason.startswith("DDPOptimizer")]  # splits at the buckets
        inductor = utils.counters["inductor"]
        counts = utils.counters["stats"]["unique_graphs"], inductor["fxgraph_cache_hit"], inductor["fxgraph_cache_miss"]
        added = tuple(now - before if now >= before else now for now, before in zip(counts, self._counts, strict=True))
        self._last, self._breaks, self._counts = records[-1] if records else None, len(reasons), counts
        return list(map(_attempt, records[start:])), [(found.reason, found.user_stack) for found in breaks], added


def _attempt(record: Any) -> FrameRecord:
    file, line = record.fail_user_frame_filename, record.fail_user_frame_lineno
    return FrameRecord(
        compile_id=str(record.compile_id),
        function=record.co_name or "",
        file=record.co_filename or "",
        line=record.co_firstlineno or 0,
        seconds=(record.duration_us or 0) / 1e6,
        recompile_reason=record.recompile_reason,
        failure=record.fail_reason,
        is_graph_break=any(name in str(record.fail_type) for name in ("Unsupported", "UserError", "SkipFrame")),
        failed_at=(file, line) if file and line else None,
    )


def user_stack(error: BaseException) -> list[traceback.FrameSummary]:
    """Return where in the traced code Dynamo was when it raised `error`."""
    return list(getattr(error, "real_stack", None) or [])


def inductor_folder() -> Path:
    """Return the folder of Inductor's own cache."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def used_cache_files() -> set[Path]:
    """Return the files in Inductor's folder that this process has written or read.

    `torch.compiler.save_cache_artifacts` is not used, because it leaves out built C++ kernels, and what it returns
    on a second call loads without the graphs of the first.
    """
    from torch.compiler._cache import CacheArtifactManager

    folder = inductor_folder()
    modules = [module for name, module in list(sys.modules.items()) if name.endswith(".kernel") and module]
    found = {path for module in modules if (path := Path(vars(module).get("__file__") or "")).suffix in KERNEL_SUFFIXES}
    if any(path.is_relative_to(folder) for path in found):
        for suffix in KERNEL_SUFFIXES:  # the probes for vector instructions
            found.update(folder.glob("??/" + "?" * 52 + suffix))
    for artifact in CacheArtifactManager._seen_artifacts:
        key = artifact.key
        patterns = {"inductor": f"fxgraph/{key[1:3]}/{key}/*", "aot_autograd": f"aotautograd/{key}/*", "autotune": key}
        if pattern := patterns.get(artifact.type()):
            found.update(folder.glob(pattern))
    return {path for path in found if path.is_relative_to(folder) and path.is_file() and path.name[0] != "."}


def announce_kernel(path: Path) -> None:
    """Tell Inductor of a built C++ kernel. It would precompile its headers before it noticed the file."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache as Kernels

    key, *suffixes = path.name.split(".")
    if suffixes[:1] == ["main"]:
        Kernels.cache.setdefault(key, functools.partial(Kernels._load_library, str(path), key))
