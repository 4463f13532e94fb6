"""The parts of the command. Each runs in a process of its own, and raises if what it checks does not hold."""

import dataclasses
import importlib.util
import itertools
import json
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.gpu.model import SIZES, CompiledByHand, LanguageModel, Transformer, built_by_hand, fit
from lightning_forge import Compile, CompileReport, Export, ForgeWarning, MetaInit, export_model, materialize, meta_init
from lightning_forge.common.files import atomic_write

Figures = dict[str, Any]

_LOSS_TOLERANCE = 0.02  # bfloat16 keeps 8 bits, and fused kernels round in other places than eager
_WARM_UP_STEPS, _TIMED_STEPS = 5, 15
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ON_THE_CPU = "The file was verified on the CPU"


@dataclasses.dataclass(frozen=True)
class Setup:
    """Where the parts run: "gpu", "stand-in" or "cpu". `folder` is shared by all of them."""

    device: str
    small: bool
    folder: str

    @property
    def accelerator(self) -> str:
        return "cpu" if self.device == "cpu" else "cuda"

    @property
    def backend(self) -> str:
        return "aot_eager" if self.device == "stand-in" else "inductor"

    @property
    def provider(self) -> str:
        """The one that must verify the files. A GPU wheel whose provider does not load fails the part."""
        import onnxruntime

        return _CUDA if self.device == "gpu" and _CUDA in onnxruntime.get_available_providers() else _CPU


def _save(figures: Figures, path: str | Path = "figures.json") -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(figures).encode())


def _largest_difference(losses: list[float], expected: list[float]) -> float:
    torch.testing.assert_close(losses, expected, rtol=_LOSS_TOLERANCE, atol=0)
    return max(abs(ours - eager) for ours, eager in zip(losses, expected, strict=True))


def _require_compiled(report: CompileReport, *, is_checked: bool = True) -> None:
    assert report.graphs, f"Nothing was compiled: {report}"
    assert not report.fallbacks, f"A part ran eagerly: {report}"
    assert not is_checked or report.checked == report.compiled, f"A graph was not compared with eager: {report}"


def _logits(path: str, tokens: torch.Tensor, provider: str = _CPU) -> torch.Tensor:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=[provider])
    assert session.get_providers()[0] == provider
    return torch.tensor(session.run(None, {"tokens": tokens.cpu().numpy()})[0]).float()


def _trains_and_exports(
    setup: Setup, make: Any, expected: list[float], compiling: Figures, **options: Any
) -> tuple[Figures, CompileReport]:
    """Train with all three callbacks, compare the losses with eager's, and check that the file has the last step."""
    callbacks = [MetaInit(), Compile(backend=setup.backend, **compiling), Export("model.onnx")]
    with warnings.catch_warnings(record=True, action="always", category=ForgeWarning) as caught:
        model = fit(make(), options.pop("accelerator", setup.accelerator), len(expected), *callbacks, **options)
    (report,), compiled = callbacks[2].reports, callbacks[1].report
    assert report.provider == setup.provider, f"The wrong provider verified the file: {report}"
    batch = next(iter(model.train_dataloader()))
    file_loss = torch.nn.functional.cross_entropy(_logits("model.onnx", batch[:, :-1]).mT, batch[:, 1:]).item()
    assert file_loss < model.losses[-1], f"The file lacks the last step: {file_loss} after {model.losses}"
    said = [str(each.message) for each in caught if each.category is ForgeWarning]
    figures = {
        "largest loss difference": _largest_difference(model.losses, expected),
        "graphs": compiled.graphs,
        "verified with": report.provider,
        "warnings": [text for text in said if not text.startswith(_ON_THE_CPU)],
    }
    return figures, compiled


def _tiny() -> LanguageModel:
    return LanguageModel(SIZES["tiny"])


def callbacks(setup: Setup) -> Figures:
    figures, report = _trains_and_exports(setup, _tiny, fit(_tiny(), setup.accelerator, 8).losses, {})
    _require_compiled(report)
    assert not figures["warnings"], figures["warnings"]
    return figures


