"""Memory per rank when `from_pretrained` and LoRA run in `configure_model`. `python -m benchmarks.pretrained`"""

import sys
import tempfile

import lightning.pytorch as pl
import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM, logging

from benchmarks.harness import Row, measure, save
from benchmarks.llamas import LLAMA_400M
from benchmarks.sharding import Initialization, memory
from lightning_forge import MetaInit, materialize, meta_init

METHOD = """\
A 401M-parameter Llama is saved in bfloat16, loaded in float32 by `from_pretrained` in `configure_model`, and given
LoRA adapters, under `forge_fsdp2` on two CPU processes. Memory is the peak that the worst rank adds from `setup` to
`on_fit_start`, after a tiny model has been loaded, so that it leaves out imports.
"""
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 16}


def load(folder: str) -> torch.nn.Module:
    return peft.get_peft_model(LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32), peft.LoraConfig())


class FineTuned(pl.LightningModule):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder

    def configure_model(self) -> None:
        self.model = load(self.folder)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameter for parameter in self.parameters() if parameter.requires_grad)


def start_fit(way: str, folder: str) -> None:
    pl.seed_everything(0)
    load(f"{folder}/tiny")
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="forge_fsdp2",
        callbacks=[Initialization(), *([MetaInit()] if way == "deferred" else [])],
        max_epochs=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(FineTuned(folder), torch.utils.data.DataLoader(torch.zeros(4, 4, dtype=torch.long)))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for sizes, path in ((LLAMA_400M, folder), (TINY, f"{folder}/tiny")):
            model = meta_init()(LlamaForCausalLM)(LlamaConfig(**sizes))
            materialize(model, init="fast", dtype=torch.bfloat16).save_pretrained(path)
        ours, eager = (
            measure("benchmarks.pretrained", way, folder, OMP_NUM_THREADS="1") for way in ("deferred", "eager")
        )
    rows = [
        memory("`from_pretrained` and LoRA, 2 ranks", ours, 1.1),
        Row("The same: against loading eagerly", "MiB", ours["peak_mib"], eager["peak_mib"], "without MetaInit"),
        Row("The same: CPU time", "s", ours["cpu_seconds"], eager["cpu_seconds"], "without MetaInit"),
    ]
    save("pretrained", "Fine-tuning a pretrained model", METHOD, rows)


if __name__ == "__main__":
    logging.disable_progress_bar()
    if sys.argv[1:]:
        start_fit(*sys.argv[1:])
    else:
        main()
