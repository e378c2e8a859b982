"""The `sql` tool. The database enforces read-only access, so no query is ever inspected."""

import math
from collections.abc import Sequence
from decimal import Decimal

import msgspec

from engine.language import limits
from engine.language.errors import EngineError
from engine.language.nodes import Capability
from engine.language.values import Json
from engine.runtime.tool import Arguments, ToolContext, ToolMetadata, define_standard_tool

from .output_limits import check_output_size
from .workspace import Workspace, WorkspacePath
lazy from . import postgres_driver, sqlite_driver

_POSTGRES_PREFIXES = ("postgresql://", "postgres://")
_NARROW_QUERY_HINT = "add a LIMIT, aggregate, or select fewer columns"


class _ResultBuilder:
    """Converts rows to JSON as they are fetched, and enforces the row and size limits."""

    def __init__(self) -> None:
        self.rows: list[Json] = []
        self._byte_count = 0

    def add_row(self, row: Sequence[object]) -> None:
        if len(self.rows) == limits.SQL_ROWS:
            raise EngineError("tool", f"the result exceeds the limit of {limits.SQL_ROWS:,} rows; {_NARROW_QUERY_HINT}")
        encoded = msgspec.json.encode([_convert_number(value) for value in row], enc_hook=str)
        self._byte_count += len(encoded)
        check_output_size(self._byte_count, "the result", _NARROW_QUERY_HINT)
        self.rows.append(msgspec.json.decode(encoded))


def _convert_number(value: object) -> object:
    """Return a number as a JSON number if that is exact, and otherwise as text."""
    match value:
        case list():
            return [_convert_number(item) for item in value]
        case float() if not math.isfinite(value):
            return str(Decimal(value))
        case Decimal() if value.is_finite() and value.adjusted() < limits.INTEGER_DIGITS and value == int(value):
            return int(value)
        case Decimal() if value.is_finite() and Decimal(repr(float(value))) == value:
            return float(value)
    return value


def _list_capabilities(arguments: Arguments) -> list[Capability]:
    capabilities: list[Capability] = ["http"] if arguments["database"].startswith(_POSTGRES_PREFIXES) else []
    return [*capabilities, "write"] if arguments.get("write") else capabilities


def _resolve_sqlite_file(context: ToolContext, database: str, write: bool | None) -> WorkspacePath:
    if "://" in database:
        scheme = database.partition("://")[0]
        raise EngineError("tool", f"`database` must be a SQLite file's path or a postgresql:// URL, not a {scheme} URL")
    if write:
        Workspace(context, "write").resolve_file(database)
    return Workspace(context, "read").resolve_file(database)


def _check_access(context: ToolContext, arguments: Arguments) -> None:
    if arguments["database"].startswith(_POSTGRES_PREFIXES):
        postgres_driver.parse_url(context.permissions, arguments["database"])
    else:
        _resolve_sqlite_file(context, arguments["database"], arguments.get("write"))


@define_standard_tool(
    ToolMetadata(
        "read",
        _check_access,
        idempotent=lambda arguments: not arguments.get("write"),
        author_only_inputs=("write",),
        list_extra_capabilities=_list_capabilities,
    )
)
async def sql(context: ToolContext, database: str, query: str, parameters: Json, write: bool | None) -> Json:
    result = _ResultBuilder()
    if database.startswith(_POSTGRES_PREFIXES):
        execution = postgres_driver.execute_query(
            context.permissions, database, query, parameters, bool(write), result.add_row
        )
    else:
        file = _resolve_sqlite_file(context, database, write)
        execution = sqlite_driver.execute_query(file, query, parameters, bool(write), result.add_row)
    columns, changed_count = await execution
    return {"columns": columns, "rows": result.rows, "row_count": len(result.rows) if columns else changed_count}
