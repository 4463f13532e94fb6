"""The commands' arguments. Nothing here imports torch, so that `--help` and a mistyped option answer at once."""

import argparse
import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import jsonargparse
import yaml

from lightning_forge import __version__
from lightning_forge.cli.yaml_limits import check_size
from lightning_forge.common.export_options import ExportOptions
from lightning_forge.common.names import suggest
from lightning_forge.errors import without_secrets

_INPUTS = {
    "metavar": "FUNCTION",
    "help": "An example call: a .pt file, or the import path of a function that returns one.",
}
_VALIDATE = {
    "metavar": "LIMITS",
    "help": "Run the validation with the file: true, false, or limits as {val_acc: 0.01}.",
}
_FLAGS = ("--generate", "--validate")
# The arguments of `Export` that decide the files.
_SETTINGS = {"inputs": _INPUTS, "validate": _VALIDATE} | {
    each.name: each.metadata for each in dataclasses.fields(ExportOptions) if each.metadata
}
_SUMMARIES = {
    "export": "Export a checkpoint, and verify the file.",
    "verify": "Check an exported file against a checkpoint.",
    "doctor": "Check the installation, and say how to fix each problem.",
}
_EXAMPLES = {
    "export": [
        "export lightning_logs/version_0",
        "export lightning_logs/version_0 --checkpoint best -o model.onnx --quantize int8",
        "export --model my_package.MyModel --checkpoint last.ckpt --inputs my_package.example",
    ],
    "verify": [
        "verify lightning_logs/version_0/model.onnx",
        "verify model.onnx lightning_logs/version_0 --device cuda",
    ],
    "doctor": ["doctor"],
}


# A value is read as YAML if it is a dict, a list, a flag or null. Any other is text, which the settings check.
_VALUE = dict[str, Any] | tuple[Any, ...] | bool | None | str


class _Parser(jsonargparse.ArgumentParser):
    """Answers wrong usage with one sentence."""

    def __init__(self, *, examples: Sequence[str], **options: Any) -> None:
        epilog = "examples:" + "".join(f"\n  lightning-forge {example}" for example in examples)
        super().__init__(epilog=epilog, formatter_class=_Formatter, allow_abbrev=False, **options)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if unknown := re.search(r"unrecognized arguments: (-[^\s=]*)", message, re.IGNORECASE):
            message = f"There is no option {unknown[1]:.50}.{suggest(unknown[1], self._option_string_actions, 0.7)}"
        self.exit(2, f"{self.prog}: {without_secrets(message).splitlines()[0]:.300}\n")


class _Formatter(argparse.RawDescriptionHelpFormatter, jsonargparse.DefaultHelpFormatter):
    """Leaves out the types and defaults, which the texts explain."""

    def _get_help_string(self, action: argparse.Action) -> str:
        return action.help or ""


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return the command, and the options that were given to it. Wrong usage exits with status 2."""
    command, rest = next(iter(arguments), ""), arguments[1:]
    if command not in _SUMMARIES:
        _answer_without_command(command)
    parser, words = _command_parser(command), []
    for word, following in itertools.zip_longest(rest, rest[1:], fillvalue=""):
        is_bare = word in _FLAGS and following.lower() not in ("true", "false") and not following.startswith("{")
        words.append(f"{word}=true" if is_bare else word)
        if (value := word.partition("=")[2] if word.startswith("-") else word).startswith(("[", "{")):
            try:
                check_size(value)
            except (ValueError, yaml.YAMLError) as error:
                if value.endswith(("]", "}")):
                    parser.error(
                        f"{value!r:.60} is not a list or a dict in YAML or JSON: {getattr(error, 'problem', error)}."
                    )
    options = vars(parser.parse_args(words))
    return command, {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}


def _answer_without_command(word: str) -> NoReturn:
    commands = "".join(f"\n  {name:9}{summary}" for name, summary in _SUMMARIES.items())
    parser = _Parser(
        prog="lightning-forge",
        usage="%(prog)s COMMAND [options]",
        description=f"Export and verify models from checkpoints.\n\ncommands, each with its own --help:{commands}",
        examples=[examples[0] for examples in _EXAMPLES.values()],
    )
    parser.add_argument("--version", action="version", version=__version__)
    if word.startswith("-"):
        parser.parse_args([word])
    problem = f"There is no command {word!r:.50}.{suggest(word, _SUMMARIES)}" if word else "Name a command."
    parser.error(f"{problem} The commands are {', '.join(_SUMMARIES)}.")


def _command_parser(command: str) -> _Parser:
    files = {"export": " [RUN]", "verify": " [FILE] [RUN]", "doctor": ""}[command]
    parser = _Parser(
        prog=f"lightning-forge {command}",
        usage=f"%(prog)s{files} [options]",
        description=_SUMMARIES[command],
        examples=_EXAMPLES[command],
    )
    parser.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
    if command == "doctor":
        return parser
    run = "The run's log folder, or one of its checkpoints."
    file = "The exported file. Its folder is the run, unless one is given. "
    parser.add_argument("locations", nargs="*", metavar=files.strip(), help=run if command == "export" else file + run)
    parser.add_argument(
        "--checkpoint",
        metavar="PATH",
        help="The trained weights: a path, or the run's best or last checkpoint.",
    )
    parser.add_argument("--config", "-c", metavar="PATH", help="The config.yaml that LightningCLI saved for the run.")
    parser.add_argument("--model", metavar="CLASS", help="The model's import path, if the run does not tell it.")
    parser.add_argument("--data", metavar="CLASS", help="The data module's import path, likewise.")
    parser.add_argument(
        "--path",
        "-o",
        type=tuple[str, ...] | str | None,
        help=f"The file to {command}, or a list as [a.onnx,b.pt2]. Default: that of the run's Export, or model.onnx.",
    )
    group = parser.add_argument_group("settings, which replace those of the run's Export")
    for name, entry in _SETTINGS.items():
        if command == "export" or entry.get("verify", True):
            options: dict[str, Any] = {"default": argparse.SUPPRESS, "metavar": entry["metavar"], "help": entry["help"]}
            group.add_argument(f"--{name}", type=_VALUE, **options)
    return parser
