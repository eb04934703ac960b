"""Converting the options of tables and samples to the tuples that the extension takes."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from ._common import encode, whole_number
from ._errors import SchemaError

FieldName = str | tuple[str, ...]
Weighting = Literal["slice", "episode"]
EpisodeEnd = FieldName | Iterable[FieldName] | Mapping[Any, Literal["any", "all"]]
# (min_size, samples_per_insert, tolerance)
Limits = tuple[int, float, float]
# (beta, n_step or 0, gamma, reward, pad, by_episode, epoch)
SampleOptions = tuple[float | None, int, float, bytes | None, bool, bool, object]

DEFAULT_BETA, DEFAULT_GAMMA = 0.4, 0.99
_INT32_MAX = 2**31 - 1
# The values of rlshm_end_rule and rlshm_table_option.
_END_RULES = {"any": 1, "all": 2}
_OPTION_BITS = {"min_size": 1, "samples_per_insert": 2, "tolerance": 4, "alpha": 8}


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


def listed_paths(names: EpisodeEnd | None, what: str) -> tuple[bytes, ...] | None:
    if names is None:
        return None
    if not isinstance(names, Iterable):
        raise SchemaError(f"{what} is a field's name or a list of them, not {names!r}")
    return tuple(field_path(name, what) for name in ([names] if isinstance(names, str) else names))


def field_paths(names: EpisodeEnd | None, what: str) -> tuple[bytes, ...] | None:
    """As `listed_paths`, for an option that takes branches too, so that "next" could be a name of its own."""
    paths = listed_paths(names, what)
    if isinstance(names, tuple) and names[1:] and names[0] == "next" and isinstance(names[1], str):
        raise SchemaError(
            f"{what}{names!r} could be one path or several: write a list, [{names!r}] or {list(names)!r}"
        )
    return paths


def end_rule(episode_end: EpisodeEnd | None) -> int:
    rules = list(episode_end.values()) if isinstance(episode_end, Mapping) else []
    if any(not isinstance(rule, str) or rule not in _END_RULES or rule != rules[0] for rule in rules):
        raise SchemaError(f'episode_end= gives its fields "any" or "all", the same for each, not {rules!r}')
    return _END_RULES[rules[0]] if rules else 0


def flag_path(name: FieldName | None, what: str) -> bytes | None:
    """Encodes terminated= or truncated=.

    To C, b"" means that there is no such field, and None the default.
    """
    if name is NOT_GIVEN:
        return None
    if name is None:
        return b""
    if not (path := field_path(name, what)):
        raise SchemaError(f"{what} is a field's name or None, not {name!r}")
    return path


def option_bits(names: Iterable[str]) -> int:
    return sum(_OPTION_BITS[name] for name in names)


def frame_stacks(
    frame_stack: Mapping[Any, int] | None, next_of: Mapping[Any, FieldName] | None
) -> tuple[tuple[bytes, int, bytes | None], ...]:
    """Merges frame_stack= and next_of= into (field, frames, next field or None) for each field."""
    for given, example in (
        (frame_stack, 'frame_stack={"obs": 4}'),
        (next_of, 'next_of={"obs": ("next", "obs")}'),
    ):
        if given is not None and not isinstance(given, Mapping):
            raise SchemaError(f"{given!r} is not a dict, as in {example}")
    frames = {
        field_path(name, "frame_stack="): min(whole_number(count, "a number of frames", 1), _INT32_MAX)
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
    """Converts a table's limits. One that is None or NOT_GIVEN becomes 0, so a given rate must not be 0."""

    def positive(value: Any, what: str) -> float:
        if value is NOT_GIVEN:
            return 0.0
        if value is not None and number(value, what) <= 0:
            raise SchemaError(f"{what} must be above 0 or None, not {value!r}")
        return float(value or 0)

    has_size = min_size is not None and min_size is not NOT_GIVEN
    least = min(whole_number(min_size, "min_size=", 0), 2**63) if has_size else 0
    return least, positive(samples_per_insert, "samples_per_insert="), positive(tolerance, "tolerance=")


def sample_options(
    beta: float | None,
    n_step: int | None,
    gamma: float | None,
    reward: FieldName | None,
    pad: bool = False,
    weighting: Weighting = "slice",
) -> SampleOptions:
    if weighting not in ("slice", "episode"):
        raise SchemaError(f'weighting={weighting!r} is not "slice" or "episode"')
    if n_step is None and (gamma is not None or reward is not None):
        raise SchemaError("gamma= and reward= mean nothing without n_step=")
    return (
        None if beta is None else number(beta, "beta="),
        0 if n_step is None else min(whole_number(n_step, "n_step=", 1), _INT32_MAX),
        DEFAULT_GAMMA if gamma is None else number(gamma, "gamma="),
        None if reward is None else field_path(reward, "reward="),
        bool(pad),
        weighting == "episode",
        None,
    )


def row_options(beta: Any, n_step: Any, gamma: Any, reward: FieldName | None) -> SampleOptions:
    """As `sample_options`, but faster for the usual arguments, which need no conversion."""
    is_usual_beta = beta is None or (type(beta) is float and 0 <= beta < math.inf)
    if is_usual_beta and reward is None:
        if n_step is None and gamma is None:
            return beta, 0, 0.0, None, False, False, None
        factor = DEFAULT_GAMMA if gamma is None else gamma
        if type(n_step) is int and 0 < n_step <= _INT32_MAX and type(factor) is float and 0 <= factor <= 1:
            return beta, n_step, factor, None, False, False, None
    return sample_options(beta, n_step, gamma, reward)


def slice_options(
    slice_len: Any,
    beta: float | None,
    n_step: int | None,
    gamma: float | None,
    reward: FieldName | None,
    pad: bool,
    weighting: Weighting,
) -> SampleOptions | None:
    if slice_len is None:
        raise SchemaError("slice_len= must be a number of rows")
    if (
        beta is None
        and n_step is None
        and gamma is None
        and reward is None
        and not pad
        and weighting == "slice"
    ):
        return None
    return sample_options(beta, n_step, gamma, reward, pad, weighting)
