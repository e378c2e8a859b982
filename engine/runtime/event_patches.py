"""Serializing a large value in an event as a patch, so that the stream of a growing accumulator is linear."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from operator import is_

from msgspec import Struct, to_builtins
from msgspec.json import encode
from msgspec.structs import replace

from engine.language.values import Json
from engine.runtime.address import strip_repetition_numbers
from engine.runtime.events import Event, Observation, StepFinished, ToolCalled

MIN_BASE_BYTES = 4096

_VALUE_FIELDS: frozendict[type[Event], str] = frozendict(
    {StepFinished: "output", Observation: "output", ToolCalled: "arguments"}
)

type _Path = tuple[str | int, ...]


class _PatchBase(Struct, frozen=True):
    address: str
    value: Json
    size: int  # in bytes, approximately


class EventPatcher:
    """The state of one stream, whose reader must receive every event that passes through `compress_event`."""

    def __init__(self) -> None:
        self._bases: dict[tuple[type[Event], str], _PatchBase] = {}  # by event type and step

    def compress_event(self, event: Event) -> Event | dict[str, Json]:
        """Return `event`, or its fields with `patch` in place of a value that repeats most of the step's last one."""
        if not (field_name := _VALUE_FIELDS.get(type(event))):
            return event
        value = getattr(event, field_name)
        key = (type(event), strip_repetition_numbers(event.address))
        if base := self._bases.get(key):
            operations = list(_diff_values(base.value, value, ()))
            patch_size = len(encode(operations))
            if patch_size < base.size // 2 and not (operations and operations[0] == _build_replacement((), value)):
                self._bases[key] = _PatchBase(event.address, value, base.size + patch_size)
                fields: dict[str, Json] = to_builtins(replace(event, **{field_name: None}))
                del fields[field_name]
                return fields | {"patch": {"base": base.address, "operations": operations}}
        if (size := len(encode(value))) >= MIN_BASE_BYTES:
            self._bases[key] = _PatchBase(event.address, value, size)
        return event


def _diff_values(old: Json, new: Json, path: _Path) -> Iterator[dict[str, Json]]:
    """Yield the operations that turn `old` into `new`, which are both at `path`."""
    if old is new:
        return
    if type(old) is type(new) is dict and list(new)[: len(old)] == list(old):
        for key, item in new.items():
            if key not in old:
                yield _build_replacement((*path, key), item)
            elif item is not old[key]:
                yield from _diff_values(old[key], item, (*path, key))
    elif type(old) is type(new) is list:
        yield from _diff_lists(old, new, path)
    elif _is_equal(old, new):
        return
    elif type(old) is type(new) is str and new.startswith(old):
        yield {"op": "append", "path": path, "value": new[len(old) :]}
    elif type(old) is type(new) is str and new.endswith(old):
        yield {"op": "prepend", "path": path, "value": new[: len(new) - len(old)]}
    else:
        yield _build_replacement(path, new)


def _diff_lists(old: list[Json], new: list[Json], path: _Path) -> Iterator[dict[str, Json]]:
    is_extension = len(new) >= len(old) and all(map(is_, old, new, strict=False))  # the usual case, at C speed
    start = len(old) if is_extension else _count_equal_items(old, new)
    suffix_length = _count_equal_items(reversed(old[start:]), reversed(new[start:]))
    delete_count = len(old) - start - suffix_length
    items = new[start : len(new) - suffix_length]
    if delete_count == len(items) == 1:
        yield from _diff_values(old[start], new[start], (*path, start))
    elif delete_count or items:
        yield {"op": "splice", "path": path, "start": start, "delete_count": delete_count, "value": items}


def _count_equal_items(old: Iterable[Json], new: Iterable[Json]) -> int:
    return sum(takewhile(bool, map(_is_equal, old, new, strict=False)))


def _is_equal(old: Json, new: Json) -> bool:
    """Compare as JSON text, because `==` equates `true` with 1 and ignores the order of keys."""
    return old is new or (old == new and encode(old) == encode(new))


def _build_replacement(path: _Path, value: Json) -> dict[str, Json]:
    return {"op": "set", "path": path, "value": value}
