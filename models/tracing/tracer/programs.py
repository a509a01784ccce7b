"""Lays the recordings of one program at several shapes side by side, and writes it with sizes that are formulas."""

import math
from collections import defaultdict
from typing import Any

import torch

from .gradients import Allocation, Gradient, Gradients
from .sizes import Factor, Sizes, upper_fit
from .steps import Json, Program, Shape, Step, Value


def _by_site(program: Program) -> dict[int, list[Step]]:
    sites = defaultdict(list)
    for step in program.steps:
        if step.kind != "free":
            sites[step.site].append(step)
    return sites


def _outlasts_loop(program: Program, steps: list[Step]) -> bool:
    """Returns whether what a loop's first turn made here is still alive in its last, as in a list of results."""
    first = steps[0].outputs[0]
    last_turn = program.steps.index(steps[-1])
    sharers = {first}
    for value in program.values[first.index :]:
        if value.shares in sharers:
            sharers.add(value)
    return first.shares is None and any(value.freed_at is None or value.freed_at > last_turn for value in sharers)


def _reached_by_gradients(program: Program, results: list[Value], gradients: Gradients) -> set[Value | None]:
    reached: set[Value | None] = set(results)
    for step in reversed(program.steps):
        if not step.has_graph or not any(value in reached for value in step.outputs):
            continue
        if step.kind in ("operator", "function", "write_through"):
            reached.update(step.inputs[gradient.input] for gradient in gradients.of(step))
        else:
            reached.update(value for value in step.inputs if value and value.is_float)
    return reached


