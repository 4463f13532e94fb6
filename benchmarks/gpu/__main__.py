"""Check and time the package on one GPU. Installs nothing, needs no network, and writes each result as it arrives."""

import argparse
import concurrent.futures
import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]

_SHARE_FOR_CHECKS = 0.6
_CORES_FOR_A_PART = 2
_FIND_GPU = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
_PEERS = ("each block", "whole model")

# Small, and run side by side.
CHECKS = {
    "one-GPU tests": [],
    "three callbacks, bf16-mixed": ["callbacks"],
    "three callbacks, reduce-overhead": ["cuda_graphs"],
    "FSDP2 on one rank": ["fsdp2"],
    "Liger": ["liger"],
    "runtime in a child process": ["child_process"],
    "float16 file": ["onnx_file", {"dtype": "float16"}],
    "optimized file": ["onnx_file", {"optimize": True}],
    "optimized float16 file": ["onnx_file", {"optimize": True, "dtype": "float16"}],
    "doctor": ["doctor"],
}
# Beside those, but in turn, since each takes much of the GPU's memory. They fill the caches for the timings.
COLD_STARTS = {f"training, cold, {who}": ["training", who, "cold"] for who in ("eager", "ours", *_PEERS)}
# With nothing beside them.
TIMINGS = {f"training, warm, {who}": ["training", who, "warm"] for who in ("eager", "ours", *_PEERS)}
TIMINGS["initialization"] = ["initialization"]
PARTS = CHECKS | COLD_STARTS | TIMINGS


