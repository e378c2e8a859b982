"""Resolution of `$ref` and `$dynamicRef`, within a document or to a local file.

The `referencing` library implements identifiers, anchors, pointers and dynamic scope. It is given a view of the YAML in
which each value knows its entry, so that an error in a target is reported at its position.
"""

import posixpath
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urldefrag, urlsplit

lazy import jsonschema
lazy import referencing
lazy import referencing.exceptions
lazy import referencing.jsonschema

from engine.language.diagnostics import suggest_name
from engine.language.document import MappingNode, SequenceNode, parse_document
from engine.language.errors import UsageError
from engine.language.parser import keywords
from engine.language.parser.entries import FileContext, InvalidEntryError, YamlEntry

_IDENTIFIER_KEYWORDS = ("$id", "$anchor", "$dynamicAnchor")


class _MappingView(dict[str, Any]):
    entry: YamlEntry


class _SequenceView(list[Any]):
    entry: YamlEntry


class _ScalarView(str):
    entry: YamlEntry


type _View = _MappingView | _SequenceView | _ScalarView


class ReferenceScope:
    """The base URI and the dynamic scope under which the references inside `entry` are resolved."""

    def __init__(self, entry: YamlEntry, resolver: Any = None) -> None:
        """Without a `resolver`, `entry` is the root of an inline schema, for which one is created on first use."""
        self.entry = entry
        self.resolver = resolver


class ReferenceResolver:
    """Resolves references, parsing each referenced file once."""

    def __init__(self) -> None:
        self._documents: dict[Path, _View | None] = {}  # None if the file has an unrecoverable syntax error
        self._current_reference: YamlEntry | None = None  # which the retrieval callback is not given

    def enter_schema(self, schema: YamlEntry, scope: ReferenceScope) -> ReferenceScope:
        """Return the scope inside `schema`, which has an `$id`."""
        if schema.node is scope.entry.node:
            return scope
        resource = _create_resource(_create_view(schema))
        return ReferenceScope(schema, self._get_resolver(scope).in_subresource(resource))

    def resolve_reference(self, reference: YamlEntry, scope: ReferenceScope) -> ReferenceScope:
        """Return the scope of the schema that `reference` names. Raises `InvalidEntryError`."""
        self._current_reference = reference
        text = reference.parse_literal()
        try:
            resolver = self._get_resolver(scope)
            uri, fragment = urldefrag(text)
            if uri:
                document = resolver.lookup(uri)
                resolver = document.resolver
                if any(document.contents is root for root in self._documents.values()):  # its `$id` is the base URI
                    resolver = resolver.in_subresource(_create_resource(document.contents))
            resolved = resolver.lookup(f"#{fragment}")
        except referencing.exceptions.PointerToNowhere as error:
            raise _report_invalid_pointer(reference, error.resource.contents) from None
        except referencing.exceptions.NoSuchAnchor, referencing.exceptions.InvalidAnchor:
            message = f"`#{urldefrag(text).fragment}` is neither an `$anchor` nor a JSON pointer"
            raise reference.report_value_error("bad-reference", message, "write `#/$defs/NAME`") from None
        except referencing.exceptions.Unresolvable:  # `_retrieve_document` has reported why
            raise InvalidEntryError from None
        except ValueError:  # a malformed URI, or a pointer into a list or a scalar
            message = f"`{text}` cannot be resolved"
            raise reference.report_value_error("bad-reference", message, "write `FILE#/$defs/NAME`") from None
        if not hasattr(resolved.contents, "entry"):
            raise reference.report_value_error("bad-reference", f"`{text}` is not a schema", "remove the last index")
        return ReferenceScope(resolved.contents.entry, resolved.resolver)

    def _get_resolver(self, scope: ReferenceScope) -> Any:
        if scope.resolver is None:
            # The query keeps an inline schema distinct from its file, which a reference can name too.
            uri = f"{scope.entry.file.path.absolute().as_uri()}?inline"
            registry = referencing.Registry(retrieve=self._retrieve_document)  # type: ignore[call-arg]
            resource = _create_resource(_create_view(scope.entry))
            scope.resolver = registry.with_resource(uri, resource).resolver(uri).in_subresource(resource)
        return scope.resolver

    def _retrieve_document(self, uri: str) -> Any:
        """Load the file for `uri`. Nothing is fetched: a URI under a file's `$id` names a file beside that file."""
        reference = self._current_reference
        assert reference
        relative_path = urldefrag(reference.parse_literal()).url
        if urlsplit(relative_path).scheme or relative_path.startswith("//"):
            relative_path = self._find_sibling_path(uri, reference)
        return _create_resource(self._load_document(reference, unquote(relative_path)))

    def _find_sibling_path(self, uri: str, reference: YamlEntry) -> str:
        document = self._documents.get(reference.file.path)
        base = urlsplit(document.get("$id", "") if isinstance(document, dict) else "")
        target = urlsplit(uri)
        if not base.netloc or (base.scheme, base.netloc) != (target.scheme, target.netloc):
            hint = "save the schema to a file, and give its path"
            raise reference.report_value_error("bad-reference", f"`{reference.name}` is local only", hint)
        return posixpath.relpath(target.path, posixpath.dirname(base.path) or "/")

    def _load_document(self, reference: YamlEntry, relative_path: str) -> _View:
        path = reference.file.resolve_path(relative_path)
        if path not in self._documents:
            file = FileContext(path, reference.file.sources, reference.file.report)
            try:
                node = parse_document(file.sources.read_source(path), str(path), file.report)
            except UsageError as error:
                hint = f"give a path relative to the file that contains the `{reference.name}`"
                raise reference.report_value_error("bad-reference", error.message, hint) from None
            root = None if node is None else YamlEntry(file, path.name, node.position, node)
            self._documents[path] = None if root is None else _create_view(root)
        if (document := self._documents[path]) is None:
            raise InvalidEntryError
        return document


