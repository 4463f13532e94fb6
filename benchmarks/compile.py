"""`Compile` beside eager PyTorch and `torch.compile` by hand, of the whole model or of each block.

Steps and starts are those of a real `Trainer.fit`. Start-up times are taken in fresh processes.
"""

import copy
import itertools
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from benchmarks.harness import Row, alternate, emit, measure, save
from benchmarks.llamas import LLAMA_100M
from lightning_forge import Compile, compile_model

COLD_ROUNDS = 3
ROUNDS, STEPS = 5, 4
TURNS = {"transformer": 12, "ResNet": 12, "Llama": 3}  # with fewer, two runs of one way differ by several percent
CALL_ROUNDS, CALLS = 40, 200
VOCABULARY, WIDTH, LENGTH = 512, 128, 64


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = _convolution(inputs, outputs, 3, stride), _convolution(outputs, outputs, 3, 1)
        self.skip = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Stack(nn.Module):
    def __init__(self, stem: nn.Module, blocks: list[nn.Module], head: nn.Module) -> None:
        super().__init__()
        self.stem, self.blocks, self.head = stem, nn.ModuleList(blocks), head

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def transformer() -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    layers = [
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
        for _ in range(12)
    ]
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY), nn.Flatten(0, 1))
    tokens = torch.randint(VOCABULARY, (8, LENGTH))
    return Stack(nn.Embedding(VOCABULARY, WIDTH), [*layers], head), (tokens, tokens.roll(1).flatten())


def resnet() -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    """ResNet-32, for 32 x 32 images."""
    widths = [16] * 6 + [32] * 5 + [64] * 5
    blocks: list[nn.Module] = [Residual(inputs, outputs) for inputs, outputs in itertools.pairwise(widths)]
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    stem = nn.Sequential(_convolution(3, 16, 3, 1), nn.ReLU())
    return Stack(stem, blocks, head), (torch.randn(16, 3, 32, 32), torch.randint(10, (16,)))


def llama() -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    from transformers import LlamaConfig, LlamaForCausalLM

    tokens = torch.randint(32000, (2, LENGTH))
    return LlamaForCausalLM(LlamaConfig(**LLAMA_100M, use_cache=False)), (tokens, tokens.roll(1).flatten())


MODELS = {"transformer": transformer, "ResNet": resnet, "Llama": llama}
# The other ways whose cold start is measured. A ResNet's blocks differ, so there is little to share between them.
COLD_WAYS = {"transformer": ("blocks",), "ResNet": (), "Llama": ("each block",)}
BY_HAND = {"transformer": ("whole",), "ResNet": ("whole",), "Llama": ("whole", "each block")}


