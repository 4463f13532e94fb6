"""The parts of the command. Each runs in a process of its own, and raises if what it checks does not hold."""

import dataclasses
import importlib.util
import itertools
import json
import statistics
import subprocess
import sys
import time
import warnings
from typing import Any

import psutil
import torch

from benchmarks.gpu.model import SIZES, LanguageModel, Transformer, built_by_hand, fit
from lightning_forge import Compile, Export, ForgeWarning, MetaInit, materialize, meta_init
from lightning_forge.common.files import atomic_write

Figures = dict[str, Any]

_LOSS_TOLERANCE = 0.02  # bfloat16 keeps 8 bits, and fused kernels round in other places than eager
_WARM_UP_STEPS, _TIMED_STEPS = 5, 15


@dataclasses.dataclass(frozen=True)
class Setup:
    """Where the parts run: "gpu", "stand-in" or "cpu"."""

    device: str
    small: bool
    folder: str

    @property
    def accelerator(self) -> str:
        return "cpu" if self.device == "cpu" else "cuda"

    @property
    def backend(self) -> str:
        return "aot_eager" if self.device == "stand-in" else "inductor"


def _save(figures: Figures) -> None:
    with atomic_write("figures.json") as file:
        file.write(json.dumps(figures).encode())


def _trains_and_exports(setup: Setup, make: Any, expected: list[float], compiling: Figures, **options: Any) -> Figures:
    """Train with all three callbacks, compare the losses with eager's, and check that the file has the last step."""
    import onnxruntime

    callbacks = [MetaInit(), Compile(backend=setup.backend, **compiling), Export("model.onnx")]
    with warnings.catch_warnings(record=True, action="always", category=ForgeWarning) as caught:
        model = fit(make(), options.pop("accelerator", setup.accelerator), len(expected), *callbacks, **options)
    torch.testing.assert_close(model.losses, expected, rtol=_LOSS_TOLERANCE, atol=0)
    (report,), compiled = callbacks[2].reports, callbacks[1].report
    assert compiled.graphs, f"Nothing was compiled: {compiled}"
    batch = next(iter(model.train_dataloader()))
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    logits = torch.tensor(session.run(None, {"tokens": batch[:, :-1].numpy()})[0])
    file_loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).item()
    assert file_loss < model.losses[-1], f"The file lacks the last step: {file_loss} after {model.losses}"
    return {
        "largest loss difference": max(abs(ours - eager) for ours, eager in zip(model.losses, expected, strict=True)),
        "graphs": compiled.graphs,
        "verified with": report.provider,
        "warnings": [str(warning.message) for warning in caught if warning.category is ForgeWarning],
    }


def _tiny() -> LanguageModel:
    return LanguageModel(SIZES["tiny"])


def callbacks(setup: Setup, **compiling: Any) -> Figures:
    return _trains_and_exports(setup, _tiny, fit(_tiny(), setup.accelerator, 8).losses, compiling)


def cuda_graphs(setup: Setup) -> Figures:
    if setup.device != "gpu":
        return {"skipped": "CUDA graphs need a real GPU"}
    return callbacks(setup, mode="reduce-overhead")


def fsdp2(setup: Setup) -> Figures:
    accelerator = "cuda" if setup.device == "gpu" else "cpu"  # the stand-in has no collectives
    torch.manual_seed(0)
    eager = _tiny()
    eager.configure_model()  # on the CPU, as under FSDP2
    expected = fit(eager, accelerator, 8).losses
    figures = _trains_and_exports(setup, _tiny, expected, {}, strategy="forge_fsdp2", accelerator=accelerator)
    return figures | {"backend": str(torch.distributed.get_backend())}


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
    if missing := [name for name in ("liger_kernel", "transformers") if not importlib.util.find_spec(name)]:
        return {"skipped": f"{missing[0]} is not installed"}
    if setup.device != "gpu":
        return {"skipped": "Liger's kernels need a real GPU"}
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(fused_linear_cross_entropy=False)
    expected = fit(_HuggingFaceLlama(SIZES["tiny"]), "cuda", 8).losses
    return _trains_and_exports(setup, lambda: _HuggingFaceLlama(SIZES["tiny"]), expected, {})


def command_line(setup: Setup) -> Figures:
    if not importlib.util.find_spec("jsonargparse"):
        return {"skipped": "jsonargparse is not installed"}
    done = subprocess.run([sys.executable, "-m", "lightning_forge", "doctor", "--json"], capture_output=True, text=True)
    checks = json.loads(done.stdout)["checks"]
    return {"doctor": [f"{check['name']}: {check['problem'] or check['found']}" for check in checks]}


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
    sums = {}
    for name, build in [*ways.items()] * 2:
        torch.manual_seed(0)
        start = time.perf_counter()
        model = build()
        sums[name] = model.head.weight.sum().item()  # waits for the device
        seconds[name] = min(seconds.get(name, float("inf")), time.perf_counter() - start)
        del model
        _save({f"{way} (s)": value for way, value in seconds.items()})
    assert sums["exact"] == sums["eager"], f'`init="exact"` gave other weights than eager: {sums}'
    return {f"{way} (s)": value for way, value in seconds.items()} | {
        "fast / eager": seconds["fast"] / seconds["eager"]
    }


class _ByHand(LanguageModel):
    backend = "inductor"

    def build(self) -> torch.nn.Module:
        model = built_by_hand(self.size, self.trainer.strategy.root_device)
        for block in model.blocks:
            block.compile(backend=self.backend)
        return model


def training(setup: Setup, who: str, steps: int = _WARM_UP_STEPS + _TIMED_STEPS) -> Figures:
    """Seconds from the start of the process to the end of the first step, and the median step after warm-up."""
    model = (_ByHand if who == "by hand" else LanguageModel)(SIZES["tiny" if setup.small else "1B"])
    model.backend = setup.backend
    ours = [MetaInit(init="fast"), Compile(backend=setup.backend, cache_dir=f"{setup.folder}/cache")]
    fit(model, setup.accelerator, steps, *(ours if who == "ours" else ()))
    figures = {"first step (s)": model.times[0] - psutil.Process().create_time()}
    if durations := [end - start for start, end in itertools.pairwise(model.times[_WARM_UP_STEPS - 1 :])]:
        figures |= {"step (ms)": 1e3 * statistics.median(durations), "spread (ms)": 1e3 * statistics.pstdev(durations)}
    return figures


if __name__ == "__main__":
    setup, name, *arguments = json.loads(sys.argv[1])
    _save(globals()[name](Setup(**setup), *arguments))
