"""Every use of torch's private compiler and autograd APIs. tests/compiler/test_torch.py fails when one changes.

Names in Dynamo and Inductor are looked up on first use, so that one which torch moves breaks nothing else.
Paths in comments are those of the upstream source that was read, in torch 2.13.
"""

import contextlib
import functools
import sys
import threading
import traceback
import typing
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace
from torch.utils import _python_dispatch, checkpoint

from lightning_forge._version import __version__
from lightning_forge.common._torch import CHECKPOINTED_CHILD, FSDP_CHILD
from lightning_forge.common.compiled import CompiledWrapper
from lightning_forge.common.edits import assigned
from lightning_forge.common.names import suggest

# What Dynamo looks for on a backend (`_dynamo/eval_frame.py`, `_optimize`).
BACKEND_ATTRIBUTES = ("__name__", "compiler_name", "get_compiler_config", "backend_ctx_ctor", "reset")
KERNEL_SUFFIXES = (".so", ".pyd")
# Part of every key in Inductor's caches, which know nothing of how this package prepares a graph.
CACHE_TAG = f"forge-{__version__}"
DATA_ATTRIBUTE = "_get_data_attr"  # the node that `tensor.data` becomes
ENTRY_PREFIX = "forge_region_"
_LOCK = threading.RLock()


def is_disabled(function: object) -> bool:
    """Whether `function` is decorated with `torch.compiler.disable`."""
    return bool(getattr(function, "_torchdynamo_disable", False))


def is_observed() -> bool:
    """Whether a tracer or a dispatch mode, such as a FLOP counter, is watching for eager operations."""
    is_traced = torch._C._is_tracing() or torch.compiler.is_exporting() or _symbolic_trace.is_fx_symbolic_tracing()
    return is_traced or torch._C._len_torch_dispatch_stack() > 0


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_global_module_hooks() -> bool:
    """Whether `register_module_forward_hook` or one of its like is in use."""
    return bool(nn.modules.module._has_any_global_hook())


def has_saved_tensor_hooks() -> bool:
    """Whether hooks take over what autograd saves, as under activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def ends_recomputation(error: BaseException) -> bool:
    """Whether activation checkpointing raised `error` because it has all the tensors that it needs."""
    return isinstance(error, checkpoint._StopRecomputationError)


def active_ddp() -> Any:
    """Return the `DistributedDataParallel` whose `forward` is running, or None."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def is_hook_wrapper(module: nn.Module) -> bool:
    """Whether `module` is a wrapper whose `forward` gathers shards or checkpoints, and must stay out of graphs."""
    return any(name in module._modules for name in (FSDP_CHILD, CHECKPOINTED_CHILD))


