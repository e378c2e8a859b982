"""The three protocols for offering tools to a model. Each converts to and from one common history format."""

import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace

from engine.language.nodes import ModelSpec, ToolProtocol
from engine.language.validation import Schema, SchemaValidator, ValidationError, get_non_null_types
from engine.language.values import Json, to_json, to_text
from engine.runtime.agent import prompts
from engine.runtime.agent.output_parser import extract_json_objects, parse_output
from engine.runtime.inputs import parse_typed_text
from engine.runtime.model import Message, ModelRequest, ToolCall, ToolSpec

_MARKER = re.compile(
    r"^[ \t*#]*(?:(thought|action input|action|observation|final answer|answer)\**[ \t]*:(?:\*\*)?|(?-i:PAUSE)\W*?$)",
    re.IGNORECASE | re.MULTILINE,
)
_ACTION = re.compile(r"[\s`*\"']*([^\s`*\"':(]*)[`*\"']*[ \t]*(?::|\(\))?(.*)", re.DOTALL)
_NO_ACTION_NAMES = ("", "none", "n/a")
_JSON_OPENERS = ("{", "```")
# Numbers are allowed because a model that is forced to quote a numeric answer generates garbage.
_TEXT_ANSWER_SCHEMA: Schema = {"type": ["string", "number"]}


class NativeProtocol(Struct, frozen=True):
    """The provider's own tool calling, or a plain request if `tools` is empty. The base class of all protocols."""

    tools: Sequence[ToolSpec]
    returns: SchemaValidator | None
    name: ClassVar[ToolProtocol] = "native"

    def build_request(
        self, model: ModelSpec, system: str | None, history: Sequence[Message], offer_tools: bool
    ) -> ModelRequest:
        """Return the request for the next turn. If `offer_tools` is false, it asks only for the answer."""
        schema = self.returns.schema if self.returns else None
        return ModelRequest(model, system, history, self.tools if offer_tools else (), schema)

    def parse_tool_calls(self, reply: Message, call_id: str) -> Message:
        """Return `reply` with `tool_calls` set. A call that is parsed from its text gets the id `call_id`."""
        return reply

    def parse_output(self, reply: Message) -> Json:
        """Return the step's output from a `reply` without tool calls. Raises `ValidationError` if it is invalid."""
        return parse_output(reply.text, self.returns)

    def format_answer(self, answer: Json) -> str:
        """Return the text with which a model would give `answer`, which is a string or a `returns` object."""
        return to_text(answer)


class _PromptedProtocol(NativeProtocol, frozen=True):
    """A protocol that describes tools in the system prompt, and sends calls and results as message text."""

    @property
    def _example_answer(self) -> Json:
        return prompts.EXAMPLE_OBJECT if self.returns else prompts.EXAMPLE_TEXT

    def _format_call(self, call: ToolCall) -> str:
        raise NotImplementedError

    def _build_system_prompt(self, system: str | None, template: str, **fields: str) -> str:
        signatures = "\n".join(f"- {_format_signature(tool)}" for tool in self.tools)
        return "\n\n".join(filter(None, (system, template.format(tools=signatures, **fields))))

    def _convert_history(self, history: Sequence[Message]) -> list[Message]:
        return [
            self._convert_to_text(message) if message.tool_calls or message.call_id else message for message in history
        ]

    def _convert_to_text(self, message: Message) -> Message:
        if message.role == "tool":
            return Message("user", prompts.OBSERVATION.format(result=message.text), attachments=message.attachments)
        text_message = replace(message, tool_calls=())
        if len(message.tool_calls) == 1 and self.parse_tool_calls(text_message, "").tool_calls:
            return text_message  # its text already states the call in this protocol
        return Message("assistant", "\n".join(map(self._format_call, message.tool_calls)))


