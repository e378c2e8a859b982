"""Generates mutations of a machine, and refactorings that preserve its behaviour. Both edit the file's JSON data."""

import re
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

from msgspec import Struct

from engine.language.values import Json

type KeyPath = tuple[Any, ...]

_BARE_EXPRESSION_KEYS = ("if", "while", "match", "for_each", "that")
_FIELD_BLOCK_KEYS = ("inputs", "outputs", "returns", "fields")
_NAME_MAPPING_KEYS = (*_FIELD_BLOCK_KEYS, "accumulate", "compute", "return", "let", "with", "when", "states", "flows")
_NAME_VALUE_KEYS = ("id", "as", "run", "next", "to", "start", "call", "tools", "enum")
_EXTERNAL_NAME_KEYS = ("call", "tools", "protocol")
_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_TOKEN = re.compile(r"""'(\w+)'|'[^']*'|"[^"]*"|([A-Za-z_]\w*)""")
_KEYWORD = re.compile(r"and|or|not|in|is|(end|el)?if|else|(end)?for|set|include|true|false|null")
_FIELD_READ = re.compile(r"(?<![\w.'])((?:input|steps|loop)(?:\.\w+)*)\.(\w+)\b(?![.(\[])")
_EQUIVALENT_READS = (r"\1['\2']", r"(\1.\2 | default(\1.\2))", r"(\1.\2 if \1.\2 is defined else null)")
_REPLACEMENT_TYPES = frozendict(
    string=["integer", ["string"]],
    integer=["string"],
    number=["string"],
    boolean=["string"],
    array=["string"],
    object=["string"],
)
_REPLACEMENT_INITIAL_VALUES = frozendict({str: [], list: "", dict: [], int: "0", float: "0", bool: "false"})


class MachineEdit(Struct, frozen=True):
    """An edited copy of a machine. `rename` is the old and the new name, if the edit changed a name."""

    kind: str
    description: str
    machine: Json
    rename: tuple[str, str] | None = None


def iter_mutations(machine: Json) -> Iterator[MachineEdit]:
    """Yield single edits that are likely to break `machine`."""
    for generate in (_misspell_names, _misspell_reads, _remove_arms, _change_types, _remove_updates):
        yield from generate(machine)


def iter_refactorings(machine: Json) -> Iterator[MachineEdit]:
    """Yield edits that are intended to preserve the behaviour of `machine`."""
    for generate in (_rename_consistently, _rewrite_reads, _move_steps, _relax_fields):
        yield from generate(machine)


def replace_word(data: Json, old: str, new: str) -> Json:
    """Return a copy of `data` with the word `old` replaced by `new` in every key and string."""
    if isinstance(data, dict):
        return {replace_word(key, old, new): replace_word(item, old, new) for key, item in data.items()}
    if isinstance(data, list):
        return [replace_word(item, old, new) for item in data]
    return re.sub(rf"\b{re.escape(old)}\b", new, data) if isinstance(data, str) else data


# Mutations


def _misspell_names(machine: Json) -> Iterator[MachineEdit]:
    for path, value in _walk_values(machine):
        if _get_last_key(path) in _NAME_MAPPING_KEYS and isinstance(value, dict):
            for key in value:
                name = key.rstrip("?")
                typo = _make_typo(name)
                mutated = {typo + key[len(name) :] if other == key else other: value[other] for other in value}
                yield _replace_value("misspelt name", machine, path, mutated, key, (name, typo))
        elif _get_last_key(path) in _NAME_VALUE_KEYS and isinstance(value, str) and (name := _get_last_word(value)):
            typo = _make_typo(name)
            yield _replace_value("misspelt name", machine, path, value.removesuffix(name) + typo, name, (name, typo))


def _misspell_reads(machine: Json) -> Iterator[MachineEdit]:
    for path, text in _walk_values(machine):
        for token in _search_expressions(_TOKEN, path, text):
            if token.lastindex and not _KEYWORD.fullmatch(name := token[token.lastindex]):
                start, end = token.span(token.lastindex)
                mutated = text[:start] + _make_typo(name) + text[end:]
                yield _replace_value("misspelt name", machine, path, mutated, f"{name}@{start}")


def _remove_arms(machine: Json) -> Iterator[MachineEdit]:
    for path, _ in _walk_values(machine):
        if path[-1] == "otherwise" or path[-2:-1] in (("when",), ("next",)):
            yield _remove_value("removed arm", machine, path)


def _change_types(machine: Json) -> Iterator[MachineEdit]:
    for path, value in _walk_values(machine):
        replacements = []
        if path[-2:-1] == ("accumulate",) and value is not None and "{{" not in str(value):
            replacements = [_REPLACEMENT_INITIAL_VALUES[type(value)]]
        elif path[-1] == "type" and set(path) & set(_FIELD_BLOCK_KEYS) and isinstance(value, str):
            replacements = _REPLACEMENT_TYPES.get(value, [])[:1]
        elif len(path) > 1 and path[-2] in _FIELD_BLOCK_KEYS and not isinstance(value, dict):
            replacements = value if isinstance(value, list) else _REPLACEMENT_TYPES.get(value, [])
        for replacement in replacements:
            yield _replace_value("changed type", machine, path, replacement, str(replacement))


def _remove_updates(machine: Json) -> Iterator[MachineEdit]:
    for path, _ in _walk_values(machine):
        may_be_in_loop = path[0] == "flows" or "do" in path
        if may_be_in_loop and path[-2:-1] == ("compute",) and path[-1] in _collect_names(machine, "accumulate"):
            yield _remove_value("removed update", machine, path)


# Refactorings


