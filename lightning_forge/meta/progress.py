"""A progress bar that appears only if the work turns out to be long, and only on the first rank."""

import sys
import time
from typing import Any

import torch

DELAY = 3.0


class Progress:
    """Counts bytes towards `total`."""

    def __init__(self, total: int, enabled: bool) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._enabled = enabled and not (distributed and torch.distributed.get_rank())
        self._total, self._done, self._start = total, 0, time.monotonic()
        self._bar: Any = None

    def advance(self, nbytes: int) -> None:
        """Count more bytes as done."""
        self._done = min(self._done + nbytes, self._total)
        if self._bar is None and self._enabled and time.monotonic() - self._start >= DELAY:
            from tqdm.auto import tqdm

            options: dict[str, Any] = {"unit": "B", "unit_scale": True, "unit_divisor": 1024, "leave": False}
            options["mininterval"] = 0.1 if sys.stderr.isatty() else 10.0  # a log keeps every update
            self._bar = tqdm(desc="Materializing", total=self._total, initial=self._done, **options)
        if self._bar is not None:
            self._bar.update(self._done - self._bar.n)

    def close(self) -> None:
        """Remove the bar."""
        if self._bar is not None:
            self._bar.close()
