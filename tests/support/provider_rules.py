"""The request rules of OpenAI's and Anthropic's APIs, which `ModelServer` enforces with HTTP 400.

Each `iter_*_violations` function yields error messages that contain the same keywords as the provider's.
"""

import json
import re
from hashlib import sha256

OPENAI_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
OPENAI_REJECTED_KEYWORDS = {"oneOf", "allOf", "not", "if", "uniqueItems", "contains", "propertyNames", "minProperties"}
ANTHROPIC_REJECTED_KEYWORDS = OPENAI_REJECTED_KEYWORDS - {"allOf"} | {"minLength", "maxLength", "maxItems"}
ANTHROPIC_REJECTED_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
MAX_UNION_COUNT = 16
MAX_CACHE_BREAKPOINTS = 4
_BOUND_SIGNATURE_PREFIX = "bound:"


def find_violation(path, body):
    """Return the error message for the first rule that the request `body` violates, or None."""
    validators = {
        "completions": iter_chat_violations,
        "responses": iter_responses_violations,
        "messages": iter_messages_violations,
    }
    validator = validators.get(path.partition("?")[0].rpartition("/")[2])
    return next(validator(body), None) if validator else None


def compute_signature(body, message_count=None):
    """Return a thinking signature that is valid only after the same system prompt, tools and first messages."""
    prefix = [body.get("system"), body.get("tools"), body["messages"][:message_count]]
    text = json.dumps(prefix).replace(', "cache_control": {"type": "ephemeral"}', "")
    return _BOUND_SIGNATURE_PREFIX + sha256(text.encode()).hexdigest()


def iter_chat_violations(body):
    functions = [tool["function"] for tool in body.get("tools", []) if tool["type"] == "function"]
    if functions and re.match(r"gpt-(5\.[6-9]|[6-9])", body["model"]) and body.get("reasoning_effort") != "none":
        yield (
            f"Function tools with reasoning_effort are not supported for {body['model']} in /v1/chat/completions."
            " To use function tools, use /v1/responses or set reasoning_effort to 'none'."
        )
    yield from _iter_tool_violations(body, functions, "parameters")
    yield from _iter_openai_format_violations(body.get("response_format", {}).get("json_schema", {}))
    if body.get("response_format") == {"type": "json_object"} and "json" not in str(body["messages"]).lower():
        yield "'messages' must contain the word 'json' in some form"
    pending_ids = set()
    for message in body["messages"]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in pending_ids:
                yield "messages with role 'tool' must be a response to a preceding message with 'tool_calls'"
            if isinstance(message["content"], list) and any(part["type"] != "text" for part in message["content"]):
                yield "Only messages with role 'user' can contain parts other than text"
            pending_ids.discard(message["tool_call_id"])
        elif pending_ids:
            yield "An assistant message with 'tool_calls' must be followed by tool messages for each 'tool_call_id'"
        else:
            pending_ids = {call["id"] for call in message.get("tool_calls", [])}


def iter_responses_violations(body):
    for name in sorted(body.keys() & {"messages", "max_tokens", "response_format", "reasoning_effort"}):
        yield f"Unsupported parameter: '{name}'"
    functions = [tool for tool in body.get("tools", []) if tool["type"] == "function"]
    yield from _iter_tool_violations(body, functions, "parameters")
    yield from _iter_openai_format_violations(body.get("text", {}).get("format", {}))
    call_ids, output_ids = (
        {item["call_id"] for item in body["input"] if item.get("type") == item_type}
        for item_type in ("function_call", "function_call_output")
    )
    for call_id in sorted(output_ids - call_ids):
        yield f"No call found for function call output with call_id {call_id}"
    for item in body["input"]:
        if item.get("type") == "reasoning" and not (item.get("encrypted_content") or item.get("content")):
            yield f"Item with id '{item['id']}' not found. Items are not persisted when `store` is set to false"


