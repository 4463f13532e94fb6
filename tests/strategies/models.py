"""Small modules whose run on any number of ranks can be compared with a run in one process."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F

from lightning_forge import meta_init

VOCABULARY, WIDTH, BATCH, STEPS = 37, 16, 8, 4  # 37 rows split evenly over no number of ranks
TOKENS = torch.randint(VOCABULARY, (STEPS, BATCH, 7), generator=torch.Generator().manual_seed(5))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = 4
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        normed = self.norm(x)
        q, k, v = (f(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return x + self.out(((3 * q @ k.transpose(2, 3)).softmax(-1) @ v).transpose(1, 2).flatten(2))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.3)
        self.register_buffer("shift", torch.randn(WIDTH) / 10, persistent=False)

    def forward(self, tokens):
        x = self.embed(tokens) + self.shift
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Steps:
    """The steps call a child. There is no `forward`."""

    def __init__(self):
        super().__init__()
        self.net = None
        self.losses = []

    def configure_model(self):
        if self.net is None:
            self.net = Net()

    def logits(self, tokens):
        return self.net(tokens)

    def loss(self, batch):
        return F.cross_entropy(self.logits(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, batch_size=len(batch))
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"].item())

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), sync_dist=True, batch_size=len(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)

    def train_dataloader(self):
        share = getattr(self.trainer.strategy, "distributed_sampler_kwargs", {"num_replicas": 1, "rank": 0})
        return torch.utils.data.DataLoader(TOKENS[:, share["rank"] :: share["num_replicas"]], batch_size=None)

    val_dataloader = train_dataloader


class CallsChild(Steps, pl.LightningModule):
    pass


class BuiltInInit(CallsChild):
    configure_model = pl.LightningModule.configure_model

    def __init__(self):
        super().__init__()
        self.net = Net()


class DeferredInInit(BuiltInInit):
    @meta_init()
    def __init__(self):
        super().__init__()


class Flat(CallsChild):
    """The layers sit on the LightningModule, which uses a weight directly and is called outside its steps."""

    def configure_model(self):
        if not hasattr(self, "blocks"):
            self.embed = nn.Embedding(VOCABULARY, WIDTH)
            self.blocks = nn.Sequential(Block(), Block(), Block())
            self.blocks[2].q.weight = self.blocks[1].q.weight
            self.gain = nn.Parameter(torch.rand(WIDTH) / 4)

    def forward(self, tokens):
        return F.linear(self.blocks(self.embed(tokens)) * self.gain, self.embed.weight)

    def logits(self, tokens):
        return self(tokens)

    def on_validation_epoch_end(self):
        self.log("sample", self(TOKENS[0].to(self.device)).mean())


class Tempered(CallsChild):
    """Parameters with no axes, inside a block and outside. The optimizer runs as it does by default on a GPU."""

    def configure_model(self):
        if self.net is None:
            self.net = Net()
            self.net.blocks[0].norm = Scaled(WIDTH)
            self.temperature = nn.Parameter(1 + torch.rand(()))

    def forward(self, tokens):
        return self.net(tokens) / self.temperature

    def logits(self, tokens):
        return self(tokens)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4, foreach=True)


class Scaled(nn.LayerNorm):
    def __init__(self, width):
        super().__init__(width)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return super().forward(x) * self.scale


class HuggingFace(CallsChild):
    def __init__(self, family):
        super().__init__()
        self.family = family

    def configure_model(self):
        import transformers

        if self.net is None:
            sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": VOCABULARY}
            options = {
                "llama": {"intermediate_size": 24, "tie_word_embeddings": True},
                "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
            }
            config = transformers.AutoConfig.for_model(self.family, **sizes, **options[self.family])
            self.net = transformers.AutoModelForCausalLM.from_config(config)

    def forward(self, tokens):
        return self.net(tokens).logits

    def logits(self, tokens):
        return self(tokens)


class Manual(CallsChild):
    """Two optimizer steps in one training step."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for _ in range(2):
            loss = self.loss(batch)
            self.optimizers().zero_grad()
            self.manual_backward(loss / 2)
            self.optimizers().step()
        return {"loss": loss.detach()}


class OwnPlan(CallsChild):
    """Applies tensor parallelism, `fully_shard`, or both, as Lightning's guide does."""

    def __init__(self, shards=True):
        super().__init__()
        self.shards = shards

    def configure_model(self):
        if self.net is not None:
            return
        self.net = Net()
        tensor, data = self.device_mesh["tensor_parallel"], self.device_mesh["data_parallel"]
        if tensor.size() > 1:
            plan = {name: ColwiseParallel() for name in "qkv"} | {"out": RowwiseParallel()}
            for block in self.net.blocks:
                block.heads //= tensor.size()
                parallelize_module(block, tensor, plan)
        if self.shards and data.size() > 1:
            for unit in (*self.net.blocks, self.net):
                fully_shard(unit, mesh=data)