class JsonProtocol(_PromptedProtocol, frozen=True):
    """Each turn is a schema-constrained choice of one tool, which small models can follow.

    The final answer is also a tool call, because small models copy the format of their previous turn.
    """

    name: ClassVar[ToolProtocol] = "json"

    def build_request(
        self, model: ModelSpec, system: str | None, history: Sequence[Message], offer_tools: bool
    ) -> ModelRequest:
        answer_schema = self.returns.schema if self.returns else _TEXT_ANSWER_SCHEMA
        parameter_schemas = {tool.name: tool.parameters for tool in self.tools if offer_tools}
        parameter_schemas[self._answer_tool_name] = _build_object_schema(answer=answer_schema)
        call_schemas = [
            _build_object_schema(tool={"const": name}, arguments=parameters)
            for name, parameters in parameter_schemas.items()
        ]
        # Providers require an object at the root, so the `anyOf` is nested under `action`.
        schema = _hoist_definitions(
            _build_object_schema(action={"anyOf": call_schemas}), [answer_schema, *parameter_schemas.values()]
        )
        system = self._build_system_prompt(
            system,
            prompts.JSON_PROTOCOL,
            answer_tool=self._answer_tool_name,
            answer_type="object" if self.returns else "string",
            example=to_json(self._example_answer),
        )
        return ModelRequest(model, system, self._convert_history(history), (), schema)

    def parse_tool_calls(self, reply: Message, call_id: str) -> Message:
        action = {} if reply.tool_calls else self._find_action(reply.text)
        if not isinstance(name := action.get("tool"), str):
            return reply
        arguments = action.get("arguments") or {}
        if type(arguments) is dict:
            call = ToolCall(call_id, name, arguments)
        else:
            call = ToolCall(call_id, name, {}, malformed=to_text(arguments))
        return replace(reply, tool_calls=(call,))

    def parse_output(self, reply: Message) -> Json:
        action = self._find_action(reply.text)
        if "answer" in action and (self.returns is None or isinstance(action["answer"], dict)):
            return parse_output(to_text(action["answer"]), self.returns)
        if self.returns is None and reply.text.lstrip().startswith(_JSON_OPENERS):
            raise ValidationError(['the reply must be valid JSON, with a "tool" and its "arguments" under "action"'])
        return super().parse_output(reply)

    def format_answer(self, answer: Json) -> str:
        return self._format_call(ToolCall("", self._answer_tool_name, {"answer": answer}))

    @property
    def _answer_tool_name(self) -> str:
        name = "final_answer"
        while any(tool.name == name for tool in self.tools):
            name += "_"
        return name

    def _format_call(self, call: ToolCall) -> str:
        return to_json({"action": {"tool": call.name, "arguments": call.arguments}})

    def _find_action(self, text: str) -> dict[str, Json]:
        """Return the first call in `text` as `{tool, arguments}`, a final answer as `{answer}`, or else `{}`.

        The `action` wrapper is optional, because some servers do not enforce the schema.
        """
        for candidate in extract_json_objects(text):
            is_wrapped = isinstance(candidate.get("action"), dict)
            action: dict[str, Json] = candidate["action"] if is_wrapped else candidate
            if action.get("tool") == self._answer_tool_name:
                arguments = action.get("arguments")
                if isinstance(arguments, dict) and arguments.keys() == {"answer"}:
                    return arguments
                return {"answer": arguments or None}
            if is_wrapped or candidate.keys() in ({"tool", "arguments"}, {"answer"}):
                return action
        return {}


