"""Fine-tune distilgpt2 on Python's own documentation, export it with a key-value cache, and generate from the file.

Downloads the model (350 MB) once.
"""

from pydoc_data.topics import topics

import lightning as L
import numpy as np
import onnxruntime
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_forge import Compile, Export, MetaInit

NAME = "distilbert/distilgpt2"


class Finetuner(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = None

    def configure_model(self) -> None:
        if self.model is None:
            self.model = AutoModelForCausalLM.from_pretrained(NAME).train()

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, use_cache=False).logits

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-5)


def generate(path: str, prompt: list[int], count: int) -> list[int]:
    """Continue a prompt greedily. This needs ONNX Runtime alone."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    cache = {
        value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32) for value in session.get_inputs()[2:]
    }
    tokens, new = list(prompt), prompt
    for _ in range(count):
        logits, *present = session.run(None, {"input_ids": [new], "attention_mask": [[1] * len(tokens)], **cache})
        cache, new = dict(zip(cache, present, strict=True)), [int(logits.argmax())]
        tokens += new
    return tokens


if __name__ == "__main__":
    L.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokens = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids)
    windows = tokens.unfold(0, 33, 32)

    path = "outputs/distilgpt2.onnx"
    callbacks = [MetaInit(), Compile(), Export(path, generate=True)]
    trainer = L.Trainer(max_steps=20, devices=1, logger=False, enable_checkpointing=False, callbacks=callbacks)
    trainer.fit(Finetuner(), DataLoader(windows, batch_size=4, shuffle=True, drop_last=True))

    print(tokenizer.decode(generate(path, tokenizer("A class definition is").input_ids, 48)))
