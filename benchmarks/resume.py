"""From process start to the first optimizer step, resuming a 400M Llama. `python -m benchmarks.resume`"""

import os
import resource
import sys
import tempfile
import time

import lightning.pytorch as pl
import psutil
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.harness import Row, emit, measure, save
from benchmarks.llamas import LLAMA_400M

METHOD = """\
A 401M-parameter fp32 Llama resumes with `ckpt_path=` in a new process whose Inductor folder is empty, as on a new
machine, and takes one SGD step on 2 x 64 tokens. Ours is `MetaInit()` and `Compile(cache_dir=...)` with the cache of
the run that wrote the checkpoint. The peer builds the model eagerly and wraps it in `torch.compile`. Imports count.
"""


class Llama(pl.LightningModule):
    def __init__(self, by_hand: bool) -> None:
        super().__init__()
        self.by_hand = by_hand

    def configure_model(self) -> None:
        self.model = LlamaForCausalLM(LlamaConfig(**LLAMA_400M, use_cache=False))
        if self.by_hand:
            self.model.compile()  # `torch.compile`, in place, so that the checkpoint's keys fit

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-3)

    def on_train_batch_end(self, *args: object) -> None:
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))
        emit(seconds=time.time() - psutil.Process().create_time(), peak_mib=peak_mib)


def train(who: str, folder: str) -> None:
    callbacks = []
    if who != "peer":
        from lightning_forge import Compile, MetaInit

        callbacks = [MetaInit(), Compile(cache_dir=f"{folder}/cache")]
    pl.seed_everything(0)
    trainer = pl.Trainer(
        accelerator="cpu",
        callbacks=callbacks,
        max_epochs=1 if who == "first" else 2,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    data = torch.utils.data.DataLoader(torch.randint(32000, (2, 64)), batch_size=2)
    checkpoint = f"{folder}/last.ckpt"
    trainer.fit(Llama(by_hand=who == "peer"), data, ckpt_path=None if who == "first" else checkpoint)
    if who == "first":
        trainer.save_checkpoint(checkpoint)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        runs = {}
        for who in ("first", "ours", "peer"):
            os.mkdir(scratch := f"{folder}/{who}")  # Inductor keeps its precompiled headers in the temporary folder
            runs[who] = measure("benchmarks.resume", who, folder, TORCHINDUCTOR_CACHE_DIR=scratch, TMPDIR=scratch)
    peer = "eager construction + torch.compile"
    rows = [
        Row("Resuming 400M: time to the first step", "s", runs["ours"]["seconds"], runs["peer"]["seconds"], peer, 0.3),
        Row("Resuming 400M: peak memory", "MiB", runs["ours"]["peak_mib"], runs["peer"]["peak_mib"], peer),
    ]
    save("resume", "End to end", METHOD, rows)


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else main()
