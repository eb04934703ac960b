"""What a table says about itself: its fields and its options."""

from typing import Any, NamedTuple

from . import _core

_END_RULES = (None, "any", "all")  # by rlshm_end_rule
_TEXT_FORMS, _RAGGED_FORM = {9: "str", 10: "bytes"}, 11  # by rlshm_form


class Field(NamedTuple):
    """One array of a table's rows. `Table.fields` has one for each path."""

    dtype: str
    """The name of the elements' type, such as "float32"; or "str" or "bytes"."""
    shape: tuple[int | None, ...]
    """The array's shape in one row. A ragged array's first extent is None."""


def _field(dtype: str, shape: list[int], form: int) -> Field:
    if form in _TEXT_FORMS:
        return Field(_TEXT_FORMS[form], ())
    return Field(dtype, (None, *shape[1:]) if form == _RAGGED_FORM else tuple(shape))


def table_fields(capsule: object) -> dict[str, Field]:
    return {
        path: _field(dtype, shape, form) for path, dtype, shape, form in _core.table_fields(capsule, None)
    }


def table_options(capsule: object) -> dict[str, Any]:
    """Returns the stored options as arguments of `Job.table`, without those that were never given."""
    stored = _core.table_options(capsule, None)
    stacks, rule = stored.pop("frame_stacks"), _END_RULES[stored.pop("end_rule")]
    # A number that is zero was not given, except for alpha.
    options = {
        name: value for name, value in stored.items() if value is not None and (value != 0 or name == "alpha")
    }
    if rule:
        options["episode_end"] = dict.fromkeys(options.get("episode_end", ()), rule)
    options |= {name: None for name in ("terminated", "truncated") if options.get(name) == ""}
    if frames := {path: count for path, count, after in stacks if count > 1 or not after}:
        options["frame_stack"] = frames
    if nexts := {path: after for path, _, after in stacks if after}:
        options["next_of"] = nexts
    return options
