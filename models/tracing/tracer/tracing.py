"""Chooses the shapes, records the model at each, and puts the whole trace together."""

import json
from collections import Counter
from itertools import dropwhile
from typing import Any

from transformers.modeling_layers import GradientCheckpointingLayer

from .adapters import lora_facts
from .building import build, find_layers
from .facts import buffer_bytes, list_parameters, position_limit
from .forward import record
from .gradients import Gradients
from .layers import Layers
from .programs import Writer, trained_parameters
from .sizes import Sizes
from .steps import Json, Program, Shape, Step, UntraceableError

# The longest chunk of a recurrence in transformers has 256 tokens, and the first shape has two of them. The third
# length is one past a power of two, which shows what a length is rounded to.
_USUAL_SHAPES = [Shape(2, 512), Shape(3, 768), Shape(5, 1025)]
# This one shows what stops growing, such as a top-k of the keys.
_LONG_SHAPE = Shape(2, 8192)
_SHAPES_FOR_FEW_POSITIONS = [Shape(2, 32), Shape(3, 48), Shape(5, 65)]
_SHAPES_FOR_A_LOOP_OVER_TOKENS = [Shape(2, 4), Shape(3, 6), Shape(5, 9)]
_SHAPE_OF_WHOLE_CHUNKS = Shape(2, 128)
# Padding adds only a few products with the mask, so where a trace takes long, it stands for jobs without padding too.
_MOST_STEPS_TO_RECORD_TWICE = 4000
# Past the usual lengths, the answer is firm only if no more of the memory than this comes from lines that they missed.
_MOST_UNSEEN_SHARE = 0.01


def _layer_steps(outer: Program) -> list[Step]:
    return [step for step in outer.steps if step.kind == "layer"]


def _all_steps(outer: Program) -> list[Step]:
    callees = dict.fromkeys(step.callee for step in _layer_steps(outer))
    return [step for program in (outer, *callees) if program for step in program.steps]


