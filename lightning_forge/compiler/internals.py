"""Every use of torch's private compiler APIs. tests/compiler/test_internals.py fails when one changes."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import traceback
import typing
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch._dynamo
from torch._dynamo import eval_frame, exc, symbolic_convert, utils
from torch.fx import _symbolic_trace
from torch.utils import _python_dispatch

from lightning_forge.common.arguments import suggest

F = TypeVar("F", bound=Callable[..., Any])

Untraceable = (exc.Unsupported, exc.UserError, exc.UncapturedHigherOrderOpError)
CompilerFailed = (exc.ShortenTraceback, exc.InternalTorchDynamoError, exc.FailOnRecompileLimitHit)
AnyCompileFailure = (exc.TorchDynamoException, *CompilerFailed)

graph_break = torch._dynamo.graph_break
error_on_graph_break = torch._dynamo.error_on_graph_break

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
    from torch._functorch import config

    tracer = symbolic_convert.InstructionTranslator.current_tx().output.current_tracer
    return tracer.parent is not None or config.activation_memory_budget < 1


def is_in_ddp() -> bool:
    """Whether DDP's `forward` is running. Dynamo then splits each graph at the gradient buckets."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


@contextlib.contextmanager
def dynamo_settings(dynamic_sources: Iterable[str]) -> Iterator[None]:
    """Let integer attributes become symbolic, those that match a pattern at once, and notice new module hooks."""
    # `config.patch` leaves a context variable behind each time, which would add up over a long run.
    dynamo, compiler = torch._dynamo.config, torch.compiler.config
    before = dynamo.allow_unspec_int_on_nn_module, dynamo.skip_nnmodule_hook_guards, compiler.dynamic_sources
    try:
        dynamo.allow_unspec_int_on_nn_module, dynamo.skip_nnmodule_hook_guards = True, False
        compiler.dynamic_sources = ",".join(filter(None, [compiler.dynamic_sources, *dynamic_sources]))
        yield
    finally:
        dynamo.allow_unspec_int_on_nn_module, dynamo.skip_nnmodule_hook_guards, compiler.dynamic_sources = before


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
class Attempt:
    """One attempt by Dynamo to compile a frame, or the later compilation of its backward pass."""

    compile_id: str
    function: str
    file: str
    line: int
    seconds: float
    recompile_reason: str | None
    failure: str | None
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

    def read(self) -> tuple[list[Attempt], list[tuple[str, list[traceback.FrameSummary]]], tuple[int, ...]]:
        """Return the attempts, the graph breaks with their stacks, and the counts of graphs, cache hits and misses."""
        records = utils.get_compilation_metrics()
        start = next((index + 1 for index, record in enumerate(records) if record is self._last), 0)
        reasons = utils.graph_break_reasons
        breaks = reasons[self._breaks if self._breaks <= len(reasons) else 0 :]
        breaks = [each for each in breaks if not each.reason.startswith("DDPOptimizer")]  # splits at the buckets
        inductor = utils.counters["inductor"]
        counts = utils.counters["stats"]["unique_graphs"], inductor["fxgraph_cache_hit"], inductor["fxgraph_cache_miss"]
        added = tuple(now - before if now >= before else now for now, before in zip(counts, self._counts, strict=True))
        self._last, self._breaks, self._counts = records[-1] if records else None, len(reasons), counts
        return list(map(_attempt, records[start:])), [(each.reason, each.user_stack) for each in breaks], added


def _attempt(record: Any) -> Attempt:
    file, line = record.fail_user_frame_filename, record.fail_user_frame_lineno
    return Attempt(
        compile_id=str(record.compile_id),
        function=record.co_name or "",
        file=record.co_filename or "",
        line=record.co_firstlineno or 0,
        seconds=(record.duration_us or 0) / 1e6,
        recompile_reason=record.recompile_reason,
        failure=record.fail_reason,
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
    found = {Path(file) for module in modules if (file := vars(module).get("__file__", "")) and file.endswith(".so")}
    if any(path.is_relative_to(folder) for path in found):
        found.update(folder.glob("??/" + "?" * 52 + ".so"))  # the probes for vector instructions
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
