"""The commands' arguments. The export settings, with their types and help, are those of the `Export` callback."""

import inspect
from collections.abc import Sequence
from typing import Any

import docstring_parser
from jsonargparse import SUPPRESS, ArgumentParser

from lightning_forge.callbacks.export import Export
from lightning_forge.cli.doctor import own_version
from lightning_forge.common.arguments import suggest

_EXPORT_SETTINGS = (
    "inputs",
    "method",
    "submodules",
    "dynamic",
    "dtype",
    "opset",
    "swaps",
    "tolerance",
    "device",
    "script",
    "check_inputs",
)
_VERIFY_SETTINGS = ("inputs", "method", "submodules", "dtype", "tolerance", "device", "check_inputs")


def parse(arguments: Sequence[str] | None) -> tuple[str, dict[str, Any]]:
    """Return the command, and the options that were given to it."""
    parser = _Parser(prog="lightning-forge", description="Export and verify models from checkpoints.")
    parser.add_argument("--version", action="version", version=own_version())
    commands = parser.add_subcommands(dest="command")
    for name, summary, settings in (
        ("export", "Export a checkpoint, and verify the file.", _EXPORT_SETTINGS),
        ("verify", "Check an exported file against a checkpoint.", _VERIFY_SETTINGS),
        ("doctor", "Check the installation, and say how to fix each problem.", ()),
    ):
        command = _Parser(description=summary)
        if settings:
            _add_run(command, name)
            _add_settings(command, settings)
        command.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
        commands.add_subcommand(name, command, help=summary)
    parsed = parser.parse_args(arguments)
    return parsed.command, dict(parsed[parsed.command].as_dict())


class _Parser(ArgumentParser):
    def parse_args(self, args: Any = None, *rest: Any, **options: Any) -> Any:
        flags = [flag for action in self._actions for flag in action.option_strings]
        if "--json" in flags:
            for given in (each.partition("=")[0] for each in args or () if each.startswith("--")):
                if given.partition(".")[0] not in flags:
                    self.error(f"There is no option {given}.{suggest(given, flags)}")
        return super().parse_args(args, *rest, **options)


def _add_run(parser: ArgumentParser, command: str) -> None:
    path = f"The file to {command}, or a list of them. The default is the path of the config's Export, else model.onnx."
    parser.add_argument("--path", "--output", "-o", type=str | list[str] | None, help=path)
    parser.add_argument(
        "--checkpoint", "--ckpt_path", "--weights", type=str, required=True, help="The trained weights."
    )
    parser.add_argument("--config", "-c", type=str | None, help="The config.yaml that LightningCLI saved for the run.")
    parser.add_argument("--model", type=str | None, help="The model's import path, if the config has no `class_path`.")
    parser.add_argument("--data", type=str | None, help="The data module's import path, likewise.")


def _add_settings(parser: ArgumentParser, names: Sequence[str]) -> None:
    group = parser.add_argument_group("settings, which replace those of the config's Export")
    helps = {each.arg_name: each.description for each in docstring_parser.parse(Export.__doc__ or "").params}
    parameters = inspect.signature(Export.__init__).parameters
    for name in names:
        flags = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        group.add_argument(*flags, type=parameters[name].annotation, default=SUPPRESS, help=helps[name])