def cuda_graphs(setup: Setup) -> Figures:
    if setup.device != "gpu":
        return {"skipped": "CUDA graphs need a real GPU"}
    replay, replays = torch.cuda.CUDAGraph.replay, []
    torch.cuda.CUDAGraph.replay = lambda graph: (replays.append(id(graph)), replay(graph))[1]
    figures, report = _trains_and_exports(setup, _tiny, fit(_tiny(), "cuda", 8).losses, {"mode": "reduce-overhead"})
    _require_compiled(report, is_checked=False)
    assert len(replays) >= 8, f"A forward and a backward pass in 8 steps replayed {len(replays)} CUDA graphs"
    return figures | {"CUDA graphs": len(set(replays)), "replays": len(replays)}


def fsdp2(setup: Setup) -> Figures:
    accelerator = "cuda" if setup.device == "gpu" else "cpu"  # the stand-in has no collectives
    expected = fit(_tiny(), accelerator, 8).losses
    figures, report = _trains_and_exports(setup, _tiny, expected, {}, strategy="forge_fsdp2", accelerator=accelerator)
    _require_compiled(report)
    backend = str(torch.distributed.get_backend())
    assert ("nccl" if accelerator == "cuda" else "gloo") in backend, backend
    return figures | {"backend": backend}


class _HuggingFaceLlama(LanguageModel):
    def build(self) -> torch.nn.Module:
        from transformers import LlamaConfig, LlamaForCausalLM

        size = self.size
        sizes = {"hidden_size": size.width, "intermediate_size": size.hidden, "vocab_size": size.vocabulary}
        layers = {"num_hidden_layers": size.depth, "num_attention_heads": size.heads}
        return LlamaForCausalLM(LlamaConfig(**sizes, **layers, use_cache=False))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.net(tokens).logits


def liger(setup: Setup) -> Figures:
    """Its kernels are custom autograd functions, so only the layers between them compile."""
    if missing := [name for name in ("liger_kernel", "transformers") if not importlib.util.find_spec(name)]:
        return {"skipped": f"{missing[0]} is not installed"}
    if setup.device != "gpu":
        return {"skipped": "Liger's kernels need a real GPU"}
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(fused_linear_cross_entropy=False)
    expected = fit(_HuggingFaceLlama(SIZES["tiny"]), "cuda", 8).losses
    figures, report = _trains_and_exports(setup, lambda: _HuggingFaceLlama(SIZES["tiny"]), expected, {})
    assert report.graphs, f"Nothing was compiled: {report}"
    return figures


def _exported(setup: Setup, **settings: Any) -> tuple[Transformer, torch.Tensor, Any]:
    torch.manual_seed(0)
    size = SIZES["tiny"]
    model = Transformer(size).to(setup.accelerator).eval()
    tokens = torch.randint(size.vocabulary, (size.batch, size.tokens)).to(setup.accelerator)
    report = export_model(model, "model.onnx", tokens, device="cuda" if setup.provider == _CUDA else "cpu", **settings)
    assert report.provider == setup.provider, report
    return model, tokens, report


def onnx_file(setup: Setup, settings: Figures) -> Figures:
    """Serve the file in plain ONNX Runtime, at other sizes than the example's."""
    model, tokens, report = _exported(setup, **settings)
    assert report.dtype == settings.get("dtype", "float32"), report
    assert not settings.get("optimize") or any("Attention" in name for name in report.fused), report
    tokens = tokens[1:, 3:]
    expected = model(tokens).detach().cpu()
    error = ((_logits("model.onnx", tokens, setup.provider) - expected).abs().max() / expected.abs().max()).item()
    assert error < 1e-2, f"The file is off by {error}"  # the CUDA provider multiplies in TF32 by default
    return {"verified with": report.provider, "error": error, "fused": str(report.fused)}


def child_process(setup: Setup) -> Figures:
    """ONNX Runtime leaves nothing in the process that trains, and its crash does not cost that process its GPU."""
    from lightning_forge.exporter.runtimes import child, onnx_runtime

    process = psutil.Process()
    before = set(process.children())
    model, tokens, report = _exported(setup)
    assert set(process.children()) == before, "The export has left a process behind"
    assert not [each.path for each in process.memory_maps() if "onnxruntime_providers_cuda" in each.path]
    expected, session = model(tokens), onnx_runtime.load("model.onnx", torch.device(report.device))
    (runtime,) = set(process.children()) - before
    runtime.kill()
    try:
        session.feed({"tokens": tokens.cpu()})
    except child.CrashError as error:
        torch.testing.assert_close(model(tokens), expected)
        return {"verified with": report.provider, "after a crash": str(error)}
    raise AssertionError("A runtime that was killed has answered")