def _rename_consistently(machine: Json) -> Iterator[MachineEdit]:
    step_ids = {value for path, value in _walk_values(machine) if path[-1] == "id"}
    reserved_words = _collect_reserved_words(machine)
    for name in sorted(step_ids.union(*(_collect_names(machine, key) for key in _NAME_MAPPING_KEYS))):
        if name.isidentifier() and name not in reserved_words:
            yield MachineEdit("consistent rename", name, replace_word(machine, name, _make_typo(name)))


def _collect_reserved_words(machine: Json) -> set[str | None]:
    """Return the words that have a second meaning in `machine`, which a textual rename would also change."""
    test_keys = {key for case in machine["verifies"] for key in (*case, *case.get("expect_error", ()))}
    external_names = {
        _get_last_word(value.removesuffix(".yaml"))
        for path, value in _walk_values(machine)
        if _get_last_key(path) in _EXTERNAL_NAME_KEYS and isinstance(value, str)
    }
    filter_names = re.findall(r"\| *(\w+)", str(machine))
    return {*test_keys, *_REPLACEMENT_TYPES, *machine.get("permissions", ()), *external_names, *filter_names}


def _rewrite_reads(machine: Json) -> Iterator[MachineEdit]:
    for path, text in _walk_values(machine):
        for match in _search_expressions(_FIELD_READ, path, text):
            for replacement in map(match.expand, _EQUIVALENT_READS):
                rewritten = text[: match.start()] + replacement + text[match.end() :]
                yield _replace_value("rewritten read", machine, path, rewritten, replacement)


def _move_steps(machine: Json) -> Iterator[MachineEdit]:
    wrappers: list[Callable[[Json], Json]] = [
        lambda step: {"do": [step]},
        lambda step: {"if": "true", "do": step},
        lambda step: {"match": "'a' ~ 'b'", "when": {"never": {"fail": "no"}}, "otherwise": step},
        lambda step: {"do": step, "on_error": {"fail": "{{ error.message }}"}},
    ]
    for path, step in _walk_steps(machine):
        for index, wrap in enumerate(wrappers):
            yield _replace_value("wrapped step", machine, path, wrap(step), str(index))
        if "id" not in step:
            with_flow = machine | {"flows": machine.get("flows", {}) | {"moved": deepcopy(step)}}
            yield _replace_value("extracted flow", with_flow, path, {"run": "moved"}, "")


def _relax_fields(machine: Json) -> Iterator[MachineEdit]:
    for path, value in _walk_values(machine):
        if path[-1] in ("inputs", "returns"):
            yield _replace_value("added field", machine, path, value | {"remark?": "string"}, "remark")
        elif path[-1] == "compute" and isinstance(value, dict):
            yield _replace_value("added field", machine, path, value | {"remark": 1}, "remark")
        elif len(path) > 1 and path[-2] in _FIELD_BLOCK_KEYS and not isinstance(value, dict):
            yield _replace_value("widened type", machine, path, "any", "any")


# Traversal and editing


def _walk_values(value: Json, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Json]]:
    """Yield every value in a machine with its path, except for the machine's tests."""
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        if (child_path := (*path, key)) != ("verifies",):
            yield child_path, child
            yield from _walk_values(child, child_path)


def _walk_steps(machine: Json) -> Iterator[tuple[KeyPath, Json]]:
    for path, value in _walk_values(machine):
        keys = [key for key in path if isinstance(key, str)]
        is_in_body = keys[-1] in ("steps", "do", "otherwise", "on_error") or keys[-2:-1] in (["flows"], ["when"])
        if is_in_body and isinstance(value, dict):
            yield path, value


def _get_last_key(path: KeyPath) -> str:
    """Return the last element of `path` that is a mapping key rather than an array index."""
    return next(key for key in reversed(path) if isinstance(key, str))


def _collect_names(machine: Json, mapping_key: str) -> set[str]:
    """Return the names that the mappings under `mapping_key` declare."""
    mappings = (value for path, value in _walk_values(machine) if path[-1] == mapping_key and isinstance(value, dict))
    return {key.rstrip("?") for mapping in mappings for key in mapping}


def _search_expressions(pattern: re.Pattern[str], path: KeyPath, value: Json) -> Iterator[re.Match[str]]:
    """Yield the matches of `pattern` in the tags of `value`, or in all of it if it is a bare expression."""
    if not isinstance(value, str):
        return
    spans = [tag.span() for tag in _TAG.finditer(value)]
    if not spans and path[-1] in _BARE_EXPRESSION_KEYS:
        spans = [(0, len(value))]
    for start, end in spans:
        yield from pattern.finditer(value, start, end)


def _get_last_word(text: str) -> str | None:
    return match[0] if (match := re.search(r"\w+$", text)) else None


def _make_typo(name: str) -> str:
    """Transpose the two middle letters of `name`, or double its last letter if that changes nothing."""
    index = max(len(name) // 2 - 1, 0)
    transposed = name[:index] + name[index : index + 2][::-1] + name[index + 2 :]
    return transposed if transposed != name else name + name[-1]


def _replace_value(
    kind: str, machine: Json, path: KeyPath, value: Json, detail: str, rename: tuple[str, str] | None = None
) -> MachineEdit:
    edited = deepcopy(machine)
    _get_parent(edited, path)[path[-1]] = value
    return MachineEdit(kind, f"{_format_path(path)}: {detail}", edited, rename)


def _remove_value(kind: str, machine: Json, path: KeyPath) -> MachineEdit:
    edited = deepcopy(machine)
    del _get_parent(edited, path)[path[-1]]
    return MachineEdit(kind, _format_path(path), edited)


def _get_parent(machine: Json, path: KeyPath) -> Json:
    parent = machine
    for key in path[:-1]:
        parent = parent[key]
    return parent


def _format_path(path: KeyPath) -> str:
    return ".".join(map(str, path))