def iter_messages_violations(body):
    if "max_tokens" not in body:
        yield "max_tokens: Field required"
    for name in ("temperature", "top_p", "top_k"):
        if name in body and "claude" in body["model"]:
            yield f"{name}: Extra inputs are not permitted"
    custom_tools = [tool for tool in body.get("tools", []) if "input_schema" in tool]
    yield from _iter_tool_violations(body, custom_tools, "input_schema")
    if output_format := body.get("output_config", {}).get("format"):
        schema = output_format["schema"]
        for problem in _iter_schema_violations(schema, ANTHROPIC_REJECTED_KEYWORDS, OPENAI_FORMATS | {"uri"}):
            yield f"output_config.format.schema: {problem}"
        union_count = sum("anyOf" in node or type(node.get("type")) is list for node in _iter_subschemas(schema))
        if union_count > MAX_UNION_COUNT:
            yield f"Schemas contains too many parameters with union types ({union_count}, limit: {MAX_UNION_COUNT})"
    blocks = [*body.get("system", []), *(block for message in body["messages"] for block in message["content"])]
    if sum("cache_control" in block for block in blocks) > MAX_CACHE_BREAKPOINTS:
        yield f"A maximum of {MAX_CACHE_BREAKPOINTS} blocks with cache_control may be provided"
    for index in range(len(body["messages"])):
        yield from (f"messages.{index}: {problem}" for problem in _iter_turn_violations(body, index))


def _iter_turn_violations(body, index):
    messages = body["messages"]
    blocks = messages[index]["content"]
    previous_blocks = messages[index - 1]["content"] if index else []
    call_ids = {block["id"] for block in previous_blocks if block["type"] == "tool_use"}
    if call_ids != {block["tool_use_id"] for block in blocks if block["type"] == "tool_result"}:
        yield "each `tool_use` block must have a corresponding `tool_result` block in the next message"
    later_result_ids = {block.get("tool_use_id") for message in messages[index:] for block in message["content"]}
    is_pending = all(block["type"] == "tool_result" for later in messages[index + 1 :] for block in later["content"])
    for block in blocks:
        if block["type"] == "text" and not block["text"].strip():
            yield "text content blocks must contain non-whitespace text"
        if block["type"] == "tool_use" and not (body.get("tools") and re.fullmatch(r"[\w-]+", block["id"], re.ASCII)):
            yield "a `tool_use` block requires `tools`, and an id that matches '^[a-zA-Z0-9_-]+$'"
        if block["type"] == "server_tool_use" and block["id"] not in later_result_ids and not is_pending:
            yield "`server_tool_use` was found without a corresponding result block"
        if "thinking" in block["type"] and "cache_control" in block:
            yield "thinking.cache_control: Extra inputs are not permitted"
        signature = block.get("signature", "")
        if signature.startswith(_BOUND_SIGNATURE_PREFIX) and signature != compute_signature(body, index):
            yield "Invalid `signature` in `thinking` block. The block is bound to a different conversation."


def _iter_tool_violations(body, tools, schema_field):
    if body.get("tools") == []:
        yield "Invalid 'tools': empty array"
    if len({tool["name"] for tool in tools}) < len(tools):
        yield "tools: Tool names must be unique"
    for index, tool in enumerate(tools):
        if not re.fullmatch(r"[\w-]{1,64}", tool["name"], re.ASCII):
            yield f"tools.{index}.name: String should match pattern '^[a-zA-Z0-9_-]{{1,64}}$'"
        schema = tool[schema_field]
        if schema.get("type") != "object" or schema.keys() & {"oneOf", "allOf", "anyOf"}:
            yield f"tools.{index}: {schema_field} must be an object, without oneOf, allOf, or anyOf at the top level"


def _iter_openai_format_violations(response_format):
    if not response_format.get("strict"):
        return
    schema = response_format["schema"]
    problems = list(_iter_schema_violations(schema, OPENAI_REJECTED_KEYWORDS, OPENAI_FORMATS))
    for node in _iter_subschemas(schema):
        if node.get("properties", {}).keys() != set(node.get("required", [])):
            problems.append("'required' must include every key in properties")
        if "$ref" in node and len(node) > 1:
            problems.append("$ref cannot have sibling keywords")
    yield from (f"Invalid schema for response_format '{response_format['name']}': {problem}" for problem in problems)


def _iter_schema_violations(schema, rejected_keywords, formats):
    for node in _iter_subschemas(schema):
        yield from (f"'{keyword}' is not permitted" for keyword in sorted(node.keys() & rejected_keywords))
        if "format" in node and node["format"] not in formats:
            yield f"'{node['format']}' is not a valid format"
        if "properties" in node and node.get("additionalProperties") is not False:
            yield "'additionalProperties' must be false"


def _iter_subschemas(schema):
    yield schema
    children = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values(), *schema.get("anyOf", [])]
    for child in children + ([schema["items"]] if "items" in schema else []):
        yield from _iter_subschemas(child)
