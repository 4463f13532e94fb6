"""Classes with the names, attributes and arithmetic of fused layers that cannot run without CUDA.

Like a kernel, each one refuses to be traced.
"""

import enum
import math

import torch
from torch import nn


class AttnMaskType(enum.Enum):
    padding = 1
    causal = 2


def stand_in(qualified, forward, /, base=nn.Module, **attributes):
    """An instance of a new class of that name. A tuple of sizes under a weight's or bias's name becomes a parameter."""
    module, _, name = qualified.rpartition(".")
    layer = type(name, (base,), {"__module__": module, "forward": forward} if forward else {"__module__": module})()
    for key, value in attributes.items():
        is_parameter = isinstance(value, tuple) and ("weight" in key or "bias" in key)
        setattr(layer, key, nn.Parameter(torch.randn(value)) if is_parameter else value)
    return layer


def kernel(x):
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        raise RuntimeError("a fused kernel cannot be traced")
    return x.double()


def ln(x, weight, bias, eps, axes=1):
    x, dims = kernel(x), tuple(range(-axes, 0))
    x = (x - x.mean(dims, keepdim=True)) / (x.var(dims, correction=0, keepdim=True) + eps).sqrt()
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def rms(x, weight, eps, axes=1):
    x = kernel(x)
    return x / (x.square().mean(tuple(range(-axes, 0)), keepdim=True) + eps).sqrt() * (1 if weight is None else weight)


def dense(x, weight, bias=None):
    return (kernel(x) @ weight.double().T + (0 if bias is None or not bias.numel() else bias)).to(x.dtype)


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def silu(x):
    return (kernel(x) * x.sigmoid()).to(x.dtype)


def fill(scores, mask):
    return scores.masked_fill_(mask, -10000.0)


def apex_norm(name, shape=(8,), affine=True):
    def forward(self, input):
        axes = len(self.normalized_shape)
        if "RMS" in name:
            y = rms(input, self.weight, self.eps, axes)
        else:
            y = ln(input, self.weight, self.bias, self.eps, axes)
        return y.to(self.weight.dtype if "Mixed" in name else input.dtype)

    weights = dict.fromkeys(("weight",) if "RMS" in name else ("weight", "bias"), shape if affine else None)
    settings = {"normalized_shape": torch.Size(shape), "eps": 0.1, "elementwise_affine": affine}
    return stand_in(f"apex.normalization.fused_layer_norm.{name}", forward, **weights, **settings)


def apex_parallel(name, skip_bias_add, output_size=6):
    def forward(self, input_):
        if self.skip_bias_add:
            return dense(input_, self.weight), self.bias
        return dense(input_, self.weight, self.bias), None

    settings = {"input_size": 8, "output_size": output_size, "skip_bias_add": skip_bias_add}
    return stand_in(f"apex.transformer.tensor_parallel.layers.{name}", forward, weight=(6, 8), bias=(6,), **settings)


def apex_softmax(mask_type, fused=False, nemo=False):
    """With `fused` it takes float16 and does what the kernel does."""

    def forward(self, input, mask):
        scores = kernel(input) * self.scale
        if fused and mask_type == "causal":
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        result = (scores if mask is None else self.mask_func(scores, mask)).softmax(-1)
        if mask is not None and (fused or nemo):
            result = result * ~mask.all(-1, keepdim=True)
        return result.to(input.dtype)

    settings = {
        "input_in_fp16": fused,
        "input_in_bf16": False,
        "attn_mask_type": AttnMaskType[mask_type],
        "scaled_masked_softmax_fusion": fused,
        "mask_func": fill,
        "softmax_in_fp32": True,
        "scale": 0.5,
    }
    layer = stand_in("apex.transformer.functional.fused_softmax.FusedScaleMaskSoftmax", forward, **settings)
    if nemo:
        return stand_in("nemo.utils.export_utils.MatchedScaleMaskSoftmax", None, base=type(layer), **settings)
    return layer


