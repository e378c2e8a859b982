"""The static types of values.

A type is the set of all values that an expression may have, so an operation is an error only if it fails for all of
them. Null is not tracked: the checker assumes that any value may be null, and leaves null errors to fuzzing.
"""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from engine.language.values import Json, get_type_name, to_hashable

type EnumValues = tuple[Json, ...]

VALUE_KINDS = ("string", "integer", "number", "boolean", "array", "object")
NUMERIC_KINDS = frozenset({"integer", "number", "boolean"})  # arithmetic and comparison treat true as 1
_MAX_NESTED_TYPE_SIZE = 150  # steps can nest or double a value without limit, so larger nested types are simplified


class Type(Struct, frozen=True):
    """A union of JSON `kinds`, with optional refinements."""

    kinds: frozenset[str]
    values: EnumValues | None = None  # every possible value, if they are a finite set of scalars
    enum: EnumValues | None = None  # set if `values` come from a declared enum: those that a `match` must cover
    tested_enums: frozenset[EnumValues] = frozenset()  # the enums that a boolean was computed from
    upper_bound: int | None = None  # of an array's length or an integer's value
    is_url_encoded: bool = False  # a string is the result of `urlencode`
    items: Type | None = None  # of an array; None if unknown
    fields: Mapping[str, Type] = {}
    required: frozenset[str] = frozenset()  # the fields that are always present
    is_closed: bool = False  # an object has no fields other than `fields`
    is_declared: bool = False  # `fields` come from a schema
    is_strict: bool = False  # that schema rejects any other field
    size: int = 1  # the number of types in this tree

    @property
    def item_type(self) -> Type:
        """The type of an array's items."""
        if "array" not in self.kinds:
            return NOTHING
        return self.items or ANY

    @property
    def iteration_type(self) -> Type:
        """The type that iteration yields: items, characters or keys."""
        return join_types(self.item_type, STRING) if self.kinds & {"string", "object"} else self.item_type

    @property
    def any_field_type(self) -> Type:
        """The union of the types of all fields."""
        if "object" not in self.kinds:
            return NOTHING
        return join_types(*self.fields.values()) if self.is_closed else ANY

    @property
    def is_url_safe(self) -> bool:
        """Whether the value is URL-encoded, numeric, or one of the machine's own literals."""
        return self.is_url_encoded or self.values is not None or self.kinds <= NUMERIC_KINDS

    def get_field(self, name: str) -> Type | None:
        """Return the type of the field `name`, or None if it cannot exist."""
        if "object" not in self.kinds:
            return None
        return self.fields.get(name, None if self.is_closed else ANY)

    def cannot_be(self, *kinds: str) -> bool:
        """Return whether the value definitely has none of `kinds`. This is false for `NOTHING`."""
        return bool(self.kinds) and self.kinds.isdisjoint(kinds)

    def __str__(self) -> str:
        return " or ".join(self._describe_kind(kind) for kind in VALUE_KINDS if kind in self.kinds) or "null"

    def _describe_kind(self, kind: str) -> str:
        if kind == "array" and len(self.item_type.kinds) == 1:
            return f"an array of {min(self.item_type.kinds)}s"
        return f"an {kind}" if kind[0] in "aio" else f"a {kind}"


def make_type(*kinds: str) -> Type:
    """Return the union of `kinds`, with no refinements."""
    return Type(frozenset(kinds))


NOTHING = make_type()  # null, or no value at all
ANY = make_type(*VALUE_KINDS)
STRING, INTEGER, NUMBER, BOOLEAN, ARRAY, OBJECT = map(make_type, VALUE_KINDS)


def make_array_type(items: Type, max_length: int | None = None) -> Type:
    """Return the type of an array of at most `max_length` `items`."""
    items = _limit_size(items)
    return Type(ARRAY.kinds, upper_bound=max_length, items=items, size=1 + items.size)


def make_object_type(
    fields: Mapping[str, Type], *, required: Iterable[str] | None = None, is_closed: bool = True
) -> Type:
    """Return the type of an object with `fields`. By default all are required and no other field exists."""
    fields = {name: _limit_size(field) for name, field in fields.items()}
    return Type(
        OBJECT.kinds,
        fields=fields,
        required=frozenset(fields if required is None else required),
        is_closed=is_closed,
        size=1 + sum(field.size for field in fields.values()),
    )


