"""How PEFT renames the keys of the model that it wraps. PEFT is not imported."""

import re

from torch import nn

from lightning_forge.common.names import child_name

# A wrapped layer becomes `base_layer`. One of `modules_to_save` becomes `original_module` and a copy for each adapter.
_LEVELS = re.compile(r"(?<=\.)(base_layer|original_module|modules_to_save\.[^.]+)(\.|$)")
_INDEPENDENT_INITS = (True, False, "gaussian", "orthogonal")


def unwrapped_key(key: str) -> str:
    """The key of a tensor or module before PEFT wrapped its layer."""
    return _LEVELS.sub("", key).removesuffix(".")


def adapter_prefixes(module: nn.Module) -> tuple[str, ...]:
    """The prefixes of the keys that adapters have added."""
    return tuple(
        f"{child_name(prefix, name)}."
        for prefix, child in module.named_modules()
        for name in getattr(child, "adapter_layer_names", ())
        if name != "modules_to_save"
    )


def initializes_from_base(module: nn.Module) -> bool:
    """Whether an adapter's first values are computed from the base weights, as those of DoRA and PiSSA are."""
    configs = [config for child in module.modules() for config in vars(child).get("peft_config", {}).values()]
    return any(
        getattr(config, "use_dora", False) or getattr(config, "init_lora_weights", True) not in _INDEPENDENT_INITS
        for config in configs
    )
