"""A Llama-shaped language model in plain PyTorch, so that the command needs no model library."""

import dataclasses
import time

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    hidden: int
    depth: int
    heads: int
    vocabulary: int = 32000
    batch: int = 8
    tokens: int = 1024


SIZES = {
    "tiny": Size(64, 128, 2, 2, vocabulary=256, batch=4, tokens=16),
    "1B": Size(2048, 5632, 18, 16),
    "7B": Size(4096, 11008, 32, 32),
}


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(size.width, 1e-5), nn.RMSNorm(size.width, 1e-5)
        self.qkv = nn.Linear(size.width, 3 * size.width, bias=False)
        self.out = nn.Linear(size.width, size.width, bias=False)
        self.gate_and_up = nn.Linear(size.width, 2 * size.hidden, bias=False)
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Transformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embed = nn.Embedding(size.vocabulary, size.width)
        self.blocks = nn.Sequential(*(Block(size) for _ in range(size.depth)))
        self.norm = nn.RMSNorm(size.width, 1e-5)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def built_by_hand(size: Size, device: torch.device) -> Transformer:
    """The usual recipe: build on the meta device, allocate, and initialize each layer."""
    with torch.device("meta"):
        model = Transformer(size)
    for layer in model.to_empty(device=device).modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    return model


class LanguageModel(pl.LightningModule):
    """Trains on one batch of random tokens, and notes each step's loss and the time at which it ended."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size, self.net = size, None
        self.losses: list[float] = []
        self.times: list[float] = []

    def build(self) -> nn.Module:
        return Transformer(self.size)

    def configure_model(self) -> None:
        if self.net is None:
            with self.trainer.strategy.root_device:
                self.net = self.build()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.net(tokens)

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, outputs: dict[str, torch.Tensor], *_: object) -> None:
        self.losses.append(outputs["loss"].item())  # waits for the device
        self.times.append(time.time())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), min(1e-3, 0.1 / self.size.width))

    def train_dataloader(self) -> torch.utils.data.DataLoader:
        shape, generator = (self.size.batch, self.size.tokens + 1), torch.Generator().manual_seed(0)
        return torch.utils.data.DataLoader([torch.randint(self.size.vocabulary, shape, generator=generator)] * 64, None)


class CompiledByHand(LanguageModel):
    """An expert's recipe, which compiles "each block", or the "whole model" with its loss."""

    def __init__(self, size: Size, region: str, backend: str) -> None:
        super().__init__(size)
        self.region, self.backend = region, backend

    def build(self) -> nn.Module:
        model = built_by_hand(self.size, self.trainer.strategy.root_device)
        if self.region == "whole model":
            self.loss = torch.compile(self.loss, backend=self.backend)
        else:
            for block in model.blocks:
                block.compile(backend=self.backend)
        return model


def fit(
    model: LanguageModel, accelerator: str, steps: int, *callbacks: pl.Callback, **options: object
) -> LanguageModel:
    pl.seed_everything(0, verbose=False)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options = {"accelerator": accelerator, "devices": 1, "precision": "bf16-mixed", **quiet, **options}
    pl.Trainer(max_steps=steps, callbacks=list(callbacks), **options).fit(model)
    return model
