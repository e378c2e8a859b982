"""Whether a value is assignable to its target: a tool's inputs, a server's settings or a machine's outputs."""

from collections.abc import Iterable

from msgspec import Struct

from engine.analysis.findings import Findings
from engine.analysis.types import EnumValues, Type
from engine.language.diagnostics import Position, find_closest_match, format_names, suggest_name
from engine.language.expressions import ObjectValue, Value
from engine.language.fields import Fields
from engine.language.times import parse_duration
from engine.language.values import Json, format_preview, json_equals

_SPELLING_HINT = "use the same spelling in both"


class TypedValue(Struct, frozen=True):
    """An inferred type, with its source position and the syntax `node` that it was inferred from, if any."""

    type: Type
    position: Position
    node: Value | None = None

    def get_field(self, name: str) -> TypedValue:
        """Return the field `name`, at its own position if the value is an object literal."""
        if isinstance(self.node, ObjectValue) and name in self.node.entries:
            entry = self.node.entries[name]
            return TypedValue(self.type.fields[name], entry.position, entry)
        return TypedValue(self.type.fields[name], self.position)

    def get_key_position(self, name: str) -> Position:
        """Return the position of the key `name`, or else of the whole value."""
        if isinstance(self.node, ObjectValue):
            return self.node.key_positions.get(name, self.position)
        return self.position


def suggest_value(value: Json, allowed: EnumValues) -> str:
    """Return a hint for a `value` that is not among `allowed`."""
    if isinstance(value, str) and set(map(type, allowed)) <= {str}:
        return suggest_name(value, allowed, "values")
    return f"the values are {format_names(map(format_preview, allowed))}"


def check_unset_outputs(outputs: Fields, result: Type, findings: Findings) -> None:
    """Warn about optional `outputs` that are absent from `result`, the union of all the machine's results."""
    for name, schema in outputs.validator.properties.items():
        has_default = isinstance(schema, dict) and schema.get("default") is not None
        if "object" in result.kinds and result.get_field(name) is None and not has_default:
            typo = find_closest_match(name, result.fields.keys() - outputs.validator.properties.keys())
            hint = f"the result has `{typo}`; {_SPELLING_HINT}" if typo else "set it in the last step, or remove it"
            message = f"no step sets the output `{name}`, so it is always null"
            findings.add_warning(outputs.positions.get(name, outputs.position), "unset-output", message, hint)


