"""Parsing of `inputs`, `outputs` and `returns` into self-contained JSON Schema."""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from engine.language import limits
from engine.language.diagnostics import find_closest_match
from engine.language.document import InvalidNode, MappingNode, SequenceNode
from engine.language.fields import Fields, SchemaPath, TemplatedEnum
from engine.language.parser import keywords, templates
from engine.language.parser.entries import InvalidEntryError, YamlEntry, parse_entries
from engine.language.parser.references import ReferenceResolver, ReferenceScope, check_identifiers
from engine.language.validation import Schema, SchemaValidator, ValidationError, make_nullable
from engine.language.values import Json

_PENDING_ENUM_KEY = "$enum"  # stores a `TemplatedEnum` in the schema until its path is known
_CLASS_REFERENCE = re.compile(r"(.+\.py|[\w.]+):[\w.]+")
_FIELDS_HINT = "to describe an object, put its fields under `fields`: `{fields: {name: string}}`"


def parse_inputs(entry: YamlEntry) -> Fields:
    """Parse `inputs`, and declare its names in the `input` namespace."""
    fields = _FieldsParser(entry, "inputs").parse_fields()
    entry.file.declare_names("input", fields.positions)
    return fields


def parse_outputs(entry: YamlEntry) -> Fields:
    """Parse `outputs`."""
    return _FieldsParser(entry, "outputs").parse_fields()


def parse_returns(entry: YamlEntry) -> Fields:
    """Parse `returns`, in which an `enum` may be a template."""
    return _FieldsParser(entry, "returns").parse_fields()


def build_empty_input_schema() -> Schema:
    """Return the input schema of a machine that declares no inputs."""
    return {"type": "object", "properties": {}, "required": [], "additionalProperties": False}


class _SchemaContext(Struct, frozen=True):
    """The location of a subschema within a block of fields."""

    field_name: str
    scope: ReferenceScope
    depth: int = 0
    active_targets: tuple[int, ...] = ()  # the node ids of the `$ref` targets being inlined
    in_place_targets: tuple[int, ...] = ()  # those that apply to the same value as this subschema
    allows_env: bool = False
    is_array_item: bool = False  # of the short form `[T]`

    def enter_keyword(self, keyword: str) -> _SchemaContext:
        in_place_targets = self.in_place_targets if keyword in keywords.IN_PLACE_KEYWORDS else ()
        return _SchemaContext(self.field_name, self.scope, self.depth + 1, self.active_targets, in_place_targets)


