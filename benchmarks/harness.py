"""Measuring in fresh processes, and storing the results that `benchmarks.report` turns into a page."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

ROOT = Path(__file__).parent.parent
RESULTS = Path(__file__).parent / "results"
MIB = 1 << 20
_MARK = "RESULT "


@dataclasses.dataclass(frozen=True)
class Row:
    """One figure of ours beside a peer's.

    `target` bounds `ours / peer`, or `ours` itself where there is no peer. `spread` is the least and the greatest
    value of that figure in one round.
    """

    name: str
    unit: str
    ours: float
    peer: float | None = None
    peer_name: str = ""
    target: float | None = None
    spread: Sequence[float] = ()

    @classmethod
    def of(
        cls,
        name: str,
        unit: str,
        ours: Sequence[float],
        peer: Sequence[float] = (),
        peer_name: str = "",
        target: float | None = None,
    ) -> Self:
        """Make a row of medians from the figures of each round."""
        rounds = [mine / theirs for mine, theirs in zip(ours, peer, strict=True)] if peer else ours
        of_peer = statistics.median(peer) if peer else None
        return cls(name, unit, statistics.median(ours), of_peer, peer_name, target, (min(rounds), max(rounds)))

    @property
    def figure(self) -> float:
        return self.ours / self.peer if self.peer else self.ours

    @property
    def met(self) -> bool | None:
        return None if self.target is None else self.figure <= self.target


class Usage:
    """Wall time, CPU time and peak added resident memory of a block and its child processes, sampled every 5 ms."""

    seconds = cpu_seconds = peak_mib = 0.0

    def __enter__(self) -> Self:
        self._process = psutil.Process()
        self._base = self._peak = self._resident()
        self._done = threading.Event()
        self._sampler_seconds = 0.0
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()
        self._start, self._cpu_start = time.perf_counter(), self._cpu_time()
        return self

    def _cpu_time(self) -> float:
        """A child counts once it has ended."""
        times = self._process.cpu_times()
        return time.process_time() + times.children_user + times.children_system

    def _resident(self) -> int:
        total = self._process.memory_info().rss
        for child in self._process.children():
            with contextlib.suppress(psutil.Error):
                if child.cmdline() != self._process.cmdline():  # until it has started, it shares this one's memory
                    total += child.memory_info().rss
        return total

    def _sample(self) -> None:
        while not self._done.wait(0.005):
            self._peak = max(self._peak, self._resident())
        self._sampler_seconds = time.thread_time()

    def __exit__(self, *error: object) -> None:
        self.seconds = time.perf_counter() - self._start
        self._done.set()
        self._sampler.join()
        self.cpu_seconds = self._cpu_time() - self._cpu_start - self._sampler_seconds
        self.peak_mib = (max(self._peak, self._resident()) - self._base) / MIB

    def figures(self) -> dict[str, float]:
        return {"seconds": self.seconds, "cpu_seconds": self.cpu_seconds, "peak_mib": self.peak_mib}


def alternate(sides: Mapping[str, Callable[[], Mapping[str, float]]], rounds: int) -> dict[str, dict[str, list[float]]]:
    """Run the sides in turns, so that a slow moment of the machine touches them all, and list each one's figures."""
    runs: dict[str, dict[str, list[float]]] = {name: {} for name in sides}
    for number in range(rounds):
        for name in reversed(list(sides)) if number % 2 else sides:
            for figure, value in sides[name]().items():
                runs[name].setdefault(figure, []).append(value)
    return runs


def emit(**figures: Any) -> None:
    """In a child process: hand figures to `measure`."""
    print(f"\n{_MARK}{json.dumps(figures)}", flush=True)


def measure(module: str, *arguments: object, **variables: str) -> dict[str, Any]:
    """Run `python -m module arguments...` with extra environment variables, and return what it emitted last."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | variables)
    lines = [line for line in done.stdout.splitlines() if line.startswith(_MARK)]
    if done.returncode or not lines:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout}\n{done.stderr}")
    return dict(json.loads(lines[-1].removeprefix(_MARK)))


def save(name: str, title: str, method: str, rows: Iterable[Row]) -> None:
    """Print the rows, and store them with their method, the hardware and the versions."""
    listed = list(rows)
    for row in listed:
        peer = f" / {row.peer:.4g} ({row.peer_name}) = {row.figure:.3f}" if row.peer else ""
        verdict = {None: "", True: f"  met (<= {row.target})", False: f"  MISSED (<= {row.target})"}[row.met]
        spread = " ({:.3g} to {:.3g})".format(*row.spread) if row.spread else ""
        print(f"{row.name}: {row.ours:.4g} {row.unit}{peer}{spread}{verdict}")
    result = {"title": title, "method": method, "machine": _machine(), "rows": list(map(dataclasses.asdict, listed))}
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")


def _machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "lightning"))
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / (1 << 30):.0f} GiB; Python {platform.python_version()}, {versions}"
    )
