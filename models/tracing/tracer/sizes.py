"""Fits each dimension that was seen at a few shapes with a formula in the samples and their length."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from .steps import Shape

Seen = tuple[tuple[Shape, int], ...]

# These are the powers of the samples and of the length.
_POWERS = [(1, 1), (0, 1), (1, 0), (1, 2), (0, 2)]
# Chunked recurrences pad the length to a multiple of their chunk. A negative one stands for rounding down.
_MULTIPLES = [1, *(sign * 2**power for sign in (1, -1) for power in range(1, 11))]


@dataclass(frozen=True)
class Factor:
    """It is `scale * samples^i * length^j + offset`, where the length is first capped and rounded."""

    scale: Fraction
    samples_power: int = 0
    length_power: int = 0
    offset: Fraction = Fraction(0)
    offset_is_per_sample: bool = False
    length_multiple: int = 1
    most_length: int = 0  # There is no cap at 0.

    def term(self, shape: Shape) -> int:
        length = min(shape.length, self.most_length or shape.length)
        length = -(-length // self.length_multiple) * self.length_multiple
        return int(shape.samples**self.samples_power * length**self.length_power)

    def offsets(self, shape: Shape) -> int:
        return shape.samples if self.offset_is_per_sample else 1

    def at(self, shape: Shape) -> Fraction:
        return self.scale * self.term(shape) + self.offset * self.offsets(shape)


def _candidates(seen: Seen) -> Iterator[Factor]:
    """Yields each form of formula, simplest first, with the numbers that take it through the first two points."""
    (first, first_size), (second, second_size) = seen[:2]
    for has_offset, multiple, (samples_power, length_power) in itertools.product((False, True), _MULTIPLES, _POWERS):
        form = Factor(Fraction(1), samples_power, length_power, length_multiple=multiple)
        if not has_offset:
            if form.term(first):
                yield replace(form, scale=Fraction(first_size, form.term(first)))
            continue
        for is_per_sample in (True, False) if form.samples_power else (False,):
            form = replace(form, offset_is_per_sample=is_per_sample)
            determinant = form.term(first) * form.offsets(second) - form.term(second) * form.offsets(first)
            if determinant:
                scale = Fraction(first_size * form.offsets(second) - second_size * form.offsets(first), determinant)
                if scale > 0:
                    yield replace(
                        form, scale=scale, offset=(first_size - scale * form.term(first)) / form.offsets(first)
                    )


def _with_cap(factor: Factor, shape: Shape, size: int) -> Factor:
    """Returns the formula with the cap on the length that gives this size at a long shape, as a top-k has one."""
    term = (size - factor.offset * factor.offsets(shape)) / factor.scale / shape.samples**factor.samples_power
    return replace(factor, most_length=round(max(1, term) ** (1 / factor.length_power)))


def exact_fit(seen: Seen) -> Factor | None:
    if len({size for _, size in seen}) == 1:
        return Factor(Fraction(seen[0][1]))
    capped = None
    for factor in _candidates(seen):
        misses = [(shape, size) for shape, size in seen if factor.at(shape) != size]
        if not misses:
            return factor
        if capped is None and misses == [seen[-1]] and len(seen) > 3 and factor.length_power and factor.scale:
            with_cap = _with_cap(factor, *seen[-1])
            capped = with_cap if all(with_cap.at(shape) == size for shape, size in seen) else None
    return capped


def upper_fit(seen: Seen) -> Factor:
    """Returns the closest plain power that is nowhere below what was seen."""

    def ratios(form: Factor) -> list[Fraction]:
        return [Fraction(max(size, 1), form.term(shape)) for shape, size in seen]

    forms = [Factor(Fraction(1), *powers) for powers in ((0, 0), *_POWERS)]
    best = min(forms, key=lambda form: max(ratios(form)) / min(ratios(form)))
    return replace(best, scale=max(ratios(best)))


class Sizes:
    """Holds the table of a trace's sizes. Each is a constant times some factors."""

    def __init__(self) -> None:
        self._fits: dict[Seen, Factor | None] = {}
        self._table: dict[tuple[float, tuple[Factor, ...]], int] = {}

    def fit(self, seen: Seen) -> Factor | None:
        if seen not in self._fits:
            self._fits[seen] = exact_fit(seen)
        return self._fits[seen]

    def factors_of(self, shapes: Sequence[Shape], dimensions: Sequence[Sequence[int]]) -> list[Factor]:
        """Fits one tensor, whose dimensions at each shape are given."""
        if len(set(map(len, dimensions))) == 1:
            factors = [self.fit(tuple(zip(shapes, sizes, strict=True))) for sizes in zip(*dimensions, strict=True)]
            if None not in factors:
                return [factor for factor in factors if factor]
        whole = tuple(zip(shapes, map(math.prod, dimensions), strict=True))
        return [self.fit(whole) or upper_fit(whole)]

    def index_of(self, factors: Sequence[Factor], times: float = 1) -> int:
        varying = [factor for factor in factors if factor.samples_power or factor.length_power]
        constant = math.prod(factor.scale for factor in factors if factor not in varying)
        return self._table.setdefault((float(constant) * times, tuple(sorted(varying, key=repr))), len(self._table))

    def to_json(self) -> list[dict[str, object]]:
        def of_factor(factor: Factor) -> dict[str, object]:
            return {
                name: float(value) if isinstance(value, Fraction) else value for name, value in vars(factor).items()
            }

        return [{"constant": constant, "factors": list(map(of_factor, factors))} for constant, factors in self._table]