def make_literal_type(value: Json) -> Type:
    """Return the most precise type of the constant `value`."""
    if value is None:
        return NOTHING
    if isinstance(value, list | tuple):
        return make_array_type(join_types(*map(make_literal_type, value)), len(value))
    if isinstance(value, dict):
        return make_object_type({name: make_literal_type(field) for name, field in value.items()})
    return Type(frozenset({get_type_name(value)}), values=(value,), upper_bound=value if type(value) is int else None)


def make_enum_type(values: Iterable[Json], *, exhaustive: bool) -> Type:
    """Return the type of an enum. If it is `exhaustive`, a `match` on it needs an arm for each of `values`."""
    union = join_types(*map(make_literal_type, values))
    if union.values is None:
        return Type(union.kinds)
    return replace(union, enum=union.values if exhaustive else ())


def narrow_enums(value_type: Type, enums: Collection[EnumValues | None]) -> Type:
    """Return `value_type` with `enums` made non-exhaustive, since a test of them may have excluded any value."""
    if value_type.size == 1:
        return replace(value_type, enum=()) if value_type.enum and value_type.enum in enums else value_type
    fields = {name: narrow_enums(field, enums) for name, field in value_type.fields.items()}
    return replace(value_type, fields=fields, items=value_type.items and narrow_enums(value_type.items, enums))


def join_types(*types: Type) -> Type:
    """Return the union of `types`."""
    members = list({id(member): member for member in types if member.kinds}.values())
    if len(members) < 2:
        return members[0] if members else NOTHING
    item_types = [member.item_type for member in members if "array" in member.kinds]
    items = join_types(*item_types) if item_types else ANY
    object_type = _join_object_types([member for member in members if "object" in member.kinds])
    values = _join_values([member.values for member in members])
    enums = [member.enum for member in members if member.enum is not None]
    bounds = [member.upper_bound for member in members if member.upper_bound is not None]
    has_encoded_member = any(member.is_url_encoded for member in members)
    return replace(
        object_type,
        kinds=frozenset().union(*(member.kinds for member in members)),
        values=values,
        enum=_join_values(enums) if enums and values else None,
        tested_enums=frozenset().union(*(member.tested_enums for member in members)),
        upper_bound=max(bounds) if len(bounds) == len(members) else None,
        is_url_encoded=has_encoded_member and all(member.is_url_safe for member in members),
        items=None if items == ANY else items,
        size=object_type.size + (0 if items == ANY else items.size),
    )


def _join_object_types(members: list[Type]) -> Type:
    if not members or any(not member.is_closed and not member.fields for member in members):
        return OBJECT
    types_by_name: dict[str, list[Type]] = {}
    for member in members:
        for name, field in member.fields.items():
            types_by_name.setdefault(name, []).append(field)
    open_members = [member for member in members if not member.is_closed]
    fields = {
        name: join_types(*field_types) if all(name in member.fields for member in open_members) else ANY
        for name, field_types in types_by_name.items()
    }
    required = frozenset.intersection(*(member.required for member in members))
    return replace(
        make_object_type(fields, required=required, is_closed=not open_members),
        is_declared=all(member.is_declared for member in members),
        is_strict=all(member.is_strict for member in members),
    )


def _join_values(value_sets: Iterable[EnumValues | None]) -> EnumValues | None:
    union = {}
    for values in value_sets:
        if values is None:
            return None
        union.update({to_hashable(value): value for value in values})
    return tuple(union.values())


def _limit_size(nested: Type) -> Type:
    """Simplify an oversized type to the names and kinds of its fields, or if it has too many, to its own kinds."""
    if nested.size <= _MAX_NESTED_TYPE_SIZE:
        return nested
    if len(nested.fields) >= _MAX_NESTED_TYPE_SIZE:
        return Type(nested.kinds)
    fields = {name: field if field.size == 1 else Type(field.kinds) for name, field in nested.fields.items()}
    return replace(nested, items=None, fields=fields, size=1 + len(fields))
