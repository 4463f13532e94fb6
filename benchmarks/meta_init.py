"""Building a Llama: time and peak memory of each way to do it. `python -m benchmarks.meta_init`"""

import contextlib
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing import Pipe

import safetensors.torch
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, logging

from benchmarks.harness import MIB, Row, Usage, alternate, save
from benchmarks.llamas import LLAMA_70B, LLAMA_400M
from lightning_forge import materialize, meta_init
from lightning_forge.common.checkpoints import open_weights

NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 64}
THREADS = 2
ROUNDS = 3
METHOD = f"""\
A 401M-parameter fp32 Llama on {THREADS} threads, each way in a process of its own, in {ROUNDS} rounds. Times
include recording and writing every weight once, as training does, and leave out imports. The checkpoint is in the
page cache. The recipe is the meta device, `to_empty` and `init_weights`. Memory is the peak that a run adds; its limit
is 1.05 times the final weights plus the largest fp32 tensor. Scaling uses a narrow Llama, so that the cost per tensor
shows, and the small tensors are those of 16 x 16 linear layers. The reader rows take half of each tensor.
"""

Build = Callable[[], torch.nn.Module]


def llama(sizes: dict[str, int] = LLAMA_400M) -> LlamaForCausalLM:
    return LlamaForCausalLM(LlamaConfig(**sizes))


def ours(sizes: dict[str, int] = LLAMA_400M, **options: object) -> Build:
    return lambda: materialize(meta_init()(llama)(sizes), **options)


def recipe() -> LlamaForCausalLM:
    with torch.device("meta"):
        model = llama()
    model.to_empty(device="cpu").init_weights()
    return model


def eager_and_load(folder: str) -> LlamaForCausalLM:
    model = llama()
    model.load_state_dict(safetensors.torch.load_file(f"{folder}/model.safetensors"))
    return model


def many_small() -> nn.Module:
    return nn.Sequential(*(nn.Sequential(*(nn.Linear(16, 16) for _ in range(100))) for _ in range(100)))


def many_small_and_load(folder: str) -> nn.Module:
    model = many_small()
    model.load_state_dict(torch.load(f"{folder}/small.pt", weights_only=True))
    return model


def halves_by_our_reader(folder: str) -> nn.Module:
    with open_weights(folder) as source:
        return nn.ParameterList([source.read(key, (slice(shape[0] // 2),)) for key, shape in source.shapes.items()])


def halves_by_safetensors(folder: str) -> nn.Module:
    with safetensors.safe_open(f"{folder}/model.safetensors", "pt") as file:
        slices = map(file.get_slice, file.keys())
        return nn.ParameterList([part[: part.get_shape()[0] // 2].clone() for part in slices])


def measured(build: Build, folder: str) -> dict[str, float]:
    torch.set_num_threads(THREADS)
    LlamaForCausalLM.from_pretrained(f"{folder}/tiny")  # this does the imports that transformers puts off
    torch.manual_seed(0)
    with Usage() as usage:
        weights = list(build().parameters())
        for weight in weights:
            if not weight.is_meta:
                weight.detach().mul_(2)
    sizes = {
        "final_mib": sum(w.nbytes for w in weights) / MIB,
        "largest_mib": 4 * max(w.numel() for w in weights) / MIB,
    }
    return usage.figures() | sizes


def in_child(work: Callable[[], object]) -> object:
    """Fork, which spares each run the imports. This process must not have started torch's threads."""
    receiver, sender = Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            sender.send(work())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    sender.close()
    with contextlib.ExitStack() as stack:
        stack.callback(os.waitpid, child, 0)
        return receiver.recv()


def main(only: list[str]) -> None:
    torch.set_num_threads(1)
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        llama(NARROW | {"num_hidden_layers": 1}).save_pretrained(f"{folder}/tiny")
        in_child(lambda: ours(init="fast")().save_pretrained(folder))
        in_child(lambda: torch.save(many_small().state_dict(), f"{folder}/small.pt"))
        ways: dict[str, Build] = {
            "eager": llama,
            "exact": ours(),
            "fast": ours(init="fast"),
            "recipe": recipe,
            "eager and load": lambda: eager_and_load(folder),
            "from_pretrained": lambda: LlamaForCausalLM.from_pretrained(folder),
            "safetensors": ours(weights=folder),
            "exact, bf16": ours(dtype="bf16"),
            "fast, bf16": ours(init="fast", dtype="bf16"),
            "safetensors, bf16": ours(weights=folder, dtype="bf16"),
            "our reader": lambda: halves_by_our_reader(folder),
            "safetensors' reader": lambda: halves_by_safetensors(folder),
            "small": lambda: materialize(meta_init()(many_small)()),
            "small, eager": many_small,
            "small, loaded": lambda: materialize(meta_init()(many_small)(), weights=f"{folder}/small.pt"),
            "small, eager and load": lambda: many_small_and_load(folder),
            "70B": lambda: meta_init()(llama)(LLAMA_70B),
            "30 layers": ours(NARROW | {"num_hidden_layers": 30}),
            "300 layers": ours(NARROW | {"num_hidden_layers": 300}),
        }
        sides = {name: partial(in_child, partial(measured, ways[name], folder)) for name in only or ways}
        runs = alternate(sides, ROUNDS)
    if only:
        print(*runs.items(), sep="\n")
        return
    save("meta_init", "MetaInit", METHOD, rows(runs))


def rows(runs: dict[str, dict[str, list[float]]]) -> list[Row]:
    def time(title: str, name: str, peer: str, target: float | None) -> Row:
        return Row.of(title, "s", runs[name]["seconds"], runs[peer]["seconds"], peer, target)

    def memory(name: str) -> Row:
        limit = 1.05 * runs[name]["final_mib"][0] + runs[name]["largest_mib"][0]
        return Row.of(f"Peak memory: {name}", "MiB", runs[name]["peak_mib"], [limit] * ROUNDS, "limit", 1.0)

    readers = ("our reader", "safetensors' reader")
    return [
        Row.of("Recording 70B parameters: time", "s", runs["70B"]["seconds"], target=2.0),
        Row.of("Recording 70B parameters: memory", "MiB", runs["70B"]["peak_mib"], target=50.0),
        time("Exact", "exact", "eager", 1.1),
        time("Fast", "fast", "eager", 0.35),
        time("Fast, against the recipe", "fast", "recipe", 1.0),
        time("From safetensors", "safetensors", "eager and load", 0.25),
        time("From safetensors, against a memory map", "safetensors", "from_pretrained", 1.0),
        time("Reading slices", *readers, None),
        Row.of("Reading slices: memory", "MiB", *(runs[name]["peak_mib"] for name in readers), readers[1]),
        Row.of(
            "Each of 20,000 small tensors", "ms", [seconds / 20 for seconds in runs["small"]["seconds"]], target=1.0
        ),
        time("20,000 small tensors", "small", "small, eager", None),
        time("20,000 small tensors from `weights=`", "small, loaded", "small, eager and load", None),
        *(memory(f"{mode}{dtype}") for dtype in ("", ", bf16") for mode in ("exact", "fast", "safetensors")),
        time("Ten times the layers", "300 layers", "30 layers", 12.0),
    ]


if __name__ == "__main__":
    main(sys.argv[1:])
