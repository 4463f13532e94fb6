"""`Compile` beside eager PyTorch, hand-written `torch.compile` and accelerate's `compile_regions`.

Every figure comes from a real `Trainer.fit`. Start-up times are taken in fresh processes.
"""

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
from lightning_forge import Compile

COLD_ROUNDS = 3
ROUNDS, TURNS, STEPS = 5, 8, 4  # with fewer steps, two runs of one way can differ by several percent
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


MODELS = {"transformer": transformer, "ResNet": resnet}
# A ResNet's blocks differ, and update their buffers, so there is little to share between them.
WAYS = {"transformer": ("whole", "auto", "blocks", "accelerate"), "ResNet": ("whole", "auto")}


def figures(network: nn.Module, batch: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    logits = network(batch[0])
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
        elif way == "accelerate":
            from accelerate.utils import compile_regions

            self.task.network = compile_regions(network)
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

    turns = alternate({way: partial(turn, way) for way in ways}, ROUNDS * TURNS)
    starts = range(0, ROUNDS * TURNS, TURNS)
    emit(**{way: [statistics.median(turns[way]["ms"][start : start + TURNS]) for start in starts] for way in ways})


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

    ways = WAYS[model]
    starts = alternate({way: partial(cold, way) for way in ways}, COLD_ROUNDS)
    start = {way: starts[way]["seconds"] for way in ways}
    whole, shares = "whole-model torch.compile", "blocks" in ways
    step = child(root / model, "steady", model, "eager", *ways, *(["steps"] if shares else []))
    best = min((step[way] for way in ("whole", "accelerate") if way in ways), key=statistics.median)
    yield Row.of(f"{model}: step, default settings", "ms", step["auto"], best, "best hand-compiled", 1.02)
    yield Row.of(f"{model}: step, default settings", "ms", step["auto"], step["eager"], "eager")
    yield Row.of(f"{model}: cold start, default", "s", start["auto"], start["whole"], whole, 0.6 if shares else 1.0)
    if shares:
        yield Row.of(f'{model}: step, "steps"', "ms", step["steps"], best, "best hand-compiled")
        yield Row.of(f'{model}: cold start, "blocks"', "s", start["blocks"], start["whole"], whole, 0.4)
        yield Row.of(f'{model}: cold start, "blocks"', "s", start["blocks"], start["accelerate"], "compile_regions")
        yield Row.of(f'{model}: step, "blocks"', "ms", step["blocks"], step["accelerate"], "compile_regions")


METHOD = f"""\
A 12-layer transformer of width {WIDTH} and a ResNet-32 train in a Trainer, with three `self.log` calls a step. The
hand-compiled runs are `torch.compile` of the model with its loss, logging outside, and accelerate's `compile_regions`.
Steps are timed in {ROUNDS} rounds of {TURNS * STEPS}, and the sides change every {STEPS}. A cold start is the time from
`fit` to the end of the first step in a fresh process, where Inductor has probed the C++ compiler and holds no graph or
kernel; {COLD_ROUNDS} rounds.
"""


def main(*models: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        child(Path(folder) / "toolchain", "toolchain")
        save("compile", "Compile", METHOD, [row for model in models or MODELS for row in rows(model, Path(folder))])


if __name__ == "__main__":
    command, *arguments = sys.argv[1:] or ["main"]
    {"main": main, "first_step": first_step, "steady": steady, "toolchain": toolchain}[command](*arguments)