def masked_instance_norm():
    def forward(self, input, mask):
        x, count = kernel(input), mask.sum(-1, keepdim=True)
        mean = (x * mask).sum(-1, keepdim=True) / count
        variance = (x.square() * mask).sum(-1, keepdim=True) / count - mean.square()
        return ((x - mean) / (variance + self.eps).sqrt() * self.weight[:, None] + self.bias[:, None]).to(input.dtype)

    name = "nemo.collections.tts.modules.submodules.MaskedInstanceNorm1d"
    return stand_in(name, forward, weight=(4,), bias=(4,), eps=0.1)


def centred_norm(qualified, centred):
    def forward(self, input):
        weight = self.weight + self.zero_centered_gamma
        y = rms(input, weight, self.eps) if "RMS" in qualified else ln(input, weight, self.bias, self.eps)
        return y.to(input.dtype)

    bias = {} if "RMS" in qualified else {"bias": (8,)}
    return stand_in(qualified, forward, weight=(8,), eps=0.1, zero_centered_gamma=centred, **bias)


TE_PLAIN = {
    "gelu": gelu,
    "qgelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
    "relu": lambda x: x.clamp(min=0),
    "srelu": lambda x: x * x.clamp(min=0),
    "silu": silu,
}
TE_GATED = {
    "geglu": lambda a, b: gelu(a) * b,
    "qgeglu": lambda a, b: TE_PLAIN["qgelu"](a) * b,
    "reglu": lambda a, b: TE_PLAIN["relu"](a) * b,
    "sreglu": lambda a, b: TE_PLAIN["srelu"](a) * b,
    "swiglu": lambda a, b: silu(a) * b,
    "glu": lambda a, b: a.sigmoid() * b,
    "clamped_swiglu": lambda a, b: TE_PLAIN["qgelu"](a.clamp(max=2.0)) * (b.clamp(-2.0, 2.0) + 1),
}


def te_layer(name, *, bias=True, split=False, return_bias=False, norm=None, return_norm=False, activation=None, tp=1):
    def run(self, x):
        if norm:
            gamma = self.layer_norm_weight + 1
            y = rms(x, gamma, self.eps) if norm == "RMSNorm" else ln(x, gamma, self.layer_norm_bias, self.eps)
            x = normed = y.to(x.dtype)
        if activation:
            x = dense(x, self.fc1_weight, self.fc1_bias)
            x = TE_PLAIN[activation](x) if activation in TE_PLAIN else TE_GATED[activation](*x.chunk(2, -1))
            weight, last_bias = self.fc2_weight, self.fc2_bias
        else:
            weight, last_bias = (torch.cat([getattr(self, n) for n in group]) for group in (weights, biases))
        outputs = [dense(x, weight), last_bias.to(x.dtype)] if return_bias else [dense(x, weight, last_bias)]
        outputs += [normed] if return_norm else []
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def projection(self, inp, is_first_microbatch=None, fp8_output=False, fp8_grad=False):
        return run(self, inp)

    def mlp(self, inp, is_first_microbatch=None):
        return run(self, inp)

    def paired(self, x):
        return run(self, x) if self.te_return_bias else (run(self, x), None)

    def bias_of(size):
        return (size,) if bias else torch.Tensor()

    weights, biases = (["q_weight", "k_weight"], ["q_bias", "k_bias"]) if split else (["weight"], ["bias"])
    state = {"use_bias": bias, "return_bias": return_bias, "apply_bias": bias and not return_bias, "tp_size": tp}
    if activation:
        width = 6 if activation in TE_PLAIN else 12
        state |= {"fc1_weight": (width, 8), "fc1_bias": bias_of(width), "fc2_weight": (8, 6), "fc2_bias": bias_of(8)}
        state |= {"activation": activation, "activation_params": {"limit": 2.0}}
    else:
        state |= dict.fromkeys(weights, (3, 8)) | dict.fromkeys(biases, bias_of(3))
        state |= {"weight_names": weights, "bias_names": biases}
    if norm:
        state |= {"layer_norm_weight": (8,), "layer_norm_bias": None if norm == "RMSNorm" else (8,), "eps": 0.1}
        state |= {"normalization": norm, "zero_centered_gamma": True, "return_layernorm_output": return_norm}
    if name.startswith("TE"):
        qualified = f"megatron.core.extensions.transformer_engine.{name}"
        return stand_in(qualified, paired, te_return_bias=return_bias, **state)
    file = {"Linear": "linear", "LayerNormLinear": "layernorm_linear", "LayerNormMLP": "layernorm_mlp"}[name]
    return stand_in(f"transformer_engine.pytorch.module.{file}.{name}", mlp if activation else projection, **state)


