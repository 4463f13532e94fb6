"""Building a Llama: time and peak memory of each way to do it. `python -m benchmarks.meta_init`"""

import contextlib
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing import Pipe

import safetensors.torch
import torch
from transformers import LlamaConfig, LlamaForCausalLM, logging

from benchmarks.harness import MIB, Row, Usage, save
from benchmarks.llamas import LLAMA_70B, LLAMA_400M
from lightning_forge import materialize, meta_init

NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 64}
THREADS = 2
REPEATS = 3
METHOD = f"""\
A 401M-parameter fp32 Llama on {THREADS} threads, each way in a process of its own, the best of {REPEATS} runs. Times
include recording and reading every weight once, and leave out imports. The checkpoint is in the page cache. The
recipe is the meta device, `to_empty` and `init_weights`. Memory is the peak that a run adds; its limit is 1.05 times
the final weights plus the largest fp32 tensor. Scaling uses a narrow Llama, so that the cost per tensor shows.
On a virtual machine the cost of fresh memory varies, which can change these ratios by half from one run to the next.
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


def measured(build: Build, folder: str) -> dict[str, float]:
    torch.set_num_threads(THREADS)
    LlamaForCausalLM.from_pretrained(f"{folder}/tiny")  # this does the imports that transformers puts off
    torch.manual_seed(0)
    with Usage() as usage:
        weights = list(build().parameters())
        for weight in weights:
            if not weight.is_meta:
                weight.detach().max()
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
            "70B": lambda: meta_init()(llama)(LLAMA_70B),
            "30 layers": ours(NARROW | {"num_hidden_layers": 30}),
            "300 layers": ours(NARROW | {"num_hidden_layers": 300}),
        }
        runs: dict[str, list] = {name: [] for name in only or ways}
        for _ in range(REPEATS):
            for name, results in runs.items():
                results.append(in_child(lambda name=name: measured(ways[name], folder)))
    best = {name: {key: min(run[key] for run in results) for key in results[0]} for name, results in runs.items()}
    if only:
        print(*best.items(), sep="\n")
        return
    save("meta_init", "MetaInit", METHOD, rows(best))


def rows(best: dict[str, dict[str, float]]) -> list[Row]:
    def time(title: str, name: str, peer: str, target: float | None) -> Row:
        return Row(title, "s", best[name]["seconds"], best[peer]["seconds"], peer, target)

    def memory(name: str) -> Row:
        limit = 1.05 * best[name]["final_mib"] + best[name]["largest_mib"]
        return Row(f"Peak memory: {name}", "MiB", best[name]["peak_mib"], limit, "limit", 1.0)

    return [
        Row("Recording 70B parameters: time", "s", best["70B"]["seconds"], target=2.0),
        Row("Recording 70B parameters: memory", "MiB", best["70B"]["peak_mib"], target=50.0),
        time("Exact", "exact", "eager", 1.1),
        time("Fast", "fast", "eager", 0.35),
        time("Fast, against the recipe", "fast", "recipe", 1.0),
        time("From safetensors", "safetensors", "eager and load", 0.25),
        time("From safetensors, against a memory map", "safetensors", "from_pretrained", None),
        *(memory(f"{mode}{dtype}") for dtype in ("", ", bf16") for mode in ("exact", "fast", "safetensors")),
        time("Ten times the layers", "300 layers", "30 layers", 12.0),
    ]


if __name__ == "__main__":
    main(sys.argv[1:])
