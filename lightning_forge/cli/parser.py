"""The commands' arguments. Nothing here imports torch, so that `--help` and a mistyped option answer at once."""

import argparse
import dataclasses
import difflib
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import yaml

from lightning_forge import __version__
from lightning_forge.cli.yaml_limits import check_size
from lightning_forge.common.export_options import ExportOptions

_INPUTS = {
    "metavar": "FUNCTION",
    "help": "An example call: a .pt file, or the import path of a function that returns one.",
}
# The arguments of `Export` that need no Trainer.
_SETTINGS = {"inputs": _INPUTS} | {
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


class _Parser(argparse.ArgumentParser):
    """Answers wrong usage with one sentence."""

    def __init__(self, *, examples: Sequence[str], **options: Any) -> None:
        epilog = "examples:" + "".join(f"\n  lightning-forge {example}" for example in examples)
        super().__init__(epilog=epilog, formatter_class=_Formatter, allow_abbrev=False, **options)
        self.flags = ["--help"]

    def add_option(self, *flags: str, hidden: Sequence[str] = (), group: Any = None, **options: Any) -> None:
        """Add an option. Its `hidden` spellings work too, and are left out of the help."""
        action = (group or self).add_argument(*flags, **options)
        if hidden:
            options.update(dest=action.dest, help=argparse.SUPPRESS)
            self.add_argument(*hidden, **options)
        self.flags += [*flags, *hidden]

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message[:300]}\n")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=28)


def parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return the command, and the options that were given to it. Wrong usage exits with status 2."""
    command, rest = next(iter(arguments), ""), arguments[1:]
    if command not in _SUMMARIES:
        _answer_without_command(command)
    parser = _command_parser(command)
    options = vars(parser.parse_intermixed_args(_normalized(parser, rest)))
    for name, key, value in options.pop("entries", ()):  # `--dynamic.x=[0]` sets one entry of a dict
        options[name] = (options[name] if isinstance(options.get(name), dict) else {}) | {key: value}
    return command, options


def _answer_without_command(word: str) -> NoReturn:
    commands = "".join(f"\n  {name:9}{summary}" for name, summary in _SUMMARIES.items())
    parser = _Parser(
        prog="lightning-forge",
        usage="%(prog)s COMMAND [options]",
        description=f"Export and verify models from checkpoints.\n\ncommands, each with its own --help:{commands}",
        examples=[examples[0] for examples in _EXAMPLES.values()],
    )
    parser.add_option("--version", action="version", version=__version__)
    parser.parse_known_args([word])
    problem = f"There is no command {word!r:.50}.{_nearest(word, list(_SUMMARIES))}" if word else "Name a command."
    parser.error(f"{problem} The commands are {', '.join(_SUMMARIES)}.")


def _command_parser(command: str) -> _Parser:
    files = {"export": " [RUN]", "verify": " [FILE] [RUN]", "doctor": ""}[command]
    parser = _Parser(
        prog=f"lightning-forge {command}",
        usage=f"%(prog)s{files} [options]",
        description=_SUMMARIES[command],
        examples=_EXAMPLES[command],
    )
    parser.add_option("--json", action="store_true", help="Print the result as one JSON object.")
    if command == "doctor":
        return parser
    run = "The run's log folder, or one of its checkpoints."
    file = "The exported file. Its folder is the run, unless one is given. "
    parser.add_argument("locations", nargs="*", metavar=files.strip(), help=run if command == "export" else file + run)
    parser.add_option(
        "--checkpoint",
        hidden=["--ckpt_path", "--weights"],
        metavar="PATH",
        help="The trained weights: a path, or the run's best or last checkpoint.",
    )
    parser.add_option("--config", "-c", metavar="PATH", help="The config.yaml that LightningCLI saved for the run.")
    parser.add_option("--model", metavar="CLASS", help="The model's import path, if the run does not tell it.")
    parser.add_option("--data", metavar="CLASS", help="The data module's import path, likewise.")
    parser.add_option(
        "--path",
        "-o",
        hidden=["--output"],
        type=_value,
        help=f"The file to {command}, or a list as [a.onnx,b.pt2]. Default: that of the run's Export, or model.onnx.",
    )
    group = parser.add_argument_group("settings, which replace those of the run's Export")
    for name, entry in _SETTINGS.items():
        if command == "export" or entry.get("verify", True):
            hidden = [f"--{name.replace('_', '-')}"] if "_" in name else []
            options = {"type": _value, "default": argparse.SUPPRESS, "metavar": entry["metavar"], "help": entry["help"]}
            parser.add_option(f"--{name}", hidden=hidden, group=group, **options)
    parser.add_argument("--entries", type=_entry, action="append", default=[], help=argparse.SUPPRESS)
    return parser


def _normalized(parser: _Parser, arguments: Sequence[str]) -> list[str]:
    """Refuse unknown options, give a bare `--generate` its value, and turn `--name.key` into `--entries`."""
    words = []
    remaining = iter(itertools.zip_longest(arguments, arguments[1:], fillvalue=""))
    for word, following in remaining:
        option, equals, value = word.partition("=")
        flag, dot, key = option.partition(".")
        if not word.startswith("--") or word == "--":
            words.append(word)
        elif flag not in parser.flags or (dot and flag[2:] not in _SETTINGS):
            parser.error(f"There is no option {option:.50}.{_nearest(flag, parser.flags)}")
        elif dot:
            words.append(f"--entries={flag[2:]}={key}={value if equals else next(remaining, [''])[0]}")
        else:
            is_bare = word == "--generate" and following.lower() not in ("true", "false")
            words.append(f"{word}=true" if is_bare else word)
    return words


def _nearest(word: str, valid: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(word.lower(), valid, n=1, cutoff=0.7)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def _entry(text: str) -> tuple[str, str, Any]:
    name, key, value = text.split("=", 2)
    return name, key, _value(value)


def _value(text: str) -> Any:
    """Read a list, a dict, true, false or null as YAML. Anything else is a string, which the settings check."""
    if text.strip()[:1] + text.strip()[-1:] not in ("[]", "{}") and text.lower() not in ("true", "false", "null"):
        return text
    try:
        check_size(text)
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        cause = getattr(error, "problem", error)
        raise argparse.ArgumentTypeError(f"{text!r:.60} is not a list or a dict in YAML or JSON: {cause}.") from error
