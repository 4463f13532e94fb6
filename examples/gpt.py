"""Train a small GPT on Python's own documentation, then generate text from the exported ONNX file."""

from pydoc_data.topics import topics

import lightning as L
import numpy as np
import onnxruntime
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_forge import Compile, Export, MetaInit

CONTEXT = 64


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(L.LightningModule):
    """Predicts the next byte of a text."""

    def __init__(self, width: int = 96, depth: int = 3, heads: int = 4, batch_size: int = 24) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.blocks = None

    def configure_model(self) -> None:
        if self.blocks is not None:  # Lightning calls this hook in every stage
            return
        width = self.hparams.width
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, self.hparams.heads) for _ in range(self.hparams.depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.05)
        nn.init.normal_(self.positions.weight, std=0.05)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x)))

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        loss = F.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps, pct_start=0.1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def train_dataloader(self) -> DataLoader:
        words = " ".join(topics.values()).split()
        text = " ".join(word for word in words if any(map(str.isalnum, word)))  # drop the rules of tables
        windows = torch.tensor(list(text.encode("ascii", "ignore"))).unfold(0, CONTEXT + 1, 7)
        return DataLoader(windows, self.hparams.batch_size, shuffle=True, drop_last=True)


def generate(path: str, prompt: str, length: int = 300) -> str:
    """Continue a prompt of at least CONTEXT characters, with ONNX Runtime alone."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    random = np.random.default_rng(0)
    text = list(prompt.encode())
    for _ in range(length):
        (logits,) = session.run(None, {"tokens": np.array([text[-CONTEXT:]], dtype=np.int64)})
        text.append(int(np.argmax(logits[0, -1] / 0.6 + random.gumbel(size=256))))
    return bytes(text).decode(errors="replace")


if __name__ == "__main__":
    L.seed_everything(0)
    path = "outputs/gpt.onnx"
    trainer = L.Trainer(
        max_steps=1200, devices=1, default_root_dir="outputs", callbacks=[MetaInit(), Compile(), Export(path)]
    )
    trainer.fit(GPT())
    print(generate(path, "When a function is called, its arguments are evaluated in order, and the "))