class _FieldsParser:
    """Parses one block of fields. An invalid type is reported and becomes `any`."""

    def __init__(self, entry: YamlEntry, block_name: Literal["inputs", "outputs", "returns"]) -> None:
        self._entry = entry
        self._block_name = block_name
        self._resolver = ReferenceResolver()
        self._env: dict[str, str] = {}
        # The names in `$defs` of recursive targets. A dynamic reference depends on the path, so that is the key.
        self._definition_names: dict[tuple[int, ...], str] = {}
        self._definitions: dict[str, Json] = {}
        self._defaults: list[tuple[YamlEntry, Schema, str]] = []
        self._enum_count = 0
        self._type_count = 0

    def parse_fields(self) -> Fields:
        entry = self._entry
        if isinstance(entry.scalar, str) and _CLASS_REFERENCE.fullmatch(entry.scalar):
            return self._parse_class_reference(entry.scalar)
        if not isinstance(entry.node, MappingNode) and not (entry.is_null and self._block_name == "inputs"):
            hint = "write `name: string` for each field, with no `- `, or name a class: `./models.py:Ticket`"
            raise entry.report_mismatch("a mapping of names to types", hint)
        if _is_schema_instead_of_fields(entry.get_entries()):
            message = f"`{entry.name}` maps names to types, and is not itself a schema"
            hint = "list the fields directly, as `name: string`; each field's type may be a schema or a `$ref`"
            raise entry.report_value_error("bad-type", message, hint)
        schema = self._parse_object(entry, None)
        if self._block_name == "inputs":
            schema = build_empty_input_schema() | schema
        enums = tuple(_extract_enums(schema, ())) if self._enum_count else ()
        validator = self._create_validator(schema)
        for default, field_schema, field_name in self._defaults:
            self._validate_default(default, field_schema, field_name)
        positions = {name.removesuffix("?"): field.position for name, field in entry.get_entries().items()}
        return Fields(validator, entry.position, positions, self._env, enums)

    def _parse_class_reference(self, reference: str) -> Fields:
        entry = self._entry
        load_class_schema = entry.file.load_class_schema
        if not load_class_schema:
            raise entry.report_value_error("bad-type", "a class cannot be loaded here", "list the fields directly")
        if (schema := load_class_schema(entry.attach_position(reference))) is None:
            raise InvalidEntryError
        if "error" in schema["properties"]:
            _validate_field_name(entry, "error", {})
        if self._block_name == "inputs":
            schema = build_empty_input_schema() | schema
        positions = dict.fromkeys(schema["properties"], entry.node.position)
        # The class checks each `format` itself, and accepts more, such as a time without a zone.
        return Fields(SchemaValidator(schema), entry.position, positions, class_reference=reference)

    def _parse_object(self, entry: YamlEntry, context: _SchemaContext | None) -> Schema:
        properties: dict[str, Schema] = {}
        for key, field in entry.get_entries().items():
            name = key.removesuffix("?")
            _validate_field_name(field, name, properties)
            if context:
                field_context = replace(context, field_name=name, is_array_item=False)
            else:
                field_context = _SchemaContext(name, ReferenceScope(field), allows_env=self._block_name == "inputs")
            schema = self._parse_type(field, field_context)
            properties[name] = schema if name == key else _make_optional(schema)
        required = [name for name, schema in properties.items() if "default" not in schema]
        return {"type": "object", "properties": properties, "required": required}

    def _parse_type(self, entry: YamlEntry, context: _SchemaContext) -> Schema:
        try:
            self._count_type(context)
            if isinstance(entry.node, MappingNode):
                return self._parse_schema(entry, context)
            if isinstance(entry.node, SequenceNode):
                return self._parse_array(entry, context)
            type_name = keywords.parse_type_name(entry)
        except InvalidEntryError:
            return {}
        return {} if type_name == "any" else {"type": type_name}

    def _parse_subschema(self, entry: YamlEntry, context: _SchemaContext) -> Json:
        return entry.scalar if type(entry.scalar) is bool else self._parse_type(entry, context)

    def _parse_array(self, entry: YamlEntry, context: _SchemaContext) -> Schema:
        items = entry.get_items()
        if len(items) != 1:
            message = f"an array type must list exactly one item type, not {len(items)}"
            hint = "write `[string]` for an array of strings, or `{enum: [a, b]}` for a choice"
            raise entry.report_value_error("bad-type", message, hint)
        item_context = replace(context.enter_keyword("items"), is_array_item=True)
        return {"type": "array", "items": self._parse_type(items[0], item_context)}

    def _parse_schema(self, entry: YamlEntry, context: _SchemaContext) -> Schema:
        all_entries = entry.get_entries()
        check_identifiers(all_entries)
        if "$id" in all_entries:
            context = replace(context, scope=self._resolver.enter_schema(entry, context.scope))
        entries = {name: child for name, child in all_entries.items() if not _is_ignored_keyword(name)}
        env = entries.pop("env", None) if context.allows_env else None
        if env and (variable := env.try_parse(YamlEntry.parse_variable_name)):
            self._env[context.field_name] = variable
        default = entries.get("default")
        previous_enum_count = self._enum_count
        parsers = dict.fromkeys(entries, lambda child: self._parse_keyword(child, context.enter_keyword(child.name)))
        is_valid = _validate_keywords(entries, context.is_array_item)
        if not is_valid or len(values := parse_entries(entries, parsers)) < len(entries):
            return {"default": default.parse_json()} if default else {}
        keywords.warn_inapplicable_keywords(entries, values.get("type", "any"))
        schema = _expand_shorthands(values)
        if default and default.is_null:
            return _make_optional(schema)
        if default and previous_enum_count == self._enum_count:
            self._defaults.append((default, schema, context.field_name))
        return schema

    def _parse_keyword(self, entry: YamlEntry, context: _SchemaContext) -> Json:
        name = entry.name
        if name == "fields":
            return self._parse_object(entry, context)
        if name in keywords.REFERENCE_KEYWORDS:
            return self._inline_reference(entry, context)
        if name == "enum" and self._block_name == "returns" and not context.active_targets and _has_template(entry):
            self._enum_count += 1
            return TemplatedEnum((), templates.parse_value(entry), context.field_name, entry.node.position)
        if name in keywords.SUBSCHEMA_KEYWORDS:
            return self._parse_subschema(entry, context)
        if name in keywords.SUBSCHEMA_LIST_KEYWORDS:
            if not entry.get_items():
                message = f"`{name}` must list at least one type"
                raise entry.report_value_error("bad-type", message, f"write `{name}: [string, ...]`")
            return [self._parse_subschema(item, context) for item in entry.get_items()]
        if name in keywords.SUBSCHEMA_MAP_KEYWORDS:
            children = entry.get_entries().values()
            return {_parse_member_name(name, child): self._parse_subschema(child, context) for child in children}
        return keywords.LEAF_KEYWORD_PARSERS[name](entry)

    def _inline_reference(self, reference: YamlEntry, context: _SchemaContext) -> Schema:
        scope = self._resolver.resolve_reference(reference, context.scope)
        target = scope.entry
        target_id = id(target.node)
        if target_id in context.in_place_targets:
            hint = "a type may refer to itself only inside its fields or items"
            raise reference.report_value_error("bad-reference", f"this `{reference.name}` refers to itself", hint)
        if target_id in context.active_targets:
            path = context.active_targets[: context.active_targets.index(target_id) + 1]
            name = self._definition_names.setdefault(path, f"type{len(self._definition_names) + 1}")
            return {"$ref": f"#/$defs/{name}"}
        target_context = _SchemaContext(
            context.field_name,
            scope,
            context.depth,
            (*context.active_targets, target_id),
            (*context.in_place_targets, target_id),
        )
        subschema = self._parse_subschema(target, target_context)
        schema: Schema = subschema if isinstance(subschema, dict) else {} if subschema else {"not": {}}
        if definition_name := self._definition_names.get(target_context.active_targets):
            self._definitions.setdefault(definition_name, schema)
        return schema

    def _count_type(self, context: _SchemaContext) -> None:
        self._type_count += 1
        max_depth = limits.NESTING_DEPTH // 2
        if self._type_count > limits.SCHEMA_TYPES or context.depth > max_depth:
            message = f"`{self._block_name}` has more than {limits.SCHEMA_TYPES:,} types or {max_depth} nesting levels"
            raise self._entry.report_key_error("limit", message, "simplify it; every `$ref` counts as its target")

    def _create_validator(self, schema: Schema) -> SchemaValidator:
        if self._definitions:
            schema = schema | {"$defs": self._definitions}
        return SchemaValidator(schema, validate_formats=True)

    def _validate_default(self, default: YamlEntry, schema: Schema, field_name: str) -> None:
        has_template = isinstance(default.scalar, str) and "{{" in default.scalar
        hint = "change the default or the type"
        if has_template:
            value = f"input.{field_name}" if self._block_name == "inputs" else "value"
            hint = f"a `default` is a literal; declare `{field_name}?`, and write `{value} | default(...)` in a step"
        try:
            self._create_validator(schema).validate(schema["default"])
        except ValidationError as error:
            message = f"the default does not match its type: {error}"
            default.report_value_error("bad-type", message, hint)
        else:
            if has_template:
                message = "the template in this `default` is not evaluated"
                default.file.report.add_warning(default.node.position, "literal-default", message, hint)


