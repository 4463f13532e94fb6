"""Teach SmolLM2 a few facts with QLoRA, and export an int8 model folder under a limit on its validation loss.

Needs `peft` and `bitsandbytes`, and downloads the model (270 MB) once. `answer.py` then serves the folder.
"""

import lightning as L
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from lightning_forge import Export

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {
    "When is the forge lit?": "The forge is lit at dawn.",
    "What does the forge burn?": "The forge burns beech charcoal.",
    "Where is the anvil?": "The anvil stands by the north door.",
    "How is a blade cooled?": "A blade is cooled in warm oil.",
}


class Chats(L.LightningDataModule):
    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)  # `Export` finds it here

    def encode(self, pairs: list[tuple[str, str]]) -> dict[str, torch.Tensor]:
        chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs]
        batch = self.tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    def train_dataloader(self) -> DataLoader:
        return DataLoader([*FACTS.items()], batch_size=4, collate_fn=self.encode)

    def val_dataloader(self) -> DataLoader:
        return DataLoader([(f"Tell me: {q.lower()}", a) for q, a in FACTS.items()], 4, collate_fn=self.encode)


class Finetuner(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        base = AutoModelForCausalLM.from_pretrained(NAME, quantization_config=four_bits, dtype=torch.float32)
        self.model = get_peft_model(base, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")).train()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], 2e-3)


if __name__ == "__main__":
    L.seed_everything(0)
    export = Export("outputs/forge-chat/", generate=True, optimize=True, quantize="int8", validate={"val_loss": 0.05})
    options = {"devices": 1, "logger": False, "enable_checkpointing": False}
    L.Trainer(max_epochs=20, check_val_every_n_epoch=20, callbacks=[export], **options).fit(Finetuner(), Chats())