class Writer:
    """Takes the program at each shape, and at the first one's length with one sample. The first gives the steps."""

    def __init__(
        self, recorded: dict[Shape, Program], alone: Program | None, sizes: Sizes, gradients: Gradients
    ) -> None:
        self._recorded, self._sizes, self._gradients = recorded, sizes, gradients
        self._program = next(iter(recorded.values()))
        self._sites = {shape: _by_site(program) for shape, program in recorded.items()}
        self._own_sites = next(iter(self._sites.values()))
        self._sites_alone = _by_site(alone) if alone else self._own_sites
        self._factors: dict[Value, list[Factor]] = {}
        self._reached = _reached_by_gradients(self._program, self._program.results, gradients)
        self._kept_aside = _reached_by_gradients(self._program, self._program.side_results, gradients)
        self._outlasting: dict[int, bool] = {}

    def to_json(self) -> Json:
        steps: list[Json] = []
        turns: dict[int, int] = defaultdict(int)
        for step in self._program.steps:
            if step.kind == "free":
                if steps and step.inputs[0]:
                    steps[-1].setdefault("frees", []).append(step.inputs[0].index)
            else:
                steps.append(self._write_step(step, turns[step.site]))
                turns[step.site] += 1
        results = [value.index for value in self._program.results]
        aside = [value.index for value in self._program.side_results]
        return {"values": len(self._program.values), "steps": steps, "results": results, "side_results": aside}

    def unseen_share(self) -> float:
        """Returns the share of the last shape's new elements that come from lines which the first shape never ran."""
        elements = [0, 0]
        for site, steps in list(self._sites.values())[-1].items():
            made = [value for step in steps if step.kind != "input" for value in step.outputs if value.shares is None]
            elements[site not in self._own_sites] += sum(math.prod(value.shape) for value in made)
        return elements[1] / max(1, sum(elements))

    def _write_step(self, step: Step, turn: int) -> Json:
        seen = {shape: sites[step.site] for shape, sites in self._sites.items() if step.site in sites}
        written: Json = {"kind": step.kind, **step.facts}
        written.pop("saved", None)
        own_turns = len(self._own_sites[step.site])
        is_loop = any(len(steps) != own_turns for steps in seen.values())
        if is_loop and step.kind not in ("input", "parameter", "constant"):
            counts = tuple((shape, len(steps)) for shape, steps in seen.items())
            written |= {"turns": self._sizes.index_of([self._sizes.fit(counts) or upper_fit(counts)])}
            written |= {"traced_turns": own_turns, "outlasts_loop": self._outlasts(step, seen)}
            written["is_middle_turn"] = turn == (own_turns - 1) // 2

        def fit(dimensions_of: Any) -> list[Factor]:
            dimensions = [
                max(map(dimensions_of, steps), key=math.prod) if is_loop else dimensions_of(steps[turn])
                for steps in seen.values()
            ]
            return self._sizes.factors_of(list(seen), dimensions)

        for name in step.counts:
            written[name] = self._sizes.index_of(fit(lambda other, name=name: [other.counts[name]]))
        for place, value in enumerate(step.outputs):
            self._factors[value] = fit(
                lambda other, place=place: other.outputs[min(place, len(other.outputs) - 1)].shape
            )
        written["inputs"] = [value.index if value else -1 for value in step.inputs]
        written["outputs"] = [self._write_output(step, value) for value in step.outputs]
        # PyTorch frees a graph that leads to no result, such as that of scores which only choose indices.
        has_graph = step.has_graph and (not step.outputs or any(value in self._reached for value in step.outputs))
        if has_graph and (gradients := self._gradients.of(step)):
            written["gradients"] = [self._write_gradient(step, gradient) for gradient in gradients]
        if step.kind in ("write_through", "function"):
            written["kind"] = "operator"
        if any(value in self._kept_aside for value in step.outputs):
            written["leads_to_side_result"] = True
        if not has_graph:
            written["has_graph"] = False
        if step.call and step.call.function is torch.ops.aten.clone.default and step.site not in self._sites_alone:
            written["only_copies_batches"] = True
        if step.kind == "operator":
            written["promoted"] = self._promoted_inputs(step)
        return written

    def _outlasts(self, step: Step, seen: dict[Shape, list[Step]]) -> bool:
        if step.site not in self._outlasting:
            longest = max(seen, key=lambda shape: len(seen[shape]))
            self._outlasting[step.site] = bool(step.outputs) and _outlasts_loop(self._recorded[longest], seen[longest])
        return self._outlasting[step.site]

    @staticmethod
    def _promoted_inputs(step: Step) -> list[int]:
        """A number, even in a tensor, does not raise the type of a result."""
        floats = {place: value for place, value in enumerate(step.inputs) if value and value.is_float}
        return [place for place, value in floats.items() if value.shape] or list(floats)

    def _write_output(self, step: Step, value: Value) -> Json:
        # A complex number counts as two floats.
        floats = max(1, value.dtype.itemsize // 4) if value.is_float else 1
        written: Json = {"value": value.index, "size": self._sizes.index_of(self._factors[value], floats)}
        if value.shares is not None and step.kind != "cast":
            written |= {"shares": step.inputs.index(value.shares), "is_view": value.is_view}
        if not value.is_float:
            written["element_bytes"] = value.dtype.itemsize
        elif floats > 1:
            written["type"] = "fp32"
        elif isinstance(value.type_rule, Value):
            written["type_of"] = value.type_rule.index
        elif value.type_rule != "promoted":
            written["type"] = value.type_rule
        return written

    def _write_gradient(self, step: Step, gradient: Gradient) -> Json:
        operands = [value for value in (step.inputs[gradient.input], *step.outputs, *step.inputs) if value]

        def sized(allocation: Allocation) -> Json:
            """Takes it to grow as the operand does that is nearest to it in size."""
            elements = max(1, allocation.elements)
            like = min(operands, key=lambda value: abs(math.log(max(1, math.prod(value.shape)) / elements)))
            size = self._sizes.index_of(self._factors[like], elements / max(1, math.prod(like.shape)))
            return {"size": size, "element_bytes": allocation.element_bytes}

        written: Json = {"input": gradient.input, "saved": gradient.saved, "is_view": gradient.is_view}
        written["saved_copies"] = list(map(sized, gradient.saved_copies))
        written["temporaries"] = [sized(each) for each in gradient.temporaries if each.elements > 1]
        if gradient.result:
            written["result"] = sized(gradient.result)
        return {name: value for name, value in written.items() if value or name == "input"}


def trained_parameters(program: Program, gradients: Gradients) -> set[int]:
    """Returns the places, in the program's own list, of the parameters that its results have gradients for."""
    reached = _reached_by_gradients(program, program.results, gradients)
    steps = [step for step in program.steps if step.kind in ("parameter", "linear") and step.has_graph]
    return {place for step in steps if step.outputs[0] in reached for place in step.facts["parameters"]}
