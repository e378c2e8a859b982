"""The `citations` in the output of an `ask` step whose model uses provider-side tools."""

from collections.abc import Iterable

from msgspec.structs import asdict

from engine.language.nodes import ModelSpec
from engine.language.validation import SchemaValidator
from engine.language.values import Json
from engine.language.walk import flatten_fallbacks
from engine.runtime.model import Citation

_PROVIDER_TOOL_FIELDS = frozenset({"tools", "plugins", "web_search_options"})
_CITATION_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": ["string", "null"]} for name in Citation.__struct_fields__},
    "required": list(Citation.__struct_fields__),
}
CITED_OUTPUT_VALIDATOR = SchemaValidator(
    {
        "type": "object",
        "properties": {"text": {"type": "string"}, "citations": {"type": "array", "items": _CITATION_SCHEMA}},
        "required": ["text", "citations"],
    }
)


def uses_provider_tools(model: ModelSpec) -> bool:
    """Return whether the `extra` of `model` or of a fallback enables tools that the provider executes."""
    return any(not _PROVIDER_TOOL_FIELDS.isdisjoint(spec.extra or ()) for spec in flatten_fallbacks(model))


def add_citations(output: Json, model: ModelSpec, citations: Iterable[Citation]) -> Json:
    """Return the `{text}` `output` with the distinct `citations` if `model` uses provider-side tools.

    The settings decide, not the response, so that a step's output always has the same fields.
    """
    if not uses_provider_tools(model):
        return output
    return output | {"citations": [asdict(citation) for citation in dict.fromkeys(citations)]}
