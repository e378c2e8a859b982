"""An in-process llama.cpp server on a loopback port, protected by a random API key."""

import asyncio
import atexit
import os
import re
import threading
from concurrent.futures import Future
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
lazy import xllamacpp  # type: ignore[import-untyped]

from engine.language.errors import UsageError, format_install_hint
from engine.language.nodes import ModelSpec
from engine.models.endpoints import ModelEndpoint
from engine.models.profiles import LOCAL_PROFILE
from engine.runtime.events import Notice
from engine.runtime.model import ModelRequest
lazy from engine.models.local.download import fetch_weights

_DEFAULT_REPOSITORY = "HuggingFaceTB/SmolLM3-3B"
_REQUIRED_MODULES = ("xllamacpp", "huggingface_hub", "gguf")
_HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)(/(\w[\w.-]*/)*\w[\w.-]*\.gguf|:\w+)?")
_MIN_CONTEXT_TOKENS = 8192
_DEFAULT_MAX_TOKENS = 1024


class _LlamaServer(Struct, frozen=True):
    url: str
    api_key: str


_servers: dict[tuple[Path | str, int], Future[_LlamaServer]] = {}  # by source of the weights and context size
_instances: list[Any] = []  # the only references to the native servers, so that clearing it stops them
_notice_lock = threading.Lock()  # acquired once per process, and never released


def is_local(spec: ModelSpec) -> bool:
    """Return whether `spec` selects the embedded model."""
    return (spec.name or "").partition(":")[0] == "local"


def validate_model(spec: ModelSpec) -> None:
    """Raise `UsageError` if the `local` extra is not installed, or if `spec` does not identify any weights."""
    if not all(map(find_spec, _REQUIRED_MODULES)):
        raise UsageError(
            f"the embedded model, `local`, is not installed. Either {format_install_hint('local')},"
            " or select a hosted model, as in `--model openai:gpt-5-mini` or with ENGINE_MODEL"
        )
    _resolve_source(spec)


def reject_attachments(request: ModelRequest) -> None:
    """Raise `UsageError` if any message of `request` has an attachment other than a tool's image."""
    attachments = (attachment for message in request.messages for attachment in message.attachments)
    if names := [attachment.name for attachment in attachments if not attachment.from_tool]:
        raise UsageError(
            f"`{request.model.name}` supports only text, but the request has the attachment {names[0]}:"
            " select another model with --model"
        )


def get_small_model_notice_once(spec: ModelSpec) -> Notice | None:
    """Return a warning once per process if `spec` is a SmolLM model. Other weights may be large, and get none."""
    source = _resolve_source(spec)
    if not (isinstance(source, str) and "SmolLM" in source and _notice_lock.acquire(blocking=False)):
        return None
    name = source.partition(":")[0].split("/")[1]
    return Notice(f"{name} is a small model and is often wrong; select another with --model or ENGINE_MODEL")


def apply_defaults(spec: ModelSpec) -> ModelSpec:
    """Default `temperature` to 0 and bound `max_tokens`: a small model does best unsampled, and may never stop."""
    return replace(spec, temperature=spec.temperature or 0, max_tokens=spec.max_tokens or _DEFAULT_MAX_TOKENS)


async def ensure_server(spec: ModelSpec) -> ModelEndpoint:
    """Return the endpoint of the server for `spec`, which starts on first use and runs until the process exits.

    Raises `UsageError` if the weights cannot be downloaded or loaded.
    """
    cache_key = (_resolve_source(spec), max(spec.context_limit or 0, _MIN_CONTEXT_TOKENS))
    if (future := _servers.get(cache_key)) is None:
        validate_model(spec)
        new_future: Future[_LlamaServer] = Future()
        new_future.set_running_or_notify_cancel()  # so that cancelling one run does not cancel the load for the others
        if (future := _servers.setdefault(cache_key, new_future)) is new_future:
            # A daemon thread, so that Ctrl-C does not wait for a download.
            threading.Thread(target=_load_model, args=cache_key, daemon=True).start()
    server = await asyncio.wrap_future(future)
    return ModelEndpoint(spec.name or "", "local", LOCAL_PROFILE, "chat", server.url, server.api_key)


def _resolve_source(spec: ModelSpec) -> Path | str:
    """Return the path of a GGUF file, or a Hugging Face name of the form `ORG/REPO[/FILE.gguf|:QUANTIZATION]`."""
    source = (spec.name or "").partition(":")[2] or _DEFAULT_REPOSITORY
    path = Path(os.path.expanduser(source))  # noqa: PTH111  (pathlib's raises on an unknown user)
    if source.endswith(".gguf") and os.path.isfile(path):  # noqa: PTH113  (pathlib's raises on an overlong name)
        return path.resolve()
    if _HUB_NAME_PATTERN.fullmatch(source):
        return source
    if source.endswith(".gguf"):
        raise UsageError(f"cannot find the weights of `{spec.name}`: {path.absolute()} does not exist")
    raise UsageError(f"invalid model name `{spec.name}`: expected `local:PATH.gguf` or `local:ORG/REPO[/FILE.gguf]`")


def _load_model(source: Path | str, context_tokens: int) -> None:
    cache_key = (source, context_tokens)
    try:
        weights_path = source if isinstance(source, Path) else fetch_weights(source)
        _servers[cache_key].set_result(_start_server(weights_path, context_tokens))
    except UsageError as error:
        _servers.pop(cache_key).set_exception(error)
    except Exception as error:  # every error must reach the runs that await the future
        reason = str(error).strip().partition("\n")[0]
        _servers.pop(cache_key).set_exception(UsageError(f"cannot load the model {source}: {reason}"))


def _start_server(weights_path: Path, context_tokens: int) -> _LlamaServer:
    api_key = os.urandom(24).hex()
    params = xllamacpp.CommonParams()
    params.model.path = str(weights_path)
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.api_keys = [api_key]
    params.ui = params.endpoint_slots = params.warmup = False
    params.verbosity = -1
    params.n_ctx = context_tokens
    params.n_batch = params.n_ubatch = 64  # cancellation takes effect between batches
    params.cache_ram_mib = 1024  # the prompt cache, for steps whose requests alternate
    params.default_template_kwargs = {"enable_thinking": "false"}  # on a CPU, thinking takes minutes per answer
    try:
        _instances.append(instance := xllamacpp.Server(params))
    except RuntimeError:  # its message gives no reason
        raise UsageError(
            f"cannot load the model {weights_path}: check that it is a complete GGUF file and fits in memory"
        ) from None
    # The library's static destructors would otherwise free memory that a cancelled request is still computing with.
    atexit.register(_instances.clear)
    return _LlamaServer(f"{instance.listening_address}/v1", api_key)
