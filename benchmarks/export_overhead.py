"""What the Export callback adds to a training step."""

import itertools
import logging
import statistics
import tempfile
import time
import warnings

import lightning.pytorch as pl
import torch
from torch import nn

from benchmarks.harness import Row, save
from lightning_forge import Export

STEPS = 2000
WARM_UP = 40


class Model(pl.LightningModule):
    """A small text classifier. Short steps make the callback's share as large as it gets."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(1000, 128)
        self.layers = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128), nn.GELU(), nn.Linear(128, 4))

    def forward(self, input_ids, attention_mask):
        return (self.layers(self.embedding(input_ids)) * attention_mask[..., None]).mean(1)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch["input_ids"], batch["attention_mask"]), batch["labels"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Alternating:
    """Batches that put the callback into the Trainer for every other step, so that both sides share the same noise."""

    def __init__(self, trainer, callback):
        self.trainer, self.callback = trainer, callback
        self.seconds = {True: [], False: []}

    def __iter__(self):
        others = [each for each in self.trainer.callbacks if each is not self.callback]
        for step, length in zip(range(STEPS), itertools.cycle([16, 16, 15, 15])):
            ids = torch.randint(1000, (16, length))
            batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids[:, 0] % 4}
            active = step < WARM_UP or step % 2 == step // 4 % 2
            self.trainer.callbacks = [self.callback, *others] if active else others
            start = time.process_time()
            yield batch
            if step >= WARM_UP:
                self.seconds[active].append(time.process_time() - start)
        self.trainer.callbacks = [self.callback, *others]

    def __len__(self):
        return STEPS + 1  # with a length, Lightning does not fetch a batch ahead; with one more, the loop above ends


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        export = Export(f"{folder}/model.pt2")
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[export], default_root_dir=folder, **quiet)
        batches = Alternating(trainer, export)
        trainer.fit(Model(), batches)
    assert export.reports[0].passed
    ours, plain = batches.seconds[True], batches.seconds[False]
    step = statistics.median(plain)
    added = statistics.median(a - b for a, b in zip(ours, plain, strict=True))
    method = (
        f"One fit of {STEPS} steps on one thread, with batches of two lengths, in which the callback is in the Trainer "
        "for every other step. The figure adds the median difference in CPU time between neighbouring steps to the "
        "median step. The preflight, the copies of the first few batches and the export itself are not counted. "
        "The cost is the same for any model, so its share falls as steps get longer."
    )
    row = Row("Training step with Export", "ms", 1000 * (step + added), 1000 * step, "no callback", 1.01)
    save("export_overhead", "Export: cost per training step", method, [row, Row("Added", "ms", 1000 * added)])


if __name__ == "__main__":
    main()