class AssignabilityChecker:
    """Checks values against the `expected` object type.

    Messages and codes are built from `target_name` and `field_noun`, as in "the argument `path` of `std/glob`".
    """

    def __init__(self, target_name: str, field_noun: str, expected: Type, findings: Findings) -> None:
        self._target_name = target_name
        self._field_noun = field_noun
        self._expected = expected
        self._findings = findings

    def check_value(self, value: TypedValue) -> None:
        """Report each part of `value` that is definitely not assignable."""
        self._check_type(value, self._expected, "")

    def check_alternatives(self, alternatives: Iterable[TypedValue], union: TypedValue) -> None:
        """Check field names against the `union` of the `alternatives`, and field types against each of them."""
        if union.type.cannot_be("object"):
            self._report_wrong_type(union, self._expected, "")
        elif "object" in union.type.kinds:
            self._check_field_names(union, self._expected, "")
        for alternative in alternatives:
            self._check_field_types(alternative, self._expected, "")
            self._check_field_spelling(alternative)

    def _check_field_spelling(self, value: TypedValue) -> None:
        """An alternative that lacks a required field may be unreachable, so warn only if it has a similar key."""
        absent = sorted(name for name in self._expected.required if value.type.get_field(name) is None)
        if not absent:
            return
        for key in value.type.fields.keys() - self._expected.fields.keys():
            if intended := find_closest_match(key, absent):
                message = f"{self._target_name} needs the {self._field_noun} `{intended}`, but this step sets `{key}`"
                self._findings.add_warning(value.get_key_position(key), "misspelt-output", message, _SPELLING_HINT)

    def _check_type(self, value: TypedValue, expected: Type, path: str) -> None:
        if not value.type.kinds or not expected.kinds:
            return
        common_kinds = _widen_integer(value.type) & _widen_integer(expected)
        if not common_kinds:
            self._report_wrong_type(value, expected, path)
        elif value.type.values and expected.values:
            self._check_enum_values(value, expected.values, path)
        elif common_kinds == {"array"} and expected.items:
            self._check_type(TypedValue(value.type.item_type, value.position), expected.items, f"{path}[]")
        elif common_kinds == {"object"}:
            self._check_field_names(value, expected, path)
            self._check_field_types(value, expected, path)

    def _check_field_types(self, value: TypedValue, expected: Type, path: str) -> None:
        for name in value.type.fields.keys() & expected.fields.keys():
            self._check_type(value.get_field(name), expected.fields[name], _join_path(path, name))

    def _check_field_names(self, value: TypedValue, expected: Type, path: str) -> None:
        absent = [name for name in expected.fields if value.type.get_field(name) is None]
        extra = [name for name in value.type.fields if name not in expected.fields]
        if expected.is_strict:
            rejected = [name for name in extra if name in value.type.required]
            for name in rejected:
                message = f"{self._target_name} has no {self._field_noun} `{_join_path(path, name)}`"
                hint = suggest_name(name, expected.fields, f"{self._field_noun}s")
                self._findings.add_error(value.get_key_position(name), f"unknown-{self._field_noun}", message, hint)
            intended = {find_closest_match(name, expected.fields) for name in rejected}
            absent = [name for name in absent if name not in intended]
        if missing := [name for name in absent if name in expected.required]:
            self._report_missing_fields(value, missing, extra, path)

    def _report_missing_fields(self, value: TypedValue, missing: list[str], extra: list[str], path: str) -> None:
        names = format_names(_join_path(path, name) for name in missing)
        message = f"{self._target_name} needs the {self._field_noun}{'s' if len(missing) > 1 else ''} {names}"
        position = value.position
        hint = f"add {names}" + (f"; this value has {format_names(extra)}" if extra else "")
        for name in missing:
            if typo := find_closest_match(name, extra):
                position = value.get_key_position(typo)
                hint = f"this value has `{typo}`; did you mean `{name}`?"
        self._findings.add_error(position, f"missing-{self._field_noun}", message, hint)

    def _check_enum_values(self, value: TypedValue, allowed: EnumValues, path: str) -> None:
        possible = value.type.values or ()
        if any(json_equals(candidate, member) for candidate in possible for member in allowed):
            self._check_enum_spelling(value, allowed, path)
        else:
            message = f"{self._describe_target(path)} cannot be {' or '.join(map(format_preview, possible))}"
            self._findings.add_error(value.position, "wrong-value", message, suggest_value(possible[0], allowed))

    def _check_enum_spelling(self, value: TypedValue, allowed: EnumValues, path: str) -> None:
        """An earlier condition may exclude a value that is not `allowed`, so warn only if it resembles one that is."""
        possible_strings = {candidate for candidate in value.type.values or () if isinstance(candidate, str)}
        allowed_strings = {member for member in allowed if isinstance(member, str)}
        for candidate in sorted(possible_strings - allowed_strings):
            if intended := find_closest_match(candidate, allowed_strings - possible_strings):
                target = self._describe_target(path)
                message = f"this can be {format_preview(candidate)}, but {target} has {format_preview(intended)}"
                self._findings.add_warning(value.position, "enum-mismatch", message, _SPELLING_HINT)

    def _report_wrong_type(self, value: TypedValue, expected: Type, path: str) -> None:
        message = f"{self._describe_target(path)} must be {expected}, not {value.type}"
        hint = _suggest_conversion(value.type, expected)
        match path, value.type.values:
            case "seconds", [str(duration)] if (seconds := parse_duration(duration)) is not None:
                hint = f"write the number of seconds, {seconds:.15g}, or use the step `wait: {duration}`"
        self._findings.add_error(value.position, "wrong-type", message, hint)

    def _describe_target(self, path: str) -> str:
        if path:
            return f"{self._field_noun} `{path}` of {self._target_name}"
        return f"the {self._field_noun}s of {self._target_name}"


def _widen_integer(value_type: Type) -> frozenset[str]:
    """Return the kinds with `number` added for `integer`: every integer is a number, and a number may be integral."""
    return value_type.kinds | {"number"} if "integer" in value_type.kinds else value_type.kinds


def _join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _suggest_conversion(actual: Type, expected: Type) -> str:
    if "string" in expected.kinds:
        if actual.kinds & {"array", "object"}:
            return "select one item or field, or convert it to a string with `| join` or `| tojson`"
        return "convert it with `| string`, or quote it if it is a literal"
    if "array" in expected.kinds:
        return "for a single-item list, wrap it in `[ ]`"
    if "object" in expected.kinds:
        return f"pass a mapping of {format_names(expected.fields)}" if expected.fields else "pass a mapping"
    if "string" in actual.kinds:
        return "only a lone `{{ }}` keeps its type; parse a string with `| int`, `| float` or `| from_json`"
    return f"pass {expected}"
