"""The options of a run: their validation, and the configuration that they resolve to."""

import inspect
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from msgspec.structs import replace

from engine.language.diagnostics import DiagnosticReport, suggest_name
from engine.language.document import parse_document
from engine.language.errors import UsageError
from engine.language.nodes import Budget, Capability, ModelSpec
from engine.language.parser import settings
from engine.language.parser.entries import FileContext, YamlEntry
from engine.language.sources import SourceCache
from engine.language.values import TOO_DEEP_MESSAGE, Json, format_preview, is_too_deep, to_json
from engine.language.version import VERSION
from engine.ledger.records import RunConfig
from engine.models.endpoints import find_sdk_name
from engine.models.profiles import PROFILES, find_profile
from engine.runtime.budget import merge_budgets
from engine.runtime.events import Event, EventListener
from engine.runtime.model_client import ModelClient
from engine.runtime.model_resolver import ModelResolver, list_model_aliases
from engine.runtime.pauses import Reply
from engine.runtime.permissions import DEFAULT_RULES
from engine.runtime.program import Program
from engine.runtime.user_handler import UserPrompter
from engine.tools.json_values import serialize_value

CUSTOM_MODEL_PREFIX = "custom:"  # precedes the class name of a caller's `ModelClient`
_RUN_ID_PATTERN = re.compile(r"\w[\w.:@+-]{0,199}")


class RunOptions[DepsT = Any](TypedDict, total=False):
    """The keyword options of `Machine.run` and `engine.resume`."""

    deps: DepsT  # for the tools that take an `engine.Context`; never stored
    model: str | ModelClient | None
    models: Mapping[str, str]  # model names that override aliases
    clients: Mapping[str, Any]  # asynchronous OpenAI or Anthropic SDK clients, by provider or model name
    store: str | os.PathLike[str] | None
    session: str | None
    workspace: str | os.PathLike[str] | None
    allow: Collection[Capability]
    budget: Mapping[str, Json]
    run_id: str | None
    on_event: EventListener | None
    person: UserPrompter | None
    cache: bool | int  # use the response cache; runs with different numbers share no response, and True is 1
    assuming: Mapping[str, Json]  # results that replace the calls of these tools or steps


def reject_unknown_options(options: RunOptions) -> None:
    """Raise `TypeError` if `options` has a key that `RunOptions` does not declare."""
    for name in options.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"unknown option `{name}`: {suggest_name(name, RunOptions.__optional_keys__, 'options')}")


def get_event_listener(options: RunOptions) -> EventListener | None:
    """Return the `on_event` option. Raises `TypeError` if it is a coroutine function."""
    if inspect.iscoroutinefunction(options.get("on_event")):
        raise TypeError("`on_event` is called, never awaited: pass a synchronous function, or iterate over `stream()`")
    return options.get("on_event")


def add_event_listener(options: RunOptions, listener: EventListener) -> RunOptions:
    """Return a copy of `options` whose `on_event` calls `listener` before any existing listener."""
    existing_listener = get_event_listener(options)
    if existing_listener is None:
        return {**options, "on_event": listener}

    def call_listeners(event: Event) -> None:
        listener(event)
        existing_listener(event)

    return {**options, "on_event": call_listeners}


def normalize_json(value: Json, subject: str = "the inputs are") -> Json:
    """Return `value` as plain JSON data. Raises `UsageError`, with a message that starts with `subject`."""
    try:
        data, _ = serialize_value(value)
    except UnicodeEncodeError as error:
        preview = format_preview(ascii(error.object)[1:-1])
        raise UsageError(f"{subject} not valid text: {preview} has bytes that are not UTF-8") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{subject} not JSON: {error}") from None
    if is_too_deep(data):
        raise UsageError(f"{subject} {TOO_DEEP_MESSAGE}")
    return data


def normalize_replies(replies: Sequence[Reply]) -> list[Reply]:
    """Return `replies` with plain JSON values. Raises `TypeError` for an item that is not a `Reply`."""
    if not all(isinstance(reply, Reply) for reply in replies):
        raise TypeError("a reply must be the result of a request's `approve()`, `deny()` or `answer(value)`")
    return [replace(reply, value=normalize_json(reply.value, "the answer is")) for reply in replies]


def resolve_run_id(options: RunOptions) -> str:
    """Return the `run_id` option, or a new id. Raises `UsageError` for an invalid one."""
    run_id = options.get("run_id") or generate_run_id()
    if not _RUN_ID_PATTERN.fullmatch(run_id):
        preview = format_preview(ascii(run_id)[1:-1])
        raise UsageError(f"invalid run id {preview}: use up to 200 letters, digits and _.:@+-")
    return run_id