def _validate_field_name(field: YamlEntry, name: str, previous_fields: dict[str, Schema]) -> None:
    if name in previous_fields:
        hint = "keep one, with or without the `?`"
        field.report_key_error("duplicate", f"the field `{name}` is declared twice", hint)
    if name == "error":
        hint = "it marks a failed step; try `problem` or `reason`"
        field.report_key_error("bad-name", "no field may be named `error`", hint)


def _is_schema_instead_of_fields(fields: dict[str, YamlEntry]) -> bool:
    """Return whether a block can only be a schema. A field named `properties` or `fields` is legitimate."""
    nested = fields.get("properties") if "type" in fields else fields.get("fields") if len(fields) == 1 else None
    names = nested.get_entries() if nested and isinstance(nested.node, MappingNode) else {}
    return "$ref" in fields or bool(names and names.keys().isdisjoint(keywords.KEYWORDS))


def _is_ignored_keyword(keyword: str) -> bool:
    return keyword in keywords.IGNORED_KEYWORDS or keyword.startswith("x-")


def _validate_keywords(entries: dict[str, YamlEntry], is_array_item: bool) -> bool:
    """Report unknown keywords, and return whether there were none. An omitted `fields` key is reported only once."""
    unknown = [entry for name, entry in entries.items() if name not in keywords.KEYWORDS]
    if not unknown and entries.keys() <= {"title", "description"} and all(map(keywords.is_type_like, entries.values())):
        unknown = list(entries.values())
    for entry in unknown:
        hint = _get_keyword_hint(entry)
        lacks_fields_key = hint == _FIELDS_HINT
        if is_array_item and (lacks_fields_key or ("type" not in entries and keywords.is_type_like(entry))):
            lacks_fields_key = True
            hint = _format_object_array_hint(entries)
        entry.report_key_error("unknown-key", f"`{entry.name}` is not a schema keyword here", hint)
        if lacks_fields_key:
            break
    return not unknown