@dataclasses.dataclass
class Run:
    """One run of the command. `setup` holds the fields of `parts.Setup`."""

    setup: dict[str, Any]
    output: Path
    results: dict[str, Any]
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    running: set[subprocess.Popen[bytes]] = dataclasses.field(default_factory=set)

    def run_part(self, name: str, deadline: float) -> None:
        start, part = time.monotonic(), PARTS[name]
        log = self.output / f"{name.replace(', ', '-').replace(' ', '-')}.log"
        if not part and not importlib.util.find_spec("pytest"):
            status, figures = "skipped", {"reason": "pytest is not installed"}
        elif not part and self.setup["device"] == "cpu":
            status, figures = "skipped", {"reason": "there is no CUDA device"}
        else:
            folder = Path(tempfile.mkdtemp(dir=self.setup["folder"]))
            status = self._execute(part, folder, log, deadline)
            figures = json.loads(saved.read_text()) if (saved := folder / "figures.json").exists() else {}
            if status != "passed" or not part:
                figures["last line"] = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
            if "skipped" in figures:
                status, figures = "skipped", {"reason": figures["skipped"]}
        self._record(name, {"status": status, **figures, "took (s)": time.monotonic() - start})

    def run_in_turn(self, names: list[str], deadline: float) -> None:
        for name in names:
            self.run_part(name, deadline)

    def compare(self) -> None:
        """Record our training's figures as ratios to those of each peer."""
        parts, ratios = self.results["parts"], {}
        for start, figure in (("cold", "first step (s)"), ("warm", "first step (s)"), ("warm", "step (ms)")):
            found = {who: parts.get(f"training, {start}, {who}", {}).get(figure) for who in ("ours", "eager", *_PEERS)}
            if ours := found.pop("ours"):
                label = f"{start} {figure.partition(' (')[0]}"
                ratios |= {f"{label}, ours / {who}": ours / value for who, value in found.items() if value}
        if ratios:
            self._record("ratios", {"status": "derived", **ratios})

    def _execute(self, part: list[Any], folder: Path, log: Path, deadline: float) -> str:
        arguments = ["benchmarks.gpu.parts", json.dumps([self.setup, *part])]
        if not part:
            markers = "gpu and not distributed" + " and not slow" * (self.setup["device"] != "gpu")
            arguments = ["pytest", str(ROOT / "tests"), "-m", markers, "-v", "-ra"]
            arguments += ["-p", "no:cacheprovider"]
            if importlib.util.find_spec("xdist") and (workers := min(4, os.cpu_count() // 4)) > 1:
                arguments += ["-n", str(workers)]
        stand_in = ["tests.hostcuda", "-m"] if self.setup["device"] == "stand-in" and part else []
        # By hand, a restart keeps Inductor's folder. Ours has only `cache_dir`, as on a new machine.
        inductor = next(
            (f"{self.setup['folder']}/{x.replace(' ', '-')}" for x in _PEERS if x in part), f"{folder}/inductor"
        )
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "HOSTCUDA": "1" if self.setup["device"] == "stand-in" else "",
            "HF_HUB_OFFLINE": "1",
            "TORCHINDUCTOR_CACHE_DIR": inductor,
        }
        with log.open("w") as file:
            command = [sys.executable, "-m", *stand_in, *arguments]
            process = subprocess.Popen(
                command, stdout=file, stderr=file, cwd=folder, env=environment, start_new_session=True
            )
        self.running.add(process)
        try:
            return "FAILED" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
        except subprocess.TimeoutExpired:
            _kill(process)
            return "CUT OFF"

    def _record(self, name: str, result: dict[str, Any]) -> None:
        with self.lock:
            self.results["parts"][name] = result
            partial = self.output / "results.partial"
            partial.write_text(json.dumps(self.results, indent=1) + "\n")
            partial.replace(self.output / "results.json")
            print(f"{result['status']:8}{name}")
            for key, value in list(result.items())[1:]:
                for item in value if isinstance(value, list) else [value]:
                    print(f"{'':10}{key}: {item:{'.3g' if isinstance(item, float) else ''}}", flush=True)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """End a part with the compilers and workers that it has started."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=["gpu", "stand-in", "cpu"], default="gpu", help="small unless gpu")
    parser.add_argument("--small", action="store_true", help="time tiny models in place of the 7B and 1B ones")
    parser.add_argument("--minutes", type=float, default=9, help="cut off what has not finished by then")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the parts whose name contains this")
    parser.add_argument("--output", type=Path, help="the folder for the results and logs; by default a temporary one")
    options, start = parser.parse_args(), time.monotonic()
    machine = options.device
    if options.device == "gpu":
        machine = subprocess.check_output([sys.executable, "-c", _FIND_GPU], text=True).strip()
        if not machine:
            parser.error("torch sees no GPU. To try the command itself, use --device stand-in or --device cpu.")
    packages = ("torch", "lightning", "onnxruntime", "onnxruntime-gpu", "onnxscript")
    versions = {name: found.version for name in packages for found in importlib.metadata.distributions(name=name)}
    options.output = options.output or Path(tempfile.mkdtemp(prefix="gpu-results-"))
    options.output.mkdir(parents=True, exist_ok=True)
    small, seconds = options.small or options.device != "gpu", 60 * options.minutes

    def chosen(parts: dict[str, Any]) -> list[str]:
        """One kind of training needs the others, for eager's losses and for its cache."""
        return [name for name in parts if options.only in name or (wants_training and name.startswith("training"))]

    wants_training = any(options.only in name for name in PARTS if name.startswith("training"))
    if not chosen(PARTS):
        parser.error(f"No part has {options.only!r} in its name. They are: {'; '.join(PARTS)}.")
    with tempfile.TemporaryDirectory() as folder:
        results = {"device": machine, "small": small, "versions": versions, "parts": {}}
        run = Run({"device": options.device, "small": small, "folder": folder}, options.output.resolve(), results)
        pool = concurrent.futures.ThreadPoolExecutor(max(1, os.cpu_count() // _CORES_FOR_A_PART))
        try:
            lanes = [chosen(COLD_STARTS), *([name] for name in chosen(CHECKS))]
            list(pool.map(lambda names: run.run_in_turn(names, start + _SHARE_FOR_CHECKS * seconds), lanes))
            run.run_in_turn(chosen(TIMINGS), start + seconds)
            run.compare()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for process in list(run.running):
                _kill(process)
    print(f"The results and each part's log are in {options.output}.")
    return int(any(part["status"] in ("FAILED", "CUT OFF") for part in results["parts"].values()))


if __name__ == "__main__":
    sys.exit(main())