def flash_add_norm(prenorm=None):
    """The layer that takes `prenorm` when it is built, or with None the one that takes it at each call."""

    def triton(self, x, residual=None, prenorm=False, residual_in_fp32=False):
        total = x if residual is None else (x + residual).to(residual.dtype)
        y = rms(total, self.weight + getattr(self, "zero_centered_weight", 0), self.eps).to(x.dtype)
        return (y, total.float() if residual is None and residual_in_fp32 else total) if prenorm else y

    def cuda(self, x0, residual=None):
        return triton(self, x0, residual, self.prenorm, self.residual_in_fp32)

    if prenorm is None:
        name = "flash_attn.ops.triton.layer_norm.RMSNorm"
        return stand_in(name, triton, weight=(8,), eps=0.1, drop=None, zero_centered_weight=True)
    name = "flash_attn.ops.rms_norm.DropoutAddRMSNorm"
    return stand_in(name, cuda, weight=(8,), eps=0.1, p=0.5, prenorm=prenorm, residual_in_fp32=True)


def flash_dense(return_residual):
    def forward(self, x, process_group=None):
        y = dense(x, self.weight, self.bias)
        return (y, x) if self.return_residual else y

    name = "flash_attn.ops.fused_dense.FusedDense"
    return stand_in(name, forward, weight=(6, 8), bias=(6,), return_residual=return_residual)


def liger_rms_norm(name="LigerRMSNorm", offset=0.0, weight=(8,)):
    def forward(self, hidden_states):
        scale = None if self.weight is None else self.weight + self.offset
        return rms(hidden_states, scale, self.variance_epsilon).to(hidden_states.dtype)

    forward.__module__, forward.__qualname__ = "liger_kernel.transformers.rms_norm", f"{name}.forward"
    qualified = f"liger_kernel.transformers.rms_norm.{name}"
    return stand_in(qualified, forward, weight=weight, variance_epsilon=0.1, offset=offset, casting_mode="llama")


def liger_mlp(name):
    def forward(self, x):
        if "Phi3" in name:
            both = self.gate_up_proj(x)
            return self.down_proj(silu(both[..., :6]) * both[..., 6:])
        if "Sparse" in name:
            return self.w2(silu(self.w1(x)) * self.w3(x))
        gate = self.gate_proj(x) * getattr(self, "gate_multiplier", 1)
        activated = gelu(kernel(gate)).to(x.dtype) if "GEGLU" in name else silu(gate)
        return self.down_proj(activated * self.up_proj(x) * getattr(self, "down_multiplier", 1))

    gate, up, down = ("w1", "w3", "w2") if "Sparse" in name else ("gate_proj", "up_proj", "down_proj")
    state = {"gate_up_proj": nn.Linear(8, 12)} if "Phi3" in name else {gate: nn.Linear(8, 6), up: nn.Linear(8, 6)}
    state |= {"gate_multiplier": 0.5, "down_multiplier": 3.0} if "Falcon" in name else {}
    file = "geglu" if "GEGLU" in name else "swiglu"
    return stand_in(f"liger_kernel.transformers.{file}.{name}", forward, **state, **{down: nn.Linear(6, 8)})