def check_identifiers(entries: dict[str, YamlEntry]) -> None:
    """Report each `$id` or anchor among a schema's `entries` that the JSON Schema meta-schema rejects."""
    for name in _IDENTIFIER_KEYWORDS:
        if name in entries and not (name == "$id" and str(entries[name].scalar).startswith("#")):  # a draft 7 anchor
            try:
                jsonschema.Draft202012Validator.check_schema({name: entries[name].scalar})
            except jsonschema.SchemaError as error:
                hint = "write a URI with no fragment" if name == "$id" else "write a name such as `address`"
                entries[name].report_value_error("bad-reference", f"`{name}` is invalid: {error.message}", hint)


def _create_view(entry: YamlEntry) -> _View:
    view: _View
    if isinstance(entry.node, MappingNode):
        view = _MappingView({name: _create_view(child) for name, child in entry.get_entries().items()})
    elif isinstance(entry.node, SequenceNode):
        view = _SequenceView(map(_create_view, entry.get_items()))
    else:
        view = _ScalarView(entry.scalar)
    view.entry = entry
    return view


def _create_resource(view: _View) -> Any:
    return _get_specification().create_resource(view)


@cache
def _get_specification() -> Any:
    """JSON Schema 2020-12, extended to the short forms and to draft 7's `$id: "#name"`."""
    standard = referencing.jsonschema.DRAFT202012

    def get_id(view: _View) -> str | None:
        identifier = _get_text(view, "$id")
        return None if identifier is None or identifier.startswith("#") else identifier

    def iter_anchors(specification: Any, view: _View) -> Iterable[Any]:
        resource = specification.create_resource(view)
        legacy_id = _get_text(view, "$id") or ""
        if name := _get_text(view, "$anchor") or (legacy_id[1:] if legacy_id.startswith("#") else None):
            yield referencing.Anchor(name, resource)  # type: ignore[call-arg]
        if name := _get_text(view, "$dynamicAnchor"):
            yield referencing.jsonschema.DynamicAnchor(name, resource)  # type: ignore[call-arg]

    return referencing.Specification(  # type: ignore[call-arg]
        name="engine",
        id_of=get_id,
        subresources_of=_iter_subschemas,
        anchors_in=iter_anchors,
        maybe_in_subresource=standard.maybe_in_subresource,
    )


def _get_text(view: _View, keyword: str) -> str | None:
    value = view.get(keyword) if isinstance(view, dict) else None
    return str(value) if isinstance(value, str) else None


def _iter_subschemas(view: _View) -> Iterable[_View]:
    if isinstance(view, list):  # the short form of an array, or the value of a keyword such as `anyOf`
        yield from view
    elif isinstance(view, dict):
        for keyword, value in view.items():
            if keyword in keywords.SUBSCHEMA_KEYWORDS or keyword in keywords.SUBSCHEMA_LIST_KEYWORDS:
                yield value
            elif keyword in (*keywords.SUBSCHEMA_MAP_KEYWORDS, "fields", "$defs", "definitions"):
                yield from value.values() if isinstance(value, dict) else ()


def _report_invalid_pointer(reference: YamlEntry, root: _View) -> InvalidEntryError:
    """Report the first segment of the pointer in `reference` that `root` lacks."""
    parent: Any = root
    for segment in unquote(urldefrag(reference.parse_literal()).fragment).split("/")[1:]:
        children = {str(index): item for index, item in enumerate(parent)} if isinstance(parent, list) else parent
        names = children if isinstance(children, dict) else {}
        if (name := segment.replace("~1", "/").replace("~0", "~")) not in names:
            break
        parent = names[name]
    message = f"`{reference.scalar}` cannot be resolved: there is no key `{name}`"
    return reference.report_value_error("bad-reference", message, suggest_name(name, names, "keys there"))
