"""The latency of our AOTInductor package, against one that is built by hand from the same model.

python -m benchmarks.aoti
"""

import os
import tempfile
import time
import warnings

import torch
import torch._inductor
from torch import nn

import lightning_forge
from benchmarks.harness import Row, save

ROUNDS, CALLS = 15, 10


def milliseconds(package, x):
    start = time.process_time()
    for _ in range(CALLS):
        package(x)
    return (time.process_time() - start) * 1000 / CALLS


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval(), torch.randn(4, 64, 256)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        ours, by_hand = (os.path.join(folder, name) for name in ("ours.pt2", "by_hand.pt2"))
        lightning_forge.export_model(model, ours, x, format="aoti", dynamic={"src": [0, 1]})
        shapes = [dict.fromkeys((0, 1), torch.export.Dim.AUTO)]
        program = torch.export.export(model, (x,), dynamic_shapes=shapes)
        torch._inductor.aoti_compile_and_package(program, package_path=by_hand)
        packages = [torch._inductor.aoti_load_package(path) for path in (ours, by_hand)]
        _, *rounds = [[milliseconds(package, x) for package in packages] for _ in range(ROUNDS + 1)]
    method = (
        '`export_model(format="aoti")` against `torch.export.export` and `aoti_compile_and_package`, with the same '
        f"dynamic axes, on two transformer layers of width 256. The two alternate for {ROUNDS} rounds of {CALLS} calls "
        "after a warm-up."
    )
    row = Row.of("CPU time of a call", "ms", *zip(*rounds, strict=True), "built by hand", 1.05)
    save("aoti", "AOTInductor", method, [row])


if __name__ == "__main__":
    main()
