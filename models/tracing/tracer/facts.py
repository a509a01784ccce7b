"""Lists the model's parameters, and what transformers and peft can do with it."""

import importlib.util
from collections import defaultdict
from typing import Any

import torch

from .building import Built, is_plain_linear, linear_widths
from .steps import Json

# Before transformers 5, these were the names of routers and of the experts' matrices. Each set is one matrix now.
_FORMER_MODULES = (["gate"], ["gate_proj", "up_proj"], ["down_proj"], ["w1", "w3"], ["w2"])


def _former_modules(model: Any) -> dict[str, list[str]]:
    """Asks peft which bare parameters it adapts where a job names such a module."""
    if importlib.util.find_spec("peft") is None or not any(each.dim() == 3 for each in model.parameters()):
        return {}
    if importlib.util.find_spec("peft.utils.transformers_weight_conversion") is None:
        return {}
    import peft
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    found: dict[str, list[str]] = {}
    for names in _FORMER_MODULES:
        lora = peft.LoraConfig(target_modules=names)
        convert_peft_config_for_transformers(lora, model, None)
        found |= dict.fromkeys(lora.target_parameters or (), names)
    return found


def default_lora_targets(family: str) -> list[str]:
    if importlib.util.find_spec("peft") is None:
        return []
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

    targets = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(family)
    return targets if isinstance(targets, list) else []


def list_parameters(built: Built, trained: set[int]) -> list[Json]:
    """`trained` has the places of those that the loss has a gradient for."""
    former = _former_modules(built.model)
    # Of a shared parameter's owners, the embedding comes first.
    owners: dict[int, dict[Any, str]] = defaultdict(dict)
    for path, module in sorted(built.model.named_modules(), key=lambda named: named[1] is not built.embedding):
        for name, parameter in module.named_parameters(path, recurse=False):
            owners[id(parameter)].setdefault(module, name)
    listed = []
    for place, parameter in enumerate(built.parameters):
        module, name = next(iter(owners[id(parameter)].items()))
        entry: Json = {"name": name, "shape": list(parameter.shape) or [1]}
        if name.endswith(".weight") and (widths := linear_widths(module)):
            entry |= {"in_width": widths[0], "other_owners": len(owners[id(parameter)]) - 1}
            entry["is_quantizable"] = is_plain_linear(module) and not entry["other_owners"]
        elif isinstance(module, torch.nn.Embedding):
            entry["is_embedding"] = True
        else:
            entry["former_modules"] = next((names for end, names in former.items() if name.endswith(f".{end}")), [])
        entry |= {"is_frozen": built.frozen[place], "is_idle": place not in trained}
        entry["is_fp32"] = parameter.dtype == torch.float32
        listed.append({key: value for key, value in entry.items() if value})
    return listed


def position_limit(built: Built) -> tuple[int, bool]:
    """Returns the most positions, or 0, and whether they are the rows of a table that nothing can go past."""
    config = built.text_config
    names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
    most = next((value for name in names if isinstance(value := getattr(config, name, None), int) and value > 0), 0)
    embeddings = [module for module in built.model.modules() if isinstance(module, torch.nn.Embedding)]
    tables = [module.weight for module in embeddings if module is not built.embedding]
    # Some families keep a few rows before the first position.
    return most, most > 0 and any(most <= len(table) <= most + 4 for table in tables)


def buffer_bytes(built: Built) -> int:
    return sum(buffer.numel() * buffer.element_size() for buffer in built.model.buffers())