def figures(network: nn.Module, batch: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    logits = network(batch[0])
    logits = logits if isinstance(logits, torch.Tensor) else logits.logits.flatten(0, 1)
    accuracy = (logits.argmax(-1) == batch[1]).float().mean()
    return functional.cross_entropy(logits, batch[1]), accuracy, logits.detach().abs().max()


class Task(pl.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.figures: Callable[..., Any] = figures

    def training_step(self, batch: tuple[torch.Tensor, ...]) -> torch.Tensor:
        loss, accuracy, peak = self.figures(self.network, batch)
        self.log("loss", loss)
        self.log("accuracy", accuracy)
        self.log("peak", peak)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Run(pl.Callback):
    """One way of running a model, which can be fitted again and again, and times its steps."""

    def __init__(self, model: str, way: str) -> None:
        torch.manual_seed(0)
        network, self.batch = MODELS[model]()
        self.task, self.callbacks = Task(network), list[pl.Callback]()
        if way == "whole":
            self.task.figures = torch.compile(figures)
        elif way == "each block":
            for block in next(part for part in network.modules() if isinstance(part, nn.ModuleList)):
                block.compile()
        elif way != "eager":
            self.callbacks = [Compile(regions=way)]

    def fit(self, steps: int) -> list[float]:
        """Return the seconds from the call to the end of the first step, and those of each further step."""
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pl.Trainer(
            accelerator="cpu", max_steps=steps, callbacks=[self, *self.callbacks], enable_model_summary=False, **quiet
        )
        self.times = [time.perf_counter()]
        trainer.fit(self.task, DataLoader([self.batch] * steps, batch_size=None))
        return [after - before for before, after in itertools.pairwise(self.times)]

    def on_train_batch_end(self, *args: Any) -> None:
        self.times.append(time.perf_counter())


def first_step(model: str, way: str) -> None:
    emit(seconds=Run(model, way).fit(1)[0])


def steady(model: str, *ways: str) -> None:
    runs = {way: Run(model, way) for way in ways}

    def turn(way: str) -> dict[str, float]:
        return {"ms": 1000 * statistics.median(runs[way].fit(STEPS + 1)[1:])}

    count = TURNS[model]
    turns = alternate({way: partial(turn, way) for way in ways}, ROUNDS * count)
    starts = range(0, ROUNDS * count, count)
    emit(**{way: [statistics.median(turns[way]["ms"][start : start + count]) for start in starts] for way in ways})


class Tiny(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.up(self.norm(x)).tanh())


def calls() -> None:
    """Time a block so small that calling it is all the work."""
    theirs, x = Tiny(), torch.randn(4, 8, requires_grad=True)
    ours, gradient = compile_model(copy.deepcopy(theirs)), torch.ones(4, 8)
    theirs.compile()

    def turn(block: nn.Module) -> dict[str, float]:
        block(x).backward(gradient)
        start = time.perf_counter()
        for _ in range(CALLS):
            block(x).backward(gradient)
        return {"us": 1e6 * (time.perf_counter() - start) / CALLS}

    turns = alternate({"ours": partial(turn, ours), "theirs": partial(turn, theirs)}, CALL_ROUNDS)
    emit(**{side: figures["us"] for side, figures in turns.items()})


def toolchain() -> None:
    """Have Inductor probe the compiler and precompile its headers, as it does once per machine."""
    torch.compile(lambda x: x.sin() + 1)(torch.ones(64))
    emit()


def child(folder: Path, *arguments: object) -> dict[str, Any]:
    # Precompiled headers go to the temporary folder, wherever the rest of Inductor's cache is.
    temporary = folder.parent / "tmp"
    temporary.mkdir(parents=True, exist_ok=True)
    return measure("benchmarks.compile", *arguments, TORCHINDUCTOR_CACHE_DIR=str(folder), TMPDIR=str(temporary))


def rows(model: str, root: Path) -> Iterator[Row]:
    def cold(way: str) -> dict[str, Any]:
        folder = shutil.copytree(root / "toolchain", root / "cold")
        figures = child(folder, "first_step", model, way)
        shutil.copytree(folder, root / model, dirs_exist_ok=True)  # so that the steady runs compile nothing again
        shutil.rmtree(folder)
        return figures

    ways = ("whole", "auto", *COLD_WAYS[model])
    starts = alternate({way: partial(cold, way) for way in ways}, COLD_ROUNDS)
    start = {way: starts[way]["seconds"] for way in ways}
    step = child(root / model, "steady", model, "eager", *ways)
    best, whole = min((step[way] for way in BY_HAND[model]), key=statistics.median), "whole-model torch.compile"
    yield Row.of(f"{model}: step", "ms", step["auto"], best, "the best by hand", 1.02)
    yield Row.of(f"{model}: step", "ms", step["auto"], step["eager"], "eager")
    yield Row.of(f"{model}: cold start", "s", start["auto"], start["whole"], whole, 0.5 if model == "Llama" else 1.05)
    if "each block" in ways:
        yield Row.of(f"{model}: cold start", "s", start["auto"], start["each block"], "each block by hand")
    if "blocks" in ways:
        yield Row.of(f'{model}: step, "blocks"', "ms", step["blocks"], best, "the best by hand")
        yield Row.of(f'{model}: cold start, "blocks"', "s", start["blocks"], start["whole"], whole, 0.4)


METHOD = f"""\
A 12-layer transformer of width {WIDTH}, a ResNet-32 and a 100M-parameter Llama of 8 layers train in a Trainer, with
three `self.log` calls a step, and with default settings unless a row names others. By hand, the model is compiled with
its loss and the logging stays outside, or for the Llama also block by block. Steps are timed in {ROUNDS} rounds of
{TURNS["ResNet"] * STEPS} ({TURNS["Llama"] * STEPS} for the Llama), and the sides change every {STEPS}. A cold start is
the time from `fit` to the end of the first step in a fresh process, where Inductor has probed the C++ compiler and
holds no graph or kernel; {COLD_ROUNDS} rounds. Ours includes the check of each graph. A call is the forward and
backward pass of a block of width 8; {CALL_ROUNDS} rounds of {CALLS}.
"""


def main(*models: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        child(Path(folder) / "toolchain", "toolchain")
        found = [row for model in models or MODELS for row in rows(model, Path(folder))]
        call = child(Path(folder) / "toolchain", "calls")
    found.append(Row.of("One call of a compiled block", "µs", call["ours"], call["theirs"], "Module.compile", 1.1))
    save("compile", "Compile", METHOD, found)


if __name__ == "__main__":
    command, *arguments = sys.argv[1:] or ["main"]
    {function.__name__: function for function in (main, first_step, steady, calls, toolchain)}[command](*arguments)
