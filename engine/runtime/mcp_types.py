"""Types that describe MCP servers and their tools. A server's tool list is known only at run time."""

from pathlib import Path
from typing import Protocol

from msgspec import Struct, ValidationError, convert, field
from msgspec.structs import replace

from engine.language.errors import EngineError
from engine.language.validation import Schema, SchemaValidator
from engine.language.values import Json, to_text

_IMAGE_SCHEMA: Schema = {
    "type": "object",
    "properties": {"media_type": {"type": "string"}, "data": {"type": "string"}},
    "required": ["media_type", "data"],
}
MCP_OUTPUT_VALIDATOR = SchemaValidator(
    {
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "data": {"default": None},
            "images": {"type": "array", "items": _IMAGE_SCHEMA},
        },
        "required": ["text"],
    }
)


class McpToolReference(Struct, frozen=True):
    """The linked form of the reference `mcp/SERVER` or `mcp/SERVER/TOOL`."""

    server: str
    tool: str | None = None
    inputs = SchemaValidator({"type": "object"})
    outputs = MCP_OUTPUT_VALIDATOR

    @property
    def name(self) -> str:
        return self.tool or self.server


class McpServerConfig(Struct, frozen=True, omit_defaults=True):
    """An entry under `mcp`, with its templates evaluated."""

    name: str
    directory: str = field(name="folder")  # of the machine that declares it
    command: str | None = None
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    url: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    def without_directory(self) -> McpServerConfig:
        """Return a copy that does not depend on where the machine's file is."""
        return replace(self, directory="")

    @classmethod
    def from_entry(cls, name: str, directory: Path, entry: dict[str, Json]) -> McpServerConfig:
        """Convert the evaluated `entry` of the server `name`. Raises an `expression` error if it is invalid."""
        try:
            return convert({"name": name, "folder": str(directory)} | _stringify_scalars(entry), cls)
        except ValidationError as error:
            raise EngineError("expression", f"invalid configuration of the MCP server `{name}`: {error}") from None


class McpToolSpec(Struct, frozen=True, omit_defaults=True):
    """A tool as its server describes it."""

    name: str
    description: str
    parameters: Schema
    read_only: bool = False
    idempotent: bool = False


class McpClient(Protocol):
    """The MCP connections of one run. Every failure raises a `tool` error."""

    async def list_tools(self, server: McpServerConfig, workspace: Path) -> list[McpToolSpec]:
        """Return the tools of `server`, connecting to it if necessary."""
        ...

    async def call_tool(self, server: McpServerConfig, workspace: Path, tool: str, arguments: dict[str, Json]) -> Json:
        """Call `tool` on `server` and return its `{text, data}` result, with `images` if it has any."""
        ...


def _stringify_scalars(value: Json) -> Json:
    """Convert every scalar in `value` to a string, because YAML parses a port or a flag as a number."""
    if type(value) is dict:
        return {key: _stringify_scalars(item) for key, item in value.items()}
    return list(map(_stringify_scalars, value)) if type(value) is list else to_text(value)
