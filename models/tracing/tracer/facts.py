"""Lists the model's parameters, and its limit on positions."""

from collections import defaultdict
from typing import Any

import torch

from .adapters import former_modules
from .building import Built, is_plain_linear, linear_widths
from .steps import Json


def list_parameters(built: Built, trained: set[int]) -> list[Json]:
    """`trained` has the places of those that the loss has a gradient for."""
    former = former_modules(built.model)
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
