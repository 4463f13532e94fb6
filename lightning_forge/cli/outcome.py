"""What a command returns."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Whether a command succeeded, what to print for people, and what to print with `--json`."""

    passed: bool
    text: str
    data: dict[str, Any]
