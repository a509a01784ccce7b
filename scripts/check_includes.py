"""Checks the direction of the includes within planner/. CMake enforces it between the top folders."""

import re
import sys
from pathlib import Path

PLANNER = Path(__file__).resolve().parent.parent / "planner"

_BASE = {"schedule", "job", "operators", "simulator"}
_STACK = _BASE | {"stacks", "search"}
# Each folder, and the others that it may include. `stacks` itself is the table through which the rest reaches a stack.
MAY_INCLUDE = {
    "schedule": set(),
    "job": {"schedule"},
    "operators": {"schedule", "job"},
    "simulator": {"schedule", "job"},
    "calibration": _BASE,
    "search": _BASE | {"stacks"},
    "stacks/native": _STACK,
    "stacks/emulation": _STACK,
    "stacks/hf": _STACK | {"stacks/emulation"},
    "stacks/megatron": _STACK | {"stacks/emulation"},
    "stacks": _BASE | {"stacks/native", "stacks/emulation", "stacks/hf", "stacks/megatron"},
    "advice": _STACK,
}


def folder_of(path: Path) -> str:
    return "/".join(path.parent.parts[: 2 if path.parts[0] == "stacks" else 1])


def wrong_includes(planner: Path) -> list[str]:
    wrong = []
    for file in sorted([*planner.rglob("*.cpp"), *planner.rglob("*.h")]):
        path = file.relative_to(planner)
        own = folder_of(path)
        for number, line in enumerate(file.read_text().splitlines(), 1):
            included = re.match(r'#include "planner/(.+)"', line)
            if included and (other := folder_of(Path(included[1]))) not in {own, *MAY_INCLUDE.get(own, ())}:
                wrong.append(f"planner/{path}:{number}: {own}/ may not include {other}/")
    return wrong


def comparisons_of_stacks(root: Path) -> list[str]:
    """Outside planner/stacks/, code asks a stack a question, and never which stack it is."""
    files = [file for top in ("planner", "importers", "run", "app") for file in sorted((root / top).rglob("*.[ch]*"))]
    return [
        f"{file.relative_to(root)}:{number}: ask traits_of or rules_of instead of comparing stacks"
        for file in files
        if PLANNER / "stacks" not in file.parents
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if re.search(r"[=!]= Stack::", line)
    ]


if __name__ == "__main__":
    sys.exit("\n".join(wrong_includes(PLANNER) + comparisons_of_stacks(PLANNER.parent)) or 0)
