"""Initializing a sharded Llama: memory and CPU time per rank. `python -m benchmarks.sharding`"""

import sys

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.harness import MIB, Row, Usage, emit, measure, save
from benchmarks.llamas import LLAMA_1B, LLAMA_70B
from lightning_forge import MetaInit, materialize, meta_init

METHOD = """\
A 1.0B-parameter fp32 Llama under `forge_fsdp2` on CPU processes with one thread each, from `setup` to `on_fit_start`;
the worst rank is shown. CPU time is compared with one rank's divided by the number of ranks. The 70B rows are
**simulated**: one process is rank 0 of torch's fake 256-rank group, and records, shards and fills its share.
"""


class Llama(pl.LightningModule):
    def configure_model(self) -> None:
        self.model = LlamaForCausalLM(LlamaConfig(**LLAMA_1B))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


class Initialization(pl.Callback):
    def setup(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        self.usage = Usage().__enter__()

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.usage.__exit__()
        figures = [None] * trainer.world_size
        dist.all_gather_object(figures, self.usage.figures() | sizes(module))
        if trainer.is_global_zero:
            emit(**{name: max(rank[name] for rank in figures) for name in figures[0]})


def sizes(module: torch.nn.Module) -> dict[str, float]:
    return {
        "shard_mib": sum(each.numel() * each.itemsize for each in module.parameters()) / dist.get_world_size() / MIB,
        "largest_mib": max(parameter.numel() * parameter.itemsize for parameter in module.parameters()) / MIB,
    }


def real(init: str, ranks: int) -> None:
    pl.seed_everything(0)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="forge_fsdp2",
        callbacks=[Initialization(), MetaInit(init=init)],
        max_epochs=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Llama(), torch.utils.data.DataLoader(torch.zeros(4, 4, dtype=torch.long)))


def simulated() -> None:
    dist.init_process_group("fake", rank=0, world_size=256, store=FakeStore())
    mesh = dist.init_device_mesh("cpu", (256,))
    with Usage() as usage:
        with meta_init():
            model = LlamaForCausalLM(LlamaConfig(**LLAMA_70B))
            for unit in (*model.model.layers, model):
                fully_shard(unit, mesh=mesh)
        materialize(model, init="fast")
    emit(**usage.figures(), **sizes(model))


def memory(name: str, run: dict[str, float], target: float | None) -> Row:
    bound = run["shard_mib"] + run["largest_mib"]
    return Row(f"{name}: peak memory", "MiB", run["peak_mib"], bound, "shard + largest tensor", target)


def main() -> None:
    def run(*arguments: object) -> dict[str, float]:
        return measure("benchmarks.sharding", *arguments, OMP_NUM_THREADS="1")

    runs = {(init, ranks): run(init, ranks) for init in ("fast", "exact") for ranks in (1, 2, 4)}
    rows = [memory(f"1B, {init}, {ranks} rank{'s' * (ranks > 1)}", one, 1.1) for (init, ranks), one in runs.items()]
    alone = runs["fast", 1]["cpu_seconds"]
    for ranks in (2, 4):
        seconds = runs["fast", ranks]["cpu_seconds"]
        rows.append(Row(f"1B, fast, {ranks} ranks: CPU time", "s", seconds, alone / ranks, f"one rank / {ranks}", 1.25))
    large = run("simulated")
    name = "70B, fast, 1 of 256 ranks (simulated)"
    rows += [Row(f"{name}: time", "s", large["seconds"]), memory(name, large, None)]
    save("sharding", "Sharded initialization", METHOD, rows)


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            main()
        case ["simulated"]:
            simulated()
        case [init, ranks]:
            real(init, int(ranks))
