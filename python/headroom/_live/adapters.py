"""Turns peft's live LoRA settings back into the ones that a user would write for a mixture of experts."""

from typing import Any

# transformers 5 keeps all experts in two parameters. peft maps the modules that they once were onto these, in place.
_FORMER_MODULES = {
    "gate_up_proj": ["gate_proj", "up_proj", "w1", "w3"],
    "down_proj": ["down_proj", "w2"],
    "gate.weight": ["gate"],
}
_JOINED_PATTERN = r".*\.gate_up_proj"


def with_experts_as_modules(settings: dict[str, Any]) -> dict[str, Any]:
    """Leaves any other use of `target_parameters` as it is, which `check` then reports as not modelled."""
    targets = settings.get("target_parameters", [])
    names = {name for name in _FORMER_MODULES for target in targets if f".{target}".endswith(f".{name}")}
    if not names or len(names) != len(targets):
        return settings
    if settings.get("rank_pattern") == {_JOINED_PATTERN: 2 * settings["r"]}:
        modules = [module for name in sorted(names) for module in _FORMER_MODULES[name]]
    elif names == {"gate_up_proj", "down_proj"} and "rank_pattern" not in settings:
        modules = ["experts"]
    else:
        return settings
    spent = ("target_parameters", "rank_pattern", "alpha_pattern")
    kept = {key: value for key, value in settings.items() if key not in spent}
    return kept | {"target_modules": [*settings.get("target_modules", []), *modules]}
