"""Validates commands against the `shell` allowlists."""

import re
import shlex
from collections.abc import Mapping

from engine.language import limits
from engine.language.diagnostics import format_names
from engine.language.errors import EngineError
from engine.language.values import Json, to_text

_QUOTED = re.compile(r"""'[^']*'|\\.|"((?:[^"\\]|\\[\s\S])*+)\"""")
_OPERATOR = re.compile(r"\$\(|[;&|<>()`\n]")
_SUBSTITUTION = re.compile(r"\$\(|`")

_ASSIGNMENT = re.compile(r"\w+=")
# Any program may load code or options from an environment variable, so only these need no allowlist entry.
_SAFE_VARIABLE = re.compile(r"\w*_(TOKEN|API_KEY|SECRET|PASSWORD)|LANG|LC_[A-Z]+|TZ|CI|NO_COLOR")


def validate_command(
    command: str | list[str], variables: Mapping[str, Json], allowlists: list[tuple[str, ...]]
) -> list[str]:
    """Return the argument vector of `command`, to be executed without a shell.

    Raises a `permission` error unless each of `allowlists` allows the command and the environment `variables`.
    """
    arguments = _parse_command(command) if isinstance(command, str) else command
    for allowlist in allowlists:
        if not any(arguments[: len(prefix)] == prefix for prefix in _list_prefixes(allowlist)):
            allowed = format_names(allowlist) or "nothing"
            raise EngineError("permission", f"the command is not in the `shell` list, which allows {allowed}")
        for name, value in variables.items():
            if not (
                _SAFE_VARIABLE.fullmatch(name) or f"{name}=*" in allowlist or f"{name}={to_text(value)}" in allowlist
            ):
                hint = f'if no value of it can change what runs, add the entry "{name}=*"'
                raise EngineError("permission", f"the `shell` list does not let `env` set `{name}` to this; {hint}")
    return arguments


def equals_entry(arguments: list[str], allowlists: list[tuple[str, ...]]) -> bool:
    """Return whether the author of one of `allowlists` wrote all of `arguments`, so that none can come from data."""
    return any(arguments == prefix for allowlist in allowlists for prefix in _list_prefixes(allowlist))


def _list_prefixes(allowlist: tuple[str, ...]) -> list[list[str]]:
    return [prefix for entry in allowlist if not _ASSIGNMENT.match(entry) and (prefix := _split_arguments(entry))]


def _parse_command(command: str) -> list[str]:
    if len(command) > limits.COMMAND_LENGTH:
        reason = f"the command is past the limit of {limits.COMMAND_LENGTH:,} characters"
        raise EngineError("tool", f"{reason}; give long text as `stdin`")
    # A quoted operator is literal text, but a shell would still substitute commands inside double quotes.
    unquoted = _QUOTED.sub(lambda quoted: "".join(_SUBSTITUTION.findall(quoted[1] or "")) or "_", command.strip())
    if operator := _OPERATOR.search(unquoted):
        hint = "run one command at a time, and quote it if it is text"
        raise EngineError("permission", f"the operator {operator[0]!r} is refused under a `shell` list; {hint}")
    return _split_arguments(command)


def _split_arguments(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise EngineError("tool", f"a command cannot be split into arguments: {str(error).lower()}") from None