class TextProtocol(_PromptedProtocol, frozen=True):
    """Thought, Action and Observation lines, with the argument after `Action Input:` or on the `Action:` line."""

    name: ClassVar[ToolProtocol] = "text"

    def build_request(
        self, model: ModelSpec, system: str | None, history: Sequence[Message], offer_tools: bool
    ) -> ModelRequest:
        if self.returns:
            answer_description = prompts.TEXT_JSON_ANSWER.format(schema=to_json(self.returns.schema))
        else:
            answer_description = prompts.TEXT_ANSWER
        system = self._build_system_prompt(
            system, prompts.TEXT_PROTOCOL, answer=answer_description, example=to_text(self._example_answer)
        )
        return ModelRequest(model, system, self._convert_history(history))

    def parse_tool_calls(self, reply: Message, call_id: str) -> Message:
        if reply.tool_calls:
            return reply
        text = reply.text if reply.text.strip() else reply.reasoning
        sections = _split_sections(text)
        for section, next_section in zip_longest(sections, sections[1:]):
            if section.marker.endswith("answer"):
                break
            action = _ACTION.fullmatch(text[section.start : section.end])
            if section.marker != "action" or not action or action[1].lower() in _NO_ACTION_NAMES:
                continue
            if next_section and next_section.marker == "action input":
                argument = text[next_section.start : next_section.end].strip()
                call_end = next_section.end
            else:
                argument = _parse_inline_argument(action[2])
                call_end = section.end
            call = self._build_call(call_id, action[1], argument)
            return replace(reply, text=text[:call_end].strip(), tool_calls=(call,))
        return reply

    def parse_output(self, reply: Message) -> Json:
        sections = _split_sections(reply.text)
        answer_start = next((section.start for section in sections if section.marker.endswith("answer")), 0)
        if sections and not answer_start and not self.returns:
            reason = "the reply needs a line that starts with `Action:` and a tool, or with `Final Answer:`"
            raise ValidationError([reason])
        return parse_output(reply.text[answer_start:].strip(), self.returns)

    def format_answer(self, answer: Json) -> str:
        return f"Final Answer: {to_text(answer)}"

    def _format_call(self, call: ToolCall) -> str:
        return f"Action: {call.name}\nAction Input: {to_json(call.arguments)}"

    def _build_call(self, call_id: str, name: str, argument: str) -> ToolCall:
        """Return the call of the tool `name`. `argument` is a JSON object, or the value of the tool's only input."""
        if argument.lstrip("(").startswith(_JSON_OPENERS):
            objects = extract_json_objects(argument)
            return ToolCall(call_id, name, objects[0]) if objects else ToolCall(call_id, name, {}, malformed=argument)
        parameters = SchemaValidator(next((tool.parameters for tool in self.tools if tool.name == name), {}))
        if not argument or not parameters.properties:
            return ToolCall(call_id, name, {})
        input_names = parameters.required or list(parameters.properties)
        if len(input_names) != 1:
            return ToolCall(call_id, name, {}, malformed=argument)
        input_name = input_names[0]
        argument = re.sub(rf"^{re.escape(input_name)}\s*[:=]\s*", "", argument)  # copied from the tool's signature
        unquoted = argument[1:-1] if re.fullmatch(r"([\"'`])[^\"'`]*\1", argument) else argument
        value = parse_typed_text(unquoted, parameters.properties.get(input_name, {}))
        return ToolCall(call_id, name, {input_name: value})


TOOL_PROTOCOLS: Mapping[ToolProtocol, type[NativeProtocol]] = frozendict(
    {protocol.name: protocol for protocol in (NativeProtocol, JsonProtocol, TextProtocol)}
)


def get_default_protocol(model: ModelSpec) -> ToolProtocol:
    """Return the protocol for a step that sets none: `json` for the embedded model, and `native` for all others."""
    provider = (model.name or "").partition(":")[0]
    return "json" if provider == "local" else "native"


class _TextSection(Struct, frozen=True):
    """A lowercased marker of the text protocol, and the span of the text that follows it."""

    marker: str
    start: int
    end: int


def _split_sections(text: str) -> list[_TextSection]:
    matches = list(_MARKER.finditer(text))
    ends = [*(match.start() for match in matches[1:]), len(text)]
    return [
        _TextSection((match[1] or "pause").lower(), match.end(), end) for match, end in zip(matches, ends, strict=False)
    ]


def _parse_inline_argument(text: str) -> str:
    """Return the argument in the `text` after a tool's name. JSON can span lines; a bare value ends with its line."""
    if text.strip().lstrip("(").startswith(_JSON_OPENERS):
        return text.strip()
    line = text.partition("\n")[0].strip()
    return line[1:-1].strip() if text.startswith("(") and line.endswith(")") else line


def _build_object_schema(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _hoist_definitions(schema: Schema, subschemas: list[Schema]) -> Schema:
    """Copy the `$defs` of `subschemas` to the root `schema`, against which every `$ref` is resolved."""
    definitions = {name: value for subschema in subschemas for name, value in subschema.get("$defs", {}).items()}
    return schema | {"$defs": definitions} if definitions else schema


def _format_signature(tool: ToolSpec) -> str:
    validator = SchemaValidator(tool.parameters)
    parameters = (
        _format_parameter(name, schema, name in validator.required) for name, schema in validator.properties.items()
    )
    description = f": {tool.description}" if tool.description else ""
    return f"{tool.name}({', '.join(parameters)}){description}"


def _format_parameter(name: str, schema: Schema | bool, required: bool) -> str:
    schema = schema if isinstance(schema, dict) else {}
    constraints = {key: value for key, value in schema.items() if key not in ("description", "default", "title")}
    if not constraints:
        type_text = "any"
    elif constraints.keys() == {"type"}:
        type_text = " or ".join(get_non_null_types(constraints))
    else:
        type_text = to_json(constraints)
    description = f" [{schema['description']}]" if "description" in schema else ""
    return f"{name}{'' if required else '?'}: {type_text}{description}"
