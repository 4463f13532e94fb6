"""Why a method does not run compiled."""

import dataclasses
import logging
import traceback
from collections.abc import Sequence

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Obstacle:
    """A reason to run a method as plain Python.

    Attributes:
        reason: Completes a sentence that begins with the method's name.
        advice: What the user can do about it. None if nothing is wrong, and so there is no warning.
        stack: Where in the method it was met.
        in_submodules: Whether the method's submodules would meet it too. Otherwise they are compiled.
        is_error: Whether the user has asked for an error in this case.
    """

    reason: str
    advice: str | None = None
    stack: Sequence[traceback.FrameSummary] = ()
    in_submodules: bool = False
    is_error: bool = False

    @property
    def kind(self) -> str:
        """The reason without its details, which are in brackets."""
        return self.reason.partition(" (")[0]


class NotCompiledError(Exception):
    """A graph was refused or has failed. Nothing has changed, so the call can still be made as plain Python."""

    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle.reason)
        self.obstacle = obstacle


def failure(what: str, error: BaseException) -> Obstacle:
    """Log and describe an error in Dynamo, in the backend or in compiled code."""
    message = " ".join(f"{type(error).__name__}: {error}".strip().splitlines()[:2])[:200]
    _log.debug("A method %s.", what, exc_info=error)
    return Obstacle(f"{what} ({message})", "The `lightning_forge` logger has the traceback at debug level.")
