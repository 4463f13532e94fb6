"""Fine-tune a pretrained language model with LoRA on two FSDP2 ranks, and generate text from the exported file.

python lora_sharded.py [a model's name or folder]
"""

import sys

import lightning as L
import numpy as np
import onnxruntime
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_forge import Export, MetaInit

NAME = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"
TEXT = "The forge is lit at dawn, and the smith sings while the iron glows. "


class Finetuner(L.LightningModule):
    def configure_model(self):
        if not hasattr(self, "model"):
            pretrained = AutoModelForCausalLM.from_pretrained(NAME)
            self.model = get_peft_model(pretrained, LoraConfig(r=8, target_modules="all-linear")).train()

    def training_step(self, ids):
        loss = self.model(input_ids=ids, labels=ids).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], 3e-3)


def train(ids):
    trainer = L.Trainer(
        devices=2,
        strategy="forge_fsdp2",
        max_steps=12,
        default_root_dir="outputs",
        enable_checkpointing=False,
        callbacks=[MetaInit(), Export("outputs/lora/model.onnx", generate=True)],
    )
    trainer.fit(Finetuner(), torch.utils.data.DataLoader(ids.expand(80, -1), batch_size=2))
    return trainer.is_global_zero


def generate(prompt, count):
    session = onnxruntime.InferenceSession("outputs/lora/model.onnx", providers=["CPUExecutionProvider"])
    caches = [spec for spec in session.get_inputs() if spec.name.startswith("past_key_values")]
    past = [np.zeros((1, spec.shape[1], 0, spec.shape[3]), np.float32) for spec in caches]
    tokens, seen = list(prompt), 0
    for _ in range(count):
        feed = {"input_ids": [tokens[seen:]], "attention_mask": [[1] * len(tokens)]}
        logits, *past = session.run(None, feed | {spec.name: cache for spec, cache in zip(caches, past, strict=True)})
        seen = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens


if __name__ == "__main__":
    L.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    ids = torch.tensor(tokenizer(TEXT.strip()).input_ids)
    if train(ids):
        print("Generated:", tokenizer.decode(generate(ids[:3].tolist(), len(ids) - 3)))
