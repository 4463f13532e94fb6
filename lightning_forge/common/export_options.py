"""The export settings that need no Trainer. The command line reads this table, so nothing here imports torch."""

# ruff: noqa: RUF009  (`_option` returns a `dataclasses.field`)
import dataclasses
from typing import Any


def _option(default: Any, placeholder: str, text: str, *, verify: bool = True) -> Any:
    """A setting with its help on the command line, and whether the `verify` command has it too."""
    return dataclasses.field(default=default, metadata={"metavar": placeholder, "help": text, "verify": verify})


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The settings as they were given. A new one needs a line here, and an argument of `Export`."""

    method: Any = _option(None, "NAME", "The method or submodule to export, or the import path of a function.")
    outputs: Any = _option(None, "NAMES", "The outputs to keep, as [logits], or to rename too, as {output_0: logits}.")
    submodules: Any = _option(None, "NAMES", "Submodules to export to one file each, as [encoder,decoder].")
    weights: Any = None
    dynamic: Any = _option("auto", "AXES", "auto, false, or the dynamic axes of each input, as {input_ids: [0, 1]}.")
    dtype: Any = _option(None, "DTYPE", "The dtype of the file's weights and float inputs. Default: float32.")
    tolerance: Any = _option(None, "ERROR", "The largest error that passes, as a fraction of an output's scale.")
    device: str = _option("auto", "DEVICE", "Where to verify the file: auto, cpu, cuda or cuda:1.")
    check_inputs: Any = _option(None, "FUNCTION", "More example calls to verify on, given like --inputs.")
    generate: bool = _option(False, "BOOL", "A Hugging Face model for decoding, with a key-value cache.")
    format: str | None = _option(None, "NAME", "aoti makes a .pt2 path an AOTInductor package.", verify=False)
    opset: int | None = _option(None, "N", "The ONNX opset to write.", verify=False)
    quantize: str | None = _option(None, "FORM", "int8, int4, or auto for the fastest ONNX file that holds the limits.")
    optimize: bool = _option(False, "BOOL", "Use ONNX Runtime's fused operators.", verify=False)
    assets: Any = _option((), "PATHS", "More files for a model folder, which is a path that ends in /.", verify=False)
    metadata: Any = _option(None, "DICT", "Strings to store with the file, as {version: 3}.", verify=False)
    swaps: Any = _option(None, "DICT", "Replacements for layers, as {fused.Norm: torch.nn.LayerNorm}.", verify=False)
    script: Any = _option(None, "NAMES", "For TorchScript, submodules to script instead of trace.", verify=False)
