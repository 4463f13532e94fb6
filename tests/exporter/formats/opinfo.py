"""Comparing torch's operators with their ONNX translations, on samples from the database that torch tests itself with.

    python -m tests.exporter.formats.opinfo results.jsonl [operator ...]

Importing that database changes torch's global settings, so this runs in a process of its own.
"""

import functools
import itertools
import json
import re
import sys
import warnings

import torch
import torch._export.utils
from torch.testing._internal.common_methods_invocations import op_db

from lightning_forge.common._torch import tree_leaves
from tests.exporter.formats.operators import Call, outcomes

SAMPLES = {torch.float32: 4, torch.int64: 2}

_LARGE = ("large integers", "large and negative", "beyond a double", "around 2**31")
_INVALID_EDGE_VALUES = {
    **dict.fromkeys(["bincount", "one_hot", "repeat_interleave"], _LARGE),  # would ask for terabytes
    **dict.fromkeys(["__rpow__", "cosine_embedding_loss"], _LARGE),  # would overflow
    "searchsorted": ("a zero row", "negated", "negative", "zeros", "duplicates", "around 2**31"),  # no longer sorted
}
# ONNX Runtime's own `Elu`, `Tanh` and `Sigmoid` are exact to two units in the last place of 1, not of their result.
_APPROXIMATED = dict.fromkeys(["celu", "elu", "selu", "glu", "tanhshrink"], 2.4e-7)
_LEFT_OUT = re.compile(
    # Random, sampled with dropout, or uninitialized.
    r"(nn.functional.)?(cauchy|exponential|geometric|log_normal|normal|uniform|rand|multinomial|bernoulli|(new_)?empty"
    r"|.*dropout|rrelu|multi_head_attention|fractional_max_pool|.*_lowrank|resize_)"
    # Private, or another spelling of an operator that is tested.
    r"|_[a-z]|torch\.|native_|jiterator|unsafe_|.*_backward|(?!index).*_copy$|.*\.(grad|decomposed|without_cudnn)$"
    # Sparse, complex or narrow tensors, factorizations, and special functions that no network uses.
    r"|sparse|to_sparse|masked\.|signal\.|c(double|float|half)|bfloat16|half|cholesky|lu|geqrf|ormqr|qr|svd|pinverse"
    r"|linalg\.(?!cross|det|diagonal|vecdot|matrix_power|multi_dot|norm$|matrix_norm|vector_norm|slogdet|inv$)"
    r"|special\.(?!ndtr$|xlog1py|entr|log_ndtr)|polygamma|mvlgamma|fft\.i?hfft|.*linear_cross_entropy|bmm\."
)


def calls_of(info):
    """Return a few calls for each dtype, chosen to differ in their options."""
    # `topk` leaves the order of equal values open.
    function = (lambda *args: torch.topk(*args).values) if info.name == "topk" else info.op
    name, calls = info.name.removeprefix("nn.functional."), []
    for dtype, count in SAMPLES.items():
        if dtype not in info.supported_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        candidates = {}
        for sample in itertools.islice(info.sample_inputs("cpu", dtype), 200):
            call = Call.of(function, sample.input, *sample.args, **sample.kwargs)
            call.skipped = _INVALID_EDGE_VALUES.get(name, ())
            call.absolute_error = _APPROXIMATED.get(name, call.absolute_error)
            sizes = [x.numel() for x in call.tensors]
            if sample.kwargs.get("dropout_p"):
                continue
            if all(0 < size < 5000 for size in sizes) and sizes[:1] != [1] and _gives_tensors(call):
                arguments = [*enumerate(sample.args), *sample.kwargs.items()]
                candidates.setdefault(frozenset(map(_feature, arguments)) | {_feature(("x", sample.input))}, call)
        covered = set()
        for _ in range(min(count, len(candidates))):
            features = max(candidates, key=lambda features: len(features - covered))
            covered |= features
            calls.append(candidates.pop(features))
    return calls


def _feature(argument):
    name, value = argument
    return name, str([("tensor", x.ndim > 1) if torch.is_tensor(x) else x for x in tree_leaves(value)])


def _gives_tensors(call):
    try:
        return bool(call.run([x.clone() for x in call.tensors]))
    except (RuntimeError, ValueError, TypeError):
        return False


def main(results, *names):
    """Write a line for each operator as soon as it is done: its name, and each call with its outcome."""
    warnings.simplefilter("ignore")
    # torch lists its operators again three times for each export, which would double the time.
    torch._export.utils._materialize_cpp_cia_ops = functools.cache(torch._export.utils._materialize_cpp_cia_ops)
    with open(results, "w", buffering=1) as file:
        for info in op_db:
            is_wanted = info.full_name in names if names else not _LEFT_OUT.match(info.full_name)
            if is_wanted and (calls := calls_of(info)):
                found = [[call.label, outcome] for call, outcome in zip(calls, outcomes(calls), strict=True)]
                print(json.dumps([info.full_name, found]), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
