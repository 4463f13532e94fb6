"""The errors and the warning that this package raises. None of them shows a URL's credentials or query."""

import re
import traceback

_CREDENTIALS = re.compile(r"(?<=\w://)[^\s/]*@")
_QUERY = re.compile(r"""(\w://[^\s?'"`]*)\?[^\s'"`]*[^\s'"`.,:;)]""")


def without_secrets(text: str) -> str:
    """Return `text` with each URL's user, password and query left out. A signed URL has its token in the query."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


def safe_cause(error: BaseException) -> BaseException | None:
    """Return `error` to raise another one from, or None if a traceback would then show a URL's secrets."""
    shown = "".join(traceback.format_exception(error))
    return error if without_secrets(shown) == shown else None


def _discreet(args: tuple[object, ...]) -> list[object]:
    return [without_secrets(each) if isinstance(each, str) else each for each in args]


class ForgeError(RuntimeError):
    """Base class of the errors raised by `lightning_forge`."""

    def __init__(self, *args: object) -> None:
        super().__init__(*_discreet(args))


class MaterializeError(ForgeError):
    """A deferred model could not be filled, or was used before it was."""


class CompileError(ForgeError):
    """A model could not be compiled, or its compiled form differs from eager."""


class StrategyError(ForgeError):
    """The Trainer's strategy does not support what was asked."""


class ExportError(ForgeError):
    """A model could not be exported, or the file differs from the model."""


class ForgeWarning(UserWarning):
    """Category of the warnings issued by `lightning_forge`."""

    def __init__(self, *args: object) -> None:
        super().__init__(*_discreet(args))
