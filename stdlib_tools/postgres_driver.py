"""Executing one statement on a PostgreSQL server whose host the `http` rules allow."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from importlib.util import find_spec

lazy import psycopg
lazy from psycopg.types.json import Jsonb
lazy from yarl import URL

from engine.language import limits
from engine.language.diagnostics import format_names
from engine.language.errors import EngineError, format_install_hint
from engine.language.values import Json
from engine.runtime.permissions import Permissions
from engine.runtime.tool import OutcomeUnknownError

from .host_allowlist import validate_address, validate_host

_DEFAULT_PORT = 5432
_CONNECT_SECONDS = 30
# Other options can redirect the connection to another host, or read credentials from a file.
_URL_OPTIONS = ("sslmode", "sslrootcert", "channel_binding", "target_session_attrs", "application_name", "options")
_FETCH_SIZE = 200


def parse_url(permissions: Permissions, database: str) -> URL:
    """Return the URL `database`. Raises a `permission` error if its host is not allowed, or else a `tool` error."""
    try:
        url = URL(database)
        url = url.with_port(url.explicit_port or _DEFAULT_PORT)
    except ValueError:  # its message could quote the password
        raise EngineError("tool", "`database` must look like postgresql://USER:PASSWORD@HOST:PORT/NAME") from None
    if unsupported := [name for name in url.query if name not in _URL_OPTIONS]:
        message = f"`database` has the option {format_names(unsupported)}; it may have {format_names(_URL_OPTIONS)}"
        raise EngineError("tool", message)
    validate_host(permissions, url)
    return url


async def execute_query(
    permissions: Permissions,
    database: str,
    query: str,
    parameters: Json,
    write: bool,
    add_row: Callable[[Sequence[object]], None],
) -> tuple[list[str], int]:
    """Pass each row to `add_row`, and return the column names and the number of changed rows. Raises `EngineError`."""
    if not find_spec("psycopg"):
        raise EngineError("tool", f"PostgreSQL needs the `postgres` extra: {format_install_hint('postgres')}")
    if isinstance(parameters, dict):
        raise EngineError("tool", "for PostgreSQL, `parameters` must be an array, for $1, $2 and so on")
    values = [Jsonb(value) if isinstance(value, dict) else value for value in parameters or ()]
    url = parse_url(permissions, database)
    try:
        connection = await _open_connection(permissions, url)
        try:
            await _begin_transaction(connection, write)
            result = await _fetch_rows(connection, query, values, write, add_row)
            if write:
                await _commit_transaction(connection)
            return result
        finally:
            await connection.close()  # which rolls back an open transaction
    except (psycopg.Error, OSError) as error:
        raise EngineError("tool", f"`{url.host}`: {str(error).strip()}") from None


async def _open_connection(permissions: Permissions, url: URL) -> psycopg.AsyncConnection:
    """Connect to the addresses that were validated, so that a second DNS lookup cannot select another."""
    records = await asyncio.get_running_loop().getaddrinfo(url.host, url.port, type=socket.SOCK_STREAM)
    addresses = [str(record[4][0]) for record in records]
    for address in addresses:
        validate_address(permissions, url, address)
    return await psycopg.AsyncConnection.connect(
        psycopg.conninfo.make_conninfo(**dict(url.query)),
        host=",".join(str(url.raw_host) for _ in addresses),
        hostaddr=",".join(addresses),
        port=url.port,
        user=url.user,
        password=url.password,
        dbname=url.path.removeprefix("/") or None,
        connect_timeout=_CONNECT_SECONDS,
    )


async def _begin_transaction(connection: psycopg.AsyncConnection, write: bool) -> None:
    await connection.set_read_only(not write)
    cursor = await connection.execute(
        "SELECT rolsuper, set_config('statement_timeout', %s, true) FROM pg_roles WHERE rolname = session_user",
        [f"{limits.SQL_SECONDS * 1000:.0f}"],
    )
    if not write and (role := await cursor.fetchone()) and role[0]:
        raise EngineError(
            "permission",
            "a superuser can read and write the server's files even in a read-only transaction; connect as another"
            " role, such as one from `CREATE ROLE reader LOGIN PASSWORD '...' IN ROLE pg_read_all_data`",
        )


async def _fetch_rows(
    connection: psycopg.AsyncConnection,
    query: str,
    values: list[object],
    write: bool,
    add_row: Callable[[Sequence[object]], None],
) -> tuple[list[str], int]:
    # The server accepts one statement in a prepared query, and only a query that reads in a declared cursor.
    cursor = psycopg.AsyncRawCursor(connection) if write else psycopg.AsyncRawServerCursor(connection, "result")
    try:
        # `statement_timeout` applies to each fetch, and a query can reset it.
        async with asyncio.timeout(limits.SQL_SECONDS + 1), cursor:
            await cursor.execute(query, values, **({"prepare": True} if write else {}))
            while cursor.description and (rows := await cursor.fetchmany(_FETCH_SIZE)):
                for row in rows:
                    add_row(row)
            return [column.name for column in cursor.description or ()], max(cursor.rowcount, 0)
    except TimeoutError, psycopg.errors.QueryCanceled:
        raise EngineError("tool", f"the query exceeded the limit of {limits.SQL_SECONDS:g} s") from None


async def _commit_transaction(connection: psycopg.AsyncConnection) -> None:
    try:
        await connection.commit()
    except psycopg.Error as error:
        if connection.broken:
            raise OutcomeUnknownError(f"the connection was lost during the commit: {error}") from None
        raise