def _format_object_array_hint(entries: dict[str, YamlEntry]) -> str:
    fields = (f"{name}: {entry.scalar if keywords.is_type_like(entry) else '...'}" for name, entry in entries.items())
    return f"for an array of objects, put the fields under `fields`: `[{{fields: {{{', '.join(fields)}}}}}]`"


def _get_keyword_hint(entry: YamlEntry) -> str:
    if entry.name == "env":
        return "only a top-level field of `inputs` can be read from the environment"
    if entry.name in ("optional", "nullable"):
        return "end a field's name in `?` to make it optional"
    if entry.is_null:
        return "inside `{ }` a comma ends the value, so quote text that contains one"
    closest = {"min": "minimum", "max": "maximum"}.get(entry.name) or find_closest_match(entry.name, keywords.KEYWORDS)
    if closest is None or closest == entry.name:
        return _FIELDS_HINT
    suggestion = f"did you mean `{closest}`?"
    return f"{suggestion} Or, {_FIELDS_HINT}" if keywords.is_type_like(entry) else suggestion


def _parse_member_name(keyword: str, entry: YamlEntry) -> str:
    return keywords.validate_pattern(entry, entry.name) if keyword == "patternProperties" else entry.name


def _has_template(entry: YamlEntry) -> bool:
    items = entry.get_items() if isinstance(entry.node, SequenceNode) else [entry]
    return any(isinstance(item.node, InvalidNode) or "{{" in str(item.scalar) for item in items)


def _expand_shorthands(schema: Schema) -> Schema:
    """Return standard JSON Schema, with the parsed values of `fields` and `$ref` merged in."""
    if schema.get("type") == "any":
        del schema["type"]
    if isinstance(schema.get("enum"), TemplatedEnum):
        schema[_PENDING_ENUM_KEY] = schema.pop("enum")
    for expansion in [schema.pop(keyword) for keyword in ("fields", *keywords.REFERENCE_KEYWORDS) if keyword in schema]:
        if _can_merge(schema, expansion):
            schema = expansion | schema
        else:
            schema = schema | {"allOf": [*schema.get("allOf", ()), expansion]}
    return schema


def _can_merge(schema: Schema, expansion: Schema) -> bool:
    """Return whether one schema with the keywords of both means the same as applying both."""
    constraints = {key: value for key, value in schema.items() if key not in keywords.ANNOTATION_KEYWORDS}
    if any(expansion.get(key, value) != value for key, value in constraints.items()):
        return False
    has_subschemas = any(key not in keywords.LEAF_KEYWORD_PARSERS for key in constraints)
    return not has_subschemas or keywords.CONTEXTUAL_KEYWORDS.isdisjoint(expansion)


def _make_optional(schema: Schema) -> Schema:
    if _PENDING_ENUM_KEY in schema:
        schema = schema | {_PENDING_ENUM_KEY: replace(schema[_PENDING_ENUM_KEY], optional=True)}
    is_pure_union = schema.keys() <= {"anyOf", *keywords.ANNOTATION_KEYWORDS}
    accepts_null = is_pure_union and {"type": "null"} in schema.get("anyOf", ())
    return (schema if accepts_null else make_nullable(schema)) | {"default": schema.get("default")}


def _extract_enums(schema: Json, path: SchemaPath, *, is_item_schema: bool = False) -> Iterator[TemplatedEnum]:
    """Remove the templated enums from `schema`, and yield each with its path."""
    if not isinstance(schema, dict):
        return
    if _PENDING_ENUM_KEY in schema:
        yield replace(schema.pop(_PENDING_ENUM_KEY), path=path, is_item_schema=is_item_schema)
    for keyword, value in schema.items():
        if keyword in keywords.SUBSCHEMA_KEYWORDS:
            may_be_empty_array = keyword == "items" and not schema.get("minItems")
            yield from _extract_enums(value, (*path, keyword), is_item_schema=may_be_empty_array)
        elif keyword in keywords.SUBSCHEMA_LIST_KEYWORDS or keyword in keywords.SUBSCHEMA_MAP_KEYWORDS:
            for key, subschema in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _extract_enums(subschema, (*path, keyword, key))
