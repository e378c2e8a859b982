"""Parsing of models, budgets, retries, timeouts and permissions."""

import posixpath
import re
from typing import Any, get_args

from engine.language import nodes
from engine.language.document import MappingNode, SequenceNode
from engine.language.headers import SECRET_REFERENCE_PATTERN, is_header_value
from engine.language.parser.entries import ParserTable, YamlEntry
from engine.language.values import Json

_HEADER_NAME_PATTERN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_RESERVED_HEADER_NAMES = ("host", "content-length", "transfer-encoding")


def parse_model(entry: YamlEntry) -> nodes.Located[nodes.ModelSpec]:
    """Parse `model`: a name, or a mapping of settings."""
    return entry.attach_position(_parse_model_spec(entry))


def parse_model_aliases(entry: YamlEntry) -> dict[str, nodes.Located[nodes.ModelSpec]]:
    """Parse `models`. An invalid alias is still defined, so that its uses cause no further errors."""
    return {
        name: alias.try_parse(parse_model) or alias.attach_position(nodes.ModelSpec())
        for name, alias in entry.get_entries().items()
    }


def parse_budget(entry: YamlEntry) -> nodes.Budget:
    """Parse `budget`."""
    return nodes.Budget(**entry.parse_record(BUDGET_KEYS))


def parse_retry(entry: YamlEntry) -> nodes.RetrySpec:
    """Parse `retry`: a number of attempts, or a mapping."""
    if isinstance(entry.node, MappingNode):
        return nodes.RetrySpec(**entry.parse_record(RETRY_KEYS, required=["attempts"]))
    return nodes.RetrySpec(entry.parse_integer())


def parse_timeout(entry: YamlEntry) -> float:
    """Parse a positive duration into seconds."""
    if seconds := entry.parse_duration():
        return seconds
    raise entry.report_mismatch("longer than zero", "omit the key for no time limit")


def parse_permissions(entry: YamlEntry) -> dict[str, Any]:
    """Parse `permissions` into a rule per capability, and the grant under the key `sandbox`."""
    values = entry.parse_record(PERMISSION_KEYS)
    if "sandbox" in values and values.get("shell") in (*RULES, None):
        message = "`sandbox` has no effect, because this `shell` rule does not use the sandbox"
        entry.get_entries()["sandbox"].report_key_error("bad-value", message, "set `shell` to `sandbox` or a list")
    return values


def parse_json_object(entry: YamlEntry) -> dict[str, Json]:
    """Parse a mapping of arbitrary JSON values."""
    return {name: child.parse_json() for name, child in entry.get_entries().items()}


def _parse_model_spec(entry: YamlEntry) -> nodes.ModelSpec:
    if isinstance(entry.node, MappingNode):
        return nodes.ModelSpec(**entry.parse_record(MODEL_KEYS))
    if not isinstance(entry.scalar, str):
        hint = "write `provider:name`, or `{name: ..., fallback: ...}`"
        raise entry.report_mismatch("a model's name or settings", hint)
    return nodes.ModelSpec(entry.parse_literal())


def _parse_header_value(entry: YamlEntry) -> str:
    """Parse one entry of `headers`. No message quotes the value, which may be a credential."""
    if not _HEADER_NAME_PATTERN.fullmatch(entry.name) or entry.name.lower() in _RESERVED_HEADER_NAMES:
        hint = "use letters, digits and hyphens; Host, Content-Length and Transfer-Encoding are set automatically"
        raise entry.report_key_error("bad-name", f"`{entry.name}` cannot be the name of a header", hint)
    value = entry.parse_string().strip()
    literal_text = SECRET_REFERENCE_PATTERN.sub("", value)
    if "{{" in literal_text or "{%" in literal_text:
        message = f"the header `{entry.name}` can contain no template other than a secret"
        raise entry.report_value_error("bad-value", message, "write literal text, or `{{ secrets.NAME }}`")
    if not is_header_value(literal_text):
        message = f"the header `{entry.name}` must be one line of printable ASCII"
        raise entry.report_value_error("bad-value", message, "percent-encode any other character")
    return value


def _parse_permission_rule(entry: YamlEntry, expected: str = "`allow`, `ask`, `deny` or a list") -> Any:
    if isinstance(entry.node, SequenceNode):
        return entry.parse_items(YamlEntry.parse_literal)
    if entry.scalar in RULES:
        return entry.scalar
    hint = "to allow only some, list them in brackets: `[a, b]`"
    raise entry.report_mismatch(expected, hint)


def _parse_shell_rule(entry: YamlEntry) -> Any:
    if entry.scalar == "sandbox":
        return "sandbox"
    return _parse_permission_rule(entry, "`allow`, `ask`, `deny`, `sandbox` or a list")


def _parse_sandbox_path(entry: YamlEntry) -> str:
    path = entry.parse_literal()
    if not path or "*" in path or "\0" in path or (path.startswith("~") and path.partition("/")[0] != "~"):
        raise entry.report_mismatch(
            "the path of a file or directory", "write `build`, `~/.cargo` or `/srv/data`, with no pattern"
        )
    if not posixpath.normpath(path).strip("/"):
        raise entry.report_mismatch("a path below `/`", "for no sandbox at all, set `shell: allow`")
    return path


RULES = ("allow", "ask", "deny")
SANDBOX_KEYS: ParserTable = {
    "read": lambda entry: entry.parse_items(_parse_sandbox_path),
    "write": lambda entry: entry.parse_items(_parse_sandbox_path),
    "network": YamlEntry.parse_boolean,
}
PERMISSION_KEYS: ParserTable = {
    **dict.fromkeys(get_args(nodes.Capability), _parse_permission_rule),
    "shell": _parse_shell_rule,
    "sandbox": lambda entry: nodes.SandboxGrant(**entry.parse_record(SANDBOX_KEYS)),
}
BUDGET_KEYS: ParserTable = {
    "model_calls": YamlEntry.parse_count,
    "tokens": YamlEntry.parse_count,
    "cost": YamlEntry.parse_number,
    "time": parse_timeout,
    "steps": YamlEntry.parse_count,
}
RETRY_KEYS: ParserTable = {
    "attempts": YamlEntry.parse_integer,
    "delay": YamlEntry.parse_duration,
    "backoff": lambda entry: entry.parse_number(minimum=1),
}
PRICE_KEYS: ParserTable = dict.fromkeys(("input", "output", "cached_input"), YamlEntry.parse_number)
MODEL_KEYS: ParserTable = {
    "name": YamlEntry.parse_literal,
    "temperature": YamlEntry.parse_number,
    "max_tokens": YamlEntry.parse_integer,
    "base_url": YamlEntry.parse_literal,
    "api_key_env": YamlEntry.parse_variable_name,
    "api": lambda entry: entry.parse_choice(("chat", "responses")),
    "fallback": lambda entry: entry.parse_items(_parse_model_spec),
    "context_limit": YamlEntry.parse_integer,
    "extra": parse_json_object,
    "headers": lambda entry: entry.parse_values(_parse_header_value),
    "reasoning": lambda entry: entry.parse_choice(get_args(nodes.ReasoningEffort)),
    "price": lambda entry: nodes.ModelPrice(**entry.parse_record(PRICE_KEYS, required=["input", "output"])),
    "attempts": YamlEntry.parse_integer,
    "timeout": parse_timeout,
    "idle_timeout": parse_timeout,
}
