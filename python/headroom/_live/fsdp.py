"""Writes accelerate's live FSDP plugin down as the config that would build it."""

import json
import os
from typing import Any

import torch

_WRAP_POLICIES = {None: "NO_WRAP", "transformer_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}


def takes_fsdp_from_accelerate(trainer: Any) -> bool:
    """Under `accelerate launch`, the plugin takes from the environment whatever the trainer's arguments leave out."""
    return bool(trainer.is_fsdp_enabled and (not trainer.args.fsdp or os.environ.get("ACCELERATE_USE_FSDP") == "true"))


def _wrap_policy(policy: Any) -> str:
    function = getattr(policy, "func", policy)
    name = function and getattr(function, "__name__", type(function).__name__)
    return _WRAP_POLICIES.get(name, name)


def accelerate_config(plugin: Any) -> str:
    version = getattr(plugin, "fsdp_version", 1)
    keys = {
        "version": version,
        "auto_wrap_policy": _wrap_policy(plugin.auto_wrap_policy),
        "state_dict_type": plugin.state_dict_type.name,
        "cpu_ram_efficient_loading": bool(plugin.cpu_ram_efficient_loading),
        "activation_checkpointing": bool(plugin.activation_checkpointing),
    }
    if version == 2:
        keys["reshard_after_forward"] = plugin.reshard_after_forward
        keys["offload_params"] = isinstance(plugin.cpu_offload, torch.distributed.fsdp.CPUOffloadPolicy)
    else:
        keys["sharding_strategy"] = (plugin.sharding_strategy or plugin.reshard_after_forward).name
        keys["offload_params"] = bool(plugin.cpu_offload and plugin.cpu_offload.offload_params)
        keys["backward_prefetch"] = plugin.backward_prefetch.name if plugin.backward_prefetch else "NO_PREFETCH"
        keys["forward_prefetch"] = bool(plugin.forward_prefetch)
    # `check` does not model these, and says so.
    keys |= {
        name: True for name in ("ignored_modules", "activation_checkpointing_offload") if getattr(plugin, name, None)
    }
    lines = [f"  fsdp_{name}: {json.dumps(value)}\n" for name, value in keys.items()]
    return "".join(["distributed_type: FSDP\nfsdp_config:\n", *lines])
