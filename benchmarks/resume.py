"""From process start to the first optimizer step, resuming a 100M Llama. `python -m benchmarks.resume`"""

import os
import resource
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import psutil
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.harness import Row, alternate, emit, measure, save
from benchmarks.llamas import LLAMA_100M

ROUNDS = 9
EXPERTS = ("expert", "block expert")
WAYS = (*EXPERTS, "ours", "all three", "eager")
METHOD = f"""\
A 100M-parameter fp32 Llama of 8 layers resumes with `ckpt_path=` in a new process, and takes one SGD step on 2 x 64
tokens. Imports count. The expert builds on the meta device, calls `to_empty` and `torch.compile`, and keeps Inductor's
folder from the run before. We use the defaults and `cache_dir`, and start with an empty Inductor folder, as on a new
machine. {ROUNDS} rounds.
"""


class Llama(pl.LightningModule):
    def __init__(self, way: str, checkpoint: Path) -> None:
        super().__init__()
        self.way, self.checkpoint = way, checkpoint

    def configure_model(self) -> None:
        config = LlamaConfig(**LLAMA_100M, use_cache=False)
        if self.way not in EXPERTS:
            self.model = LlamaForCausalLM(config)
            return
        with torch.device("meta"):
            self.model = LlamaForCausalLM(config)
        body = self.model.to_empty(device="cpu").model
        body.rotary_emb = type(body.rotary_emb)(config)  # its buffers are in no checkpoint
        for part in [self.model] if self.way == "expert" else body.layers:
            part.compile()

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-3)

    def on_train_batch_end(self, outputs: Any, *args: object) -> None:
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))
        emit(seconds=time.time() - psutil.Process().create_time(), peak_mib=peak_mib, loss=outputs["loss"].item())

    def on_train_end(self) -> None:
        if not self.checkpoint.exists():
            self.trainer.save_checkpoint(self.checkpoint)
        os._exit(0)  # as a preempted job does, before any export


def train(way: str, folder: str) -> None:
    callbacks: list[pl.Callback] = []
    if way in ("ours", "all three"):
        from lightning_forge import Compile, Export, MetaInit

        callbacks += [MetaInit(), Compile(cache_dir=f"{folder}/cache"), *([Export()] if way == "all three" else [])]
    pl.seed_everything(0)
    checkpoint = Path(folder, "last.ckpt")
    trainer = pl.Trainer(
        accelerator="cpu",
        callbacks=callbacks,
        default_root_dir=folder,
        max_epochs=1 + checkpoint.exists(),
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    data = torch.utils.data.DataLoader(torch.randint(32000, (2, 64)), batch_size=2)
    trainer.fit(Llama(way, checkpoint), data, ckpt_path=checkpoint if checkpoint.exists() else None)


def start(way: str, folder: str) -> dict[str, Any]:
    scratch = Path(folder, way.replace(" ", "-"))  # Inductor keeps its precompiled headers in the temporary folder
    if way not in EXPERTS:
        shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(exist_ok=True)
    return measure("benchmarks.resume", way, folder, TORCHINDUCTOR_CACHE_DIR=str(scratch), TMPDIR=str(scratch))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for way in ("all three", *EXPERTS):  # the runs before: these write the checkpoint and the caches
            start(way, folder)
        runs = alternate({way: partial(start, way, folder) for way in WAYS}, ROUNDS)
    torch.testing.assert_close(
        [runs[way]["loss"] for way in WAYS], [runs["eager"]["loss"]] * len(WAYS), rtol=1e-4, atol=0
    )
    seconds, peaks = ({way: runs[way][figure] for way in WAYS} for figure in ("seconds", "peak_mib"))
    both, three = "Warm restart, MetaInit and Compile", "Warm restart, all three callbacks"
    rows = [
        Row.of(both, "s", seconds["ours"], seconds["expert"], "the expert", 0.85),
        Row.of(both, "s", seconds["ours"], seconds["block expert"], "an expert who compiles each block", 1.02),
        Row.of(both, "s", seconds["ours"], seconds["eager"], "not compiling"),
        Row.of(three, "s", seconds["all three"], seconds["expert"], "the expert"),
        Row.of("What Export adds to a warm restart", "s", seconds["all three"], seconds["ours"], "no Export", 1.05),
        Row.of(f"{three}: peak memory", "MiB", peaks["all three"], peaks["expert"], "the expert"),
    ]
    save("resume", "End to end", METHOD, rows)


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else main()