def compile_with(
    compiler: Callable[..., Any], function: Callable[..., Any], wrap_backend: Callable[[Any], Any], **arguments: Any
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return `compiler(function)`, and a function that runs the graphs which that has made but never traces.

    `wrap_backend` gets the backend after `torch.compile` has bound `mode` and `options` to it.
    """
    from torch._dynamo import eval_frame, lookup_backend, mutation_guard

    resolve, distribution = eval_frame.get_compiler_fn, torch.distributions.Distribution
    with (
        _LOCK,
        assigned(eval_frame, "get_compiler_fn", lambda name: resolve(wrap_backend(lookup_backend(name)))),
        # The first `torch.compile` of a process turns these checks off for good (`eval_frame.py`, `TorchPatcher`).
        # Workaround for torch>=2.11 (distribution_checks): https://github.com/pytorch/pytorch/pull/185438
        assigned(distribution, "_validate_args", distribution._validate_args),
    ):
        compiled = compiler(function, **arguments)
    set_callback, of_stance = torch._C._dynamo.eval_frame.set_eval_frame, eval_frame._callback_from_stance

    def look_up(*args: Any) -> Any:
        """This is `torch._dynamo.run`, without the bookkeeping that only a trace needs."""
        mutation_guard.GenerationTracker.generation += 1  # CUDA graphs tell one call from the next by it
        before = set_callback(of_stance(False))
        try:
            return function(*args)
        finally:
            set_callback(before)

    return compiled, look_up


def never_trace_alone(function: Callable[..., Any]) -> None:
    """Let a user's own `torch.compile` trace through `function`, but never start a trace in it or below it."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


@contextlib.contextmanager
def tracing(dynamic_sources: Iterable[str]) -> Iterator[None]:
    """Have Dynamo make one graph or raise, for one thread at a time. Integers that match a pattern are symbolic."""
    from torch._dynamo import config, variables
    from torch._dynamo.variables import functions, nn_module, optimizer

    cached, compiler = functions.WrapperUserFunctionVariable, torch.compiler.config
    call_cached, guard_forward = cached.call_function, nn_module.guard_to_detect_forward_monkeypatching

    def guard_unless_ours(source: Any, module: nn.Module) -> None:
        if not isinstance(vars(module).get("forward"), CompiledWrapper):
            guard_forward(source, module)

    def call_if_constant(self: Any, *args: Any) -> Any:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of the risk that is ruled out below
            result = call_cached(self, *args)
        if hasattr(self.wrapper_obj, "cache_info") and not result.is_python_constant():
            break_graph("a function under `functools.lru_cache`")
        return result

    with (
        _LOCK,
        config.patch(
            allow_unspec_int_on_nn_module=True,
            optimize_ddp=False,  # its pieces would reach the backend one by one, with no view of the whole graph
            rewrite_assert_with_torch_assert=False,  # on a GPU, a failed assertion would end the process
            skip_nnmodule_hook_guards=False,
            # Workaround for torch>=2.11 (changing_float): https://github.com/pytorch/pytorch/issues/197889
            specialize_float=True,  # Inductor freezes some symbolic floats, such as `alpha=`, with no guard
            suppress_errors=False,
            # Workaround for torch>=2.11 (numpy_draws)
            use_numpy_random_stream=True,  # or NumPy's draws would come from torch's generator
        ),
        compiler.patch(  # type: ignore[attr-defined]
            dynamic_sources=",".join(filter(None, [compiler.dynamic_sources, *dynamic_sources])),
            cache_key_tag=f"{compiler.cache_key_tag}{CACHE_TAG}",
        ),
        # Dynamo copies the state of a `random.Random` into the graph, with no guard (`variables/builder.py`).
        # Workaround for torch<2.16 (python_generator): https://github.com/pytorch/pytorch/issues/145445
        assigned(variables.misc.RandomVariable, "is_supported_random_obj", staticmethod(lambda generator: False)),
        # Merely reading an optimizer makes it capturable (`variables/optimizer.py`).
        # Workaround for torch<2.16 (capturable_optimizer)
        assigned(optimizer.OptimizerVariable, "__init__", lambda *args, **kwargs: break_graph("an optimizer")),
        # It ignores the cache, and so would compute the result again in every call (`variables/functions.py`).
        # Workaround for torch>=2.11 (cached_tensor): https://github.com/pytorch/pytorch/issues/152994
        assigned(cached, "call_function", call_if_constant),
        # Tracing through a wrapper guards on what it holds. A guard on its identity would keep blocks from sharing.
        assigned(nn_module, "guard_to_detect_forward_monkeypatching", guard_unless_ours),
        torch._dynamo.error_on_graph_break(True),
        _keeping_linalg_checks(),
    ):
        yield


@contextlib.contextmanager
def _keeping_linalg_checks() -> Iterator[None]:
    """Keep the operator that raises `LinAlgError`, which has no output and so passes for dead code.

    Workaround for torch<2.13 (linalg_error)
    """
    from torch._higher_order_ops import effects

    operator = "aten::_linalg_check_errors"
    with contextlib.ExitStack() as stack:
        if effects._get_effect(operator) is None:
            stack.callback(effects._register_effectful_op(operator, effects._EffectType.ORDERED).destroy)
        yield


def break_graph(what: str) -> None:
    """While Dynamo traces: end the trace, because the code uses `what`."""
    torch._dynamo.exc.unimplemented(gb_type=f"Use of {what}", context="", explanation="it runs as Python.", hints=[])


def is_graph_break(error: BaseException) -> bool:
    """Whether Dynamo raised `error` for code that a graph cannot hold."""
    exc = torch._dynamo.exc
    return isinstance(error, exc.Unsupported | exc.UserError | exc.UncapturedHigherOrderOpError)


def is_from_tracing(error: BaseException) -> bool:
    """Whether `error` arose before any graph ran: in Dynamo, or for want of one of its names."""
    frames = traceback.extract_tb(error.__traceback__)
    has_entered = any(frame.name.startswith(ENTRY_PREFIX) for frame in frames)
    return not has_entered or any(frame.filename.endswith("convert_frame.py") for frame in frames)


def user_stack(error: BaseException) -> list[traceback.FrameSummary]:
    """Return where in the traced code Dynamo was when it raised `error`."""
    return list(getattr(error, "real_stack", None) or [])


def _translator() -> Any:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()


def has_exception_handler() -> bool:
    """While Dynamo traces: whether the current line, or one that has called it, is in a `try` or `with` block."""
    frame = _translator().output.current_tx
    while frame is not None and not frame.current_instruction.exn_tab_entry:
        frame = frame.parent
    return frame is not None


has_exception_handler._dynamo_marked_constant = True  # type: ignore[attr-defined]  # `assume_constant_result`


class TraceFacts:
    """In a backend: what Dynamo knows of the Python code behind a graph.

    Attributes:
        values_read: The expressions for all Python values that the code has read.
        input_sources: The expression for each input of the graph.
        draws_in_python: Whether the code calls the `random` module.
        functions: The code of the functions that were traced.
        changed: The classes of the Python objects that the code changes.
        failed_guard: Why the earlier graphs did not fit, if there are any.
    """

    def __init__(self, graph: fx.GraphModule) -> None:
        output, inputs = _translator().output, graph.graph.find_nodes(op="placeholder")
        self.values_read = [guard.name for guard in output.guards]
        self.input_sources = [getattr(node.meta["grapharg"].source, "name", node.name) for node in inputs]
        self.draws_in_python = bool(output.random_calls)
        self.functions, effects = output.tracing_context.traced_code, output.side_effects
        existing = (one for one in effects._get_modified_vars() if one.source is not None)
        self.changed = {one.python_type() for one in existing if not effects.is_attribute_mutation(one)}
        self.failed_guard = torch._dynamo.utils.get_metrics_context()._metrics.get("recompile_reason")


def recompile_limit() -> int:
    """Return how many graphs Dynamo makes of one function."""
    return torch._dynamo.config.recompile_limit


def counts() -> tuple[int, int, int]:
    """Return how many traces this process has begun, and how many graphs Inductor has found in its cache and built."""
    traces, inductor = torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER, torch._dynamo.utils.counters["inductor"]
    return traces.total(), inductor["fxgraph_cache_hit"], inductor["fxgraph_cache_miss"]


@contextlib.contextmanager
def oldest_graph_first() -> Iterator[None]:
    """Keep Dynamo from preferring a newer graph that also fits.

    Workaround for torch>=2.11 (newest_graph_first): https://github.com/pytorch/pytorch/issues/166926
    """
    dynamo: Any = torch._C._dynamo.eval_frame
    dynamo._set_lru_cache(False)
    try:
        yield
    finally:
        dynamo._set_lru_cache(True)


@contextlib.contextmanager
def backend_settings() -> Iterator[None]:
    """Configure AOTAutograd and Inductor while one graph is compiled. The user's `options` go on top."""
    with (
        torch._functorch.config.patch(
            backward_pass_autocast="off",  # Lightning calls `backward` outside autocast
            donated_buffer=False,  # donating rules out `retain_graph=True`
            force_non_lazy_backward_lowering=True,  # so that it fails before the forward pass has run
        ),
        # With eager's random numbers, a call can be compared with eager, and repeated by it.
        torch._inductor.config.patch(fallback_random=True),
    ):
        yield


def has_memory_budget() -> bool:
    """Whether the backward pass may recompute any operation, random ones too, to save memory."""
    return torch._functorch.config.activation_memory_budget < 1


def example_value(node: Any) -> Any:
    """Return the fake value that Dynamo computed for a node."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def was_written(fake: Tensor, real: Tensor | None = None) -> bool:
    """Whether a fake tensor has been changed in place. Making one like `real` can itself count as a change."""
    if fake.is_inference() or not fake._version:
        return False
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        return real is None or fake._version > torch._subclasses.FakeTensorMode().from_tensor(real)._version


def versions(tensors: list[Tensor]) -> list[int]:
    """Return numbers that rise when the tensors are changed in place."""
    return [tensor._version for tensor in tensors]


def is_wrapper_subclass(tensor: Tensor) -> bool:
    """Whether `tensor` is of a subclass that is made to be compiled, as a DTensor is."""
    return _python_dispatch.is_traceable_wrapper_subclass(tensor)


def is_higher_order(target: object) -> bool:
    """Whether an operator takes graphs or kernels as arguments."""
    return isinstance(target, torch._ops.HigherOrderOperator)


def operator_library(target: object) -> str:
    """Return the namespace of a registered operator, and the package of any other function."""
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).partition(".")[0]
    return (getattr(target, "__module__", None) or "torch").partition(".")[0]


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def copies_of(tensors: list[Tensor]) -> Iterable[Tensor]:
    """Copy many small tensors with few kernels."""
    return torch._foreach_mul(tensors, 1)


def saved_by(node: Any) -> Iterator[Tensor]:
    """Yield the tensors that one of torch's own autograd nodes has saved."""
    for name in dir(node):
        if name.startswith("_saved_") and hasattr(type(node), f"_raw{name}"):
            with contextlib.suppress(RuntimeError):  # it has been overwritten since
                value = getattr(node, name)
                yield from (item for item in (value if isinstance(value, tuple) else [value]) if item is not None)


def replace_saved(node: Any, positions: Iterable[int], copy: Callable[[Tensor], Tensor]) -> None:
    """Have a compiled node keep copies of some of the tensors that it has saved."""
    saved = node._raw_saved_tensors
    for position in positions:
        saved[position].register_hooks(copy, lambda tensor: tensor)


def is_compiled_node(node: object) -> bool:
    """Whether an autograd node is the backward pass of a graph that AOTAutograd compiled."""
    return hasattr(getattr(node, "_forward_cls", None), "compiled_bw")


def allow_retain_graph(node: Any) -> None:
    """Record that a compiled node has no donated buffers. torch takes None for some (`runtime_wrappers.py`).

    Workaround for torch>=2.11 (late_retain_graph): https://github.com/pytorch/pytorch/pull/130580
    """
    if node._forward_cls.metadata.bw_donated_idxs is None:
        node._forward_cls.metadata.bw_donated_idxs = []


def running_node() -> Any:
    """In a hook: the autograd node that it is on."""
    return torch._C._current_autograd_node()


def backward_keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


@functools.cache
def inductor_modes() -> dict[str, dict[str, Any]]:
    """Return the options that each `mode` stands for."""
    return torch._inductor.list_mode_options()


def has_cuda_graphs_by_default() -> bool:
    """Whether Inductor's own config, or its environment variable, turns CUDA graphs on."""
    from torch._inductor import config

    return bool(config.triton.cudagraphs)


def inductor_options() -> list[str]:
    """Return the names that `options` takes."""
    return [*torch._inductor.list_options(), "guard_filter_fn"]


def check_inductor_options(options: dict[str, Any]) -> None:
    """Raise for an option that Inductor does not have, or a value of the wrong type."""
    names, config = inductor_options(), torch._inductor.config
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
        torch._dynamo.eval_frame.check_if_dynamo_supported()
    except RuntimeError as error:
        return str(error)
    return None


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
