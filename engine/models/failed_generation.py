"""Conversion of output that a provider validated and rejected into a response that the agent loop can correct."""

import os
import re

from engine.models import prices
from engine.models.endpoints import ModelEndpoint
from engine.models.errors import FailedGenerationError, sanitize_server_message
from engine.models.tool_names import sanitize_tool_name
from engine.runtime.model import CHARACTERS_PER_TOKEN, Done, Message, ModelRequest, ToolCall, Usage

# The name is in the server's message, or in the output, whose syntax depends on the model's chat template.
_TOOL_NAME_PATTERN = re.compile(
    r"""(?:for tool |call tool '|<function=|functions\.|"name": ?")([A-Za-z0-9_-]{1,64})""",
)


def convert_failed_generation(endpoint: ModelEndpoint, request: ModelRequest, error: FailedGenerationError) -> Done:
    """Return the output in `error` as an answer to validate, or as a tool call that fails without running."""
    estimated_usage = Usage(request.estimate_tokens(), len(error.output) // CHARACTERS_PER_TOKEN)  # none is reported
    usage = prices.add_cost(endpoint, estimated_usage, {})
    if not error.is_tool_call:
        return Done(Message("assistant", error.output, origin=endpoint.name), usage)
    match = _TOOL_NAME_PATTERN.search(f"{error.server_message}\n{error.output}")
    name = match[1] if match else "unknown"
    name = next((tool.name for tool in request.tools if sanitize_tool_name(tool.name) == name), name)
    reason = sanitize_server_message(error.server_message, endpoint)
    call = ToolCall(f"call_{os.urandom(8).hex()}", name, {}, malformed=error.output, provider_error=reason)
    return Done(Message("assistant", tool_calls=(call,), origin=endpoint.name), usage)