class Tracer:
    def __init__(self, config: Json) -> None:
        self._config = config
        self._built = built = build(config)
        self.sources = built.sources
        self._modules = find_layers(built.model)
        self._layers = Layers(self._modules, built.parameters)
        self._sizes = Sizes()
        self._gradients = Gradients()
        self._programs: dict[str, int] = {}
        self._written: dict[Any, int] = {}
        self._trained: set[int] = set()
        self._most_positions, self._positions_are_a_table = position_limit(built)
        self._firm_length = 0
        self._firm_multiple = 1
        self._shapes = self._choose_shapes()

    def _record(self, shape: Shape, is_padded: bool = False) -> Program:
        return record(self._built, self._layers, shape, is_padded)

    def _loops_over_tokens(self, shorter: Shape, longer: Shape) -> bool:
        few, many = (
            Counter(step.site for step in _all_steps(self._record(one)) if step.call) for one in (shorter, longer)
        )
        return any(many[site] - turns >= longer.length - shorter.length for site, turns in few.items())

    def _choose_shapes(self) -> list[Shape]:
        first, second = _SHAPES_FOR_A_LOOP_OVER_TOKENS[:2]
        if self._loops_over_tokens(first, second):
            is_costly = len(_all_steps(self._record(first))) > _MOST_STEPS_TO_RECORD_TWICE
            if is_costly or self._loops_over_tokens(first, _SHAPE_OF_WHOLE_CHUNKS):
                return _SHAPES_FOR_A_LOOP_OVER_TOKENS
            # Only the tokens after the last whole chunk are taken one by one, and these shapes have none.
            self._firm_multiple = _SHAPE_OF_WHOLE_CHUNKS.length
            return [*_USUAL_SHAPES[:-1], Shape(5, 1024)]
        most = self._most_positions or _LONG_SHAPE.length
        if most < _USUAL_SHAPES[-1].length:
            return _SHAPES_FOR_FEW_POSITIONS
        return [*_USUAL_SHAPES, Shape(_LONG_SHAPE.samples, min(most, _LONG_SHAPE.length))]

    def _write(self, recorded: dict[Shape, Any], alone: Any) -> Json:
        writer = Writer(recorded, alone, self._sizes, self._gradients)
        if writer.unseen_share() > _MOST_UNSEEN_SHARE:
            self._firm_length = self._shapes[-2].length
        return writer.to_json()

    def _index_of(self, program: Json) -> int:
        return self._programs.setdefault(json.dumps(program), len(self._programs))

    def _variant(self, is_padded: bool) -> tuple[int, Program]:
        """Returns the index of the outer program, and its recording at the first shape."""
        outers = [self._record(shape, is_padded) for shape in (*self._shapes, Shape(1, self._shapes[0].length))]
        calls = list(map(_layer_steps, outers))
        if not calls[0]:
            raise UntraceableError("no list of layers was found in it")
        if len(set(map(len, calls))) > 1:
            raise UntraceableError("the number of layers that it runs depends on the length")
        trained: dict[Program, set[int]] = {}
        for steps in zip(*calls, strict=True):
            callees = tuple(step.callee for step in steps if step.callee)
            if callees not in self._written:
                written = self._write(dict(zip(self._shapes, callees, strict=False)), callees[-1])
                self._written[callees] = self._index_of(written)
            steps[0].facts["program"] = self._written[callees]
            if callees[0] not in trained:
                trained[callees[0]] = trained_parameters(callees[0], self._gradients)
            self._trained.update(steps[0].facts["parameters"][place] for place in trained[callees[0]])
        self._trained.update(outers[0].parameters[place] for place in trained_parameters(outers[0], self._gradients))
        written = self._write(dict(zip(self._shapes, outers, strict=False)), outers[-1])
        return self._index_of(written | {"parameters": outers[0].parameters}), outers[0]

    def trace(self) -> Json:
        model = self._built.model
        padded, outer = self._variant(is_padded=True)
        steps = _all_steps(outer)
        variants = {"padded": padded, "unpadded": padded}
        if len(steps) <= _MOST_STEPS_TO_RECORD_TWICE:
            # The planner decides about attention's masks, so most models take the same steps without padding.
            unpadded_steps = _all_steps(self._record(self._shapes[0], is_padded=False))
            if [step.site for step in unpadded_steps] != [step.site for step in steps]:
                variants["unpadded"] = self._variant(is_padded=False)[0]
        attentions = [step for step in steps if step.kind == "attention"]
        has_sdpa = model._supports_sdpa and not any(step.facts["needs_eager_or_flash"] for step in attentions)
        if has_sdpa and not attentions:
            # The model calls scaled_dot_product_attention from code of its own, which has to be recorded apart.
            self._built = build(self._config, attention="sdpa")
            self._layers = Layers(find_layers(self._built.model), self._built.parameters)
            variants |= {"unpadded_sdpa": self._variant(False)[0], "padded_sdpa": self._variant(True)[0]}
        if not any(step.facts.get("is_head") for step in outer.steps):
            raise UntraceableError("its logits do not come from one linear layer")

        used = {step.facts["layer"] for step in steps if step.kind == "layer"}
        can_checkpoint = all(isinstance(self._modules[index], GradientCheckpointingLayer) for index in used)
        places = {id(parameter): place for place, parameter in enumerate(self._built.parameters)}
        return {
            "parameters": list_parameters(self._built, self._trained),
            "layers": self._layers.own_parameters,
            "embedding": next((places[id(each)] for each in self._built.embedding.parameters()), 0),
            "sizes": self._sizes.to_json(),
            "programs": list(map(json.loads, self._programs)),
            "variants": variants,
            "buffer_bytes": buffer_bytes(self._built),
            "most_positions": self._most_positions,
            "positions_are_a_table": self._positions_are_a_table,
            "firm_length": self._firm_length,
            "firm_multiple": self._firm_multiple,
            "has_sdpa": bool(has_sdpa),
            "has_flash": bool(attentions and model._supports_flash_attn),
            "has_checkpointing": bool(model.supports_gradient_checkpointing and can_checkpoint),
            "has_softcapped_logits": _ends_in_tanh(outer),
            **lora_facts(self._built),
        }


def _ends_in_tanh(outer: Program) -> bool:
    tail = dropwhile(lambda step: not step.facts.get("is_head"), outer.steps)
    return any(step.call and "tanh" in step.call.function.__name__ for step in tail)
