"""The variable `calls` of a test's assertions and of an eval's scores."""

from collections.abc import Iterable

from engine.language.validation import ValidationError
from engine.language.values import Json
from engine.runtime.agent.compaction import format_transcript
from engine.runtime.agent.tool_protocols import NativeProtocol
from engine.runtime.effects import CallModel
from engine.runtime.model import Message


class CallLog:
    """A run's calls by name. Each of `names` has a list, even if it is never called."""

    def __init__(self, names: Iterable[str]) -> None:
        self.calls: dict[str, list[dict[str, Json]]] = {name: [] for name in sorted(names)}

    def add_call(self, names: Iterable[str], fields: dict[str, Json]) -> dict[str, Json]:
        """Add a record with `fields` under each of `names`, and return it, so that its `output` can be set."""
        record = dict.fromkeys(("prompt", "system", "model", "with", "output")) | fields
        for name in names:
            self.calls.setdefault(name, []).append(record)
        return record


def describe_model_request(effect: CallModel) -> dict[str, Json]:
    """Return the fields of the record of a model call."""
    request = effect.request
    prompt = format_transcript(request.messages, include_roles=False)
    return {"prompt": prompt, "system": request.system, "model": request.model.name}


def try_parse_output(message: Message, protocol: NativeProtocol) -> Json:
    """Return the step output in `message`, or None if it has tool calls or is invalid."""
    try:
        return None if protocol.parse_tool_calls(message, "").tool_calls else protocol.parse_output(message)
    except ValidationError:
        return None