def generate_run_id() -> str:
    """Return a unique run id that sorts by start time."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"


def build_run_config(program: Program, options: RunOptions, previous_config: RunConfig | None = None) -> RunConfig:
    """Resolve `options`; for a resumed run, on top of `previous_config`. Raises `UsageError` for an invalid one."""
    resolver = create_model_resolver(program, options)
    if options.get("session") and not is_stored(options):
        raise UsageError("`session` requires a store, so it cannot be combined with `store=None`")
    workspace = Path(options.get("workspace") or (previous_config.workspace if previous_config else ".")).resolve()
    if not workspace.is_dir():
        raise UsageError(f"the workspace {workspace} is not a directory")
    assert resolver.default.name
    config = RunConfig(
        str(program.machine.path),
        str(workspace),
        resolver.default.name,
        resolver.override,
        dict(resolver.alias_overrides),
        tuple(get_allowed_capabilities(options)),
        parse_budget(options),
        options.get("session"),
        engine_version=VERSION,
        sdk_clients=_validate_sdk_clients(options),
        cache=_validate_cache_option(options, previous_config),
        assumed_results=normalize_json(dict(options.get("assuming", {})), "the assumed results are"),
    )
    normalize_json(config, "the paths and options are")
    return _merge_configs(previous_config, config, options) if previous_config else config


def _validate_cache_option(options: RunOptions, previous_config: RunConfig | None) -> int:
    """Return the repeat number of the `cache` option. Raises `UsageError` if the responses cannot be cached."""
    repeat_number = int(options.get("cache", previous_config.cache if previous_config else 0))
    if repeat_number and not is_stored(options):
        raise UsageError("`cache` requires a store, so it cannot be combined with `store=None`")
    if repeat_number and (options.get("clients") or not isinstance(options.get("model") or "", str)):
        raise UsageError("`cache` is keyed by endpoint, so it cannot be combined with `clients` or a custom model")
    return repeat_number


def _validate_sdk_clients(options: RunOptions) -> tuple[str, ...]:
    """Return the keys of the `clients` option. Raises `UsageError` for an invalid key, and `TypeError` for a value."""
    clients = options.get("clients", {})
    if not isinstance(clients, Mapping):
        raise TypeError("`clients` must map provider or model names to SDK clients, such as {'openai': client}")
    for name, client in clients.items():
        if not find_profile(name):
            raise UsageError(f"unknown provider `{name}` in `clients`: {suggest_name(name, PROFILES, 'providers')}")
        if not find_sdk_name(client):
            expected = "an asynchronous SDK client, such as openai.AsyncOpenAI or anthropic.AsyncAnthropic"
            raise TypeError(f"`clients[{name!r}]` must be {expected}, not {type(client).__name__}")
    return tuple(clients)


def _merge_configs(previous: RunConfig, requested: RunConfig, options: RunOptions) -> RunConfig:
    if options.get("run_id") or requested.session not in (None, previous.session):
        raise UsageError("a resumed run keeps its id and its session; omit `run_id` and `session`")
    model_source = requested if options.get("model") else previous
    return replace(
        requested,
        default_model=model_source.default_model,
        model=model_source.model,
        models=previous.models | requested.models,
        allow=tuple(dict.fromkeys(previous.allow + requested.allow)),
        budget=merge_budgets(previous.budget, requested.budget),
        session=previous.session,
        assumed_results=previous.assumed_results | requested.assumed_results,
        sdk_clients=tuple(dict.fromkeys(model_source.sdk_clients + requested.sdk_clients)),
    )


def is_stored(options: RunOptions) -> bool:
    """Return whether the run is recorded, which it is unless `store` is None."""
    return options.get("store", "") is not None


def get_data_directory(options: RunOptions) -> Path:
    """Return the store's directory: the `store` option, `ENGINE_HOME` or `.engine`."""
    return Path(options.get("store") or os.environ.get("ENGINE_HOME") or ".engine").resolve()


def get_allowed_capabilities(options: RunOptions) -> Collection[Capability]:
    """Return the `allow` option. Raises `UsageError` for an unknown capability."""
    capabilities = options.get("allow", ())
    if isinstance(capabilities, str):
        raise TypeError(f"`allow` must be a list of capabilities, such as [{capabilities!r}]")
    for name in capabilities:
        if name not in DEFAULT_RULES:
            raise UsageError(f"cannot allow `{name}`: {suggest_name(name, DEFAULT_RULES, 'capabilities')}")
    return capabilities


def parse_budget(options: RunOptions) -> Budget | None:
    """Parse the `budget` option as a machine's `budget` key is parsed. Raises `UsageError` if it is invalid."""
    if not options.get("budget"):
        return None
    file = FileContext(Path(), SourceCache(), DiagnosticReport())
    node = parse_document(to_json(normalize_json(options["budget"])), "budget", file.report)
    budget = YamlEntry(file, "budget", node.position, node).try_parse(settings.parse_budget) if node else None
    for diagnostic in file.report.diagnostics:
        raise UsageError(f"invalid budget: {diagnostic.message}; {diagnostic.hint}")
    return budget


def create_model_resolver(program: Program, options: RunOptions) -> ModelResolver:
    """Return the resolver for the `model` and `models` options. Raises `UsageError` for an undeclared alias."""
    model = options.get("model")
    alias_overrides = options.get("models", {})
    if alias_overrides:
        declared_aliases = list_model_aliases(program)
        for alias in alias_overrides.keys() - declared_aliases:
            hint = suggest_name(alias, declared_aliases, "aliases")
            raise UsageError(f"there is no model alias `{alias}` to replace: {hint}")
    if model is None or isinstance(model, str):
        return ModelResolver(ModelSpec(os.environ.get("ENGINE_MODEL") or "local"), model, alias_overrides)
    if not hasattr(model, "stream"):
        raise TypeError("`model` must be a name such as 'openai:gpt-5', or an object with a `stream(request)` method")
    return ModelResolver(ModelSpec(f"{CUSTOM_MODEL_PREFIX}{type(model).__name__}"), None, alias_overrides)