def doctor(setup: Setup) -> Figures:
    """It may find only what this command is known to do without."""
    from lightning_forge.cli.doctor import doctor

    checks = {check["name"]: check for check in doctor().data["checks"]}
    lacking = {
        "jsonargparse": not importlib.util.find_spec("jsonargparse"),
        "ONNX Runtime provider": setup.device != "cpu" and setup.provider != _CUDA,
        "Triton": setup.device == "stand-in",
    }
    problems = {name: check["problem"] for name, check in checks.items() if check["problem"]}
    assert problems.keys() == {name for name in lacking if lacking[name]}, problems
    assert setup.device == "cpu" or torch.cuda.get_device_name() in checks["GPU"]["found"], checks["GPU"]
    return {"doctor": [f"{name}: {check['problem'] or check['found']}" for name, check in checks.items()]}


def initialization(setup: Setup) -> Figures:
    """Seconds to build the model on the device: the better of two runs, since the first also allocates."""
    size, device = SIZES["tiny" if setup.small else "7B"], torch.device(setup.accelerator)

    def eager() -> Transformer:
        with device:
            return Transformer(size)

    ways = {
        "eager": eager,
        "by hand": lambda: built_by_hand(size, device),
        "exact": lambda: materialize(meta_init()(eager)()),
        "fast": lambda: materialize(meta_init()(eager)(), init="fast"),
    }
    seconds: dict[str, float] = {}
    sums, spreads = {}, {}
    for name, build in [*ways.items()] * 2:
        torch.manual_seed(0)
        start = time.perf_counter()
        model = build()
        sums[name] = model.head.weight.sum().item()  # waits for the device
        seconds[name] = min(seconds.get(name, float("inf")), time.perf_counter() - start)
        spreads[name] = model.head.weight.std().item()
        del model
        _save({f"{way} (s)": value for way, value in seconds.items()})
    assert sums["exact"] == sums["eager"], f'`init="exact"` gave other weights than eager: {sums}'
    assert abs(spreads["fast"] / spreads["eager"] - 1) < 0.05, f'`init="fast"` gave another distribution: {spreads}'
    return {f"{way} (s)": value for way, value in seconds.items()} | {
        "fast / by hand": seconds["fast"] / seconds["by hand"]
    }


def training(setup: Setup, who: str, start: str) -> Figures:
    """Seconds from the start of the process to the end of the first step, and after a "warm" start the median step.

    `who` is "eager", which has to run first, "ours", or what is compiled by hand: "each block" or "whole model".
    """
    size, callbacks = SIZES["tiny" if setup.small else "1B"], []
    model = LanguageModel(size) if who in ("eager", "ours") else CompiledByHand(size, who, setup.backend)
    if who == "ours":
        callbacks = [MetaInit(), Compile(backend=setup.backend, cache_dir=f"{setup.folder}/cache")]
    fit(model, setup.accelerator, _WARM_UP_STEPS + _TIMED_STEPS * (start == "warm"), *callbacks)
    figures = {"first step (s)": model.times[0] - psutil.Process().create_time()}
    if durations := [end - start for start, end in itertools.pairwise(model.times[_WARM_UP_STEPS - 1 :])]:
        figures |= {"step (ms)": 1e3 * statistics.median(durations), "spread (ms)": 1e3 * statistics.pstdev(durations)}
    _save(figures)
    losses, of_eager = model.losses[:_WARM_UP_STEPS], Path(setup.folder, "eager.json")
    assert losses[-1] < losses[0], f"The model does not learn: {losses}"
    if who == "eager":
        _save({"losses": losses}, of_eager)
        return figures
    figures["largest loss difference"] = _largest_difference(losses, json.loads(of_eager.read_text())["losses"])
    if who == "ours":
        _require_compiled(report := callbacks[1].report)
        if setup.backend == "inductor" and start == "warm":
            assert report.cache_hits, f"The restart found nothing in the cache: {report}"
            assert not report.cache_misses, f"The restart built a graph again: {report}"
        figures |= {"chosen": report.choice, "graphs": report.graphs, "cache hits": report.cache_hits}
    return figures


if __name__ == "__main__":
    setup, name, *arguments = json.loads(sys.argv[1])
    _save(globals()[name](Setup(**setup), *arguments))
