"""A table's options, and those of a sample, as the extension takes them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from ._common import encode, whole_number
from ._errors import SchemaError

FieldName = str | tuple[str, ...]
Weighting = Literal["slice", "episode"]
Limits = tuple[int, float, float]
How = tuple[float | None, int, float, bytes | None, bool, bool, object]

USUAL_BETA, USUAL_GAMMA = 0.4, 0.99
_LARGEST = 2**31 - 1


class _NotGiven:
    def __repr__(self) -> str:
        return "..."


NOT_GIVEN: Any = _NotGiven()
"""The default of an option for which None means "switched off"."""


def number(value: Any, what: str) -> float:
    try:
        if not isinstance(value, str | bytes | bool) and math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise SchemaError(f"{what} must be a finite number, not {value!r}")


def field_path(name: Any, what: str) -> bytes:
    try:
        return encode(name if isinstance(name, str) else ".".join(name), what)
    except TypeError:
        raise SchemaError(f'{what} names a field as "next.obs" or ("next", "obs"), not as {name!r}') from None


def episode_ends(names: FieldName | Iterable[FieldName] | None) -> tuple[bytes, ...] | None:
    if names is None:
        return None
    if not isinstance(names, Iterable):
        raise SchemaError(f"episode_end= is a field's name or a list of them, not {names!r}")
    return tuple(field_path(name, "episode_end=") for name in ([names] if isinstance(names, str) else names))


def frame_stacks(
    frame_stack: Mapping[Any, int] | None, next_of: Mapping[Any, FieldName] | None
) -> tuple[tuple[bytes, int, bytes | None], ...]:
    for given, example in (
        (frame_stack, 'frame_stack={"obs": 4}'),
        (next_of, 'next_of={"obs": ("next", "obs")}'),
    ):
        if given is not None and not isinstance(given, Mapping):
            raise SchemaError(f"{given!r} is not a dict, as in {example}")
    frames = {
        field_path(name, "frame_stack="): min(whole_number(count, "a number of frames", 1), _LARGEST)
        for name, count in (frame_stack or {}).items()
    }
    nexts = {
        field_path(name, "next_of="): field_path(other, "next_of=") for name, other in (next_of or {}).items()
    }
    for name, other in nexts.items():
        count = frames.pop(other, frames.get(name, 1))
        if frames.setdefault(name, count) != count:
            raise SchemaError("frame_stack= gives a field and its next value different numbers of frames")
    return tuple((name, count, nexts.get(name)) for name, count in sorted(frames.items()))


def rate_limits(min_size: Any, samples_per_insert: Any, tolerance: Any) -> Limits:
    def positive(value: Any, what: str) -> float:
        if value is not None and number(value, what) <= 0:
            raise SchemaError(f"{what} must be above 0 or None, not {value!r}")
        return float(value or 0)

    least = 0 if min_size is None else min(whole_number(min_size, "min_size=", 0), 2**63)
    return least, positive(samples_per_insert, "samples_per_insert="), positive(tolerance, "tolerance=")


def how_to_sample(
    beta: float | None,
    n_step: int | None,
    gamma: float | None,
    reward: FieldName | None,
    pad: bool = False,
    weighting: Weighting = "slice",
    epoch: object = None,
) -> How:
    if weighting not in ("slice", "episode"):
        raise SchemaError(f'weighting={weighting!r} is not "slice" or "episode"')
    if n_step is None and (gamma is not None or reward is not None):
        raise SchemaError("gamma= and reward= mean nothing without n_step=")
    return (
        None if beta is None else number(beta, "beta="),
        0 if n_step is None else min(whole_number(n_step, "n_step=", 1), _LARGEST),
        USUAL_GAMMA if gamma is None else number(gamma, "gamma="),
        None if reward is None else field_path(reward, "reward="),
        bool(pad),
        weighting == "episode",
        epoch,
    )
