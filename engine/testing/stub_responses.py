"""Conversion of one `assuming` value into the response of a model, a user or a tool."""

from msgspec import Struct

from engine.language.diagnostics import Position, find_closest_match, suggest_name
from engine.language.errors import ERROR_KINDS, EngineError, ErrorKind
from engine.language.validation import Schema, SchemaValidator, ValidationError, get_schema_types
from engine.language.values import Json, format_preview, to_json
from engine.runtime.agent.output_parser import TEXT_OUTPUT_VALIDATOR
from engine.runtime.agent.tool_protocols import NativeProtocol
from engine.runtime.effects import CallModel, EffectLocation, ReceiveSignal, ToolInvocation
from engine.runtime.model import Done, Message, ToolCall, Usage
from engine.runtime.signals import validate_payload
from engine.runtime.tool import Tool
from engine.testing.errors import TestFailureError

SPECIAL_KEYS = ("$call", "$error", "$text", "$timeout", "$usage")
_CALL_VALIDATOR = SchemaValidator(
    {
        "type": "object",
        "properties": {"tool": {"type": "string"}, "with": {"type": "object", "default": {}}},
        "required": ["tool"],
        "additionalProperties": False,
    }
)
_USAGE_VALIDATOR = SchemaValidator(
    {
        "type": "object",
        "properties": {"tokens": {"type": "integer", "minimum": 0}, "cost": {"type": "number", "minimum": 0}},
        "additionalProperties": False,
    }
)
_ERROR_VALIDATOR = SchemaValidator(
    {
        "type": ["object", "string"],
        "properties": {"kind": {"enum": list(ERROR_KINDS)}, "message": {"type": "string"}},
        "additionalProperties": False,
    }
)
_EMPTY_VALUES: frozendict[str, Json] = frozendict(string="", integer=0, number=0, boolean=False, array=[], null=None)


class StubResponse(Struct, frozen=True):
    """One response of the stub `name`.

    Each `to_*` method raises `TestFailureError` if `value` is not a valid response of that kind.
    """

    name: str
    value: Json
    position: Position

    @property
    def is_error(self) -> bool:
        return self._get_special_value("$error") is not None

    @property
    def expires_deadline(self) -> bool:
        """Whether the value is `{$timeout: true}`."""
        return self._get_special_value("$timeout") is True and len(self.value) == 1

    @property
    def is_timeout_error(self) -> bool:
        spec = self._get_special_value("$error")
        return isinstance(spec, dict) and spec.get("kind") == "timeout"

    def to_signal_payload(self, effect: ReceiveSignal) -> Json:
        """Return the output of the `wait` step that requested `effect`."""
        self._reject_model_only_keys("a signal")
        if self.is_error:
            message = f"`{self.name}` waits for a signal, which can only time out; write `{{$timeout: true}}`"
            raise TestFailureError(self.position, message)
        try:
            return validate_payload(self._get_payload(), effect.returns, effect.ignore_unknown_fields)
        except ValidationError as error:
            raise self._create_invalid_response_error(error) from None

    def to_model_response(self, effect: CallModel) -> Done:
        """Charge the call to the budget and return the model's response. Raises `EngineError` for `$error`."""
        tracker = effect.location.budget_tracker
        tracker.count_model_call()
        usage = self._parse_usage()
        tracker.add_usage(usage)
        self.raise_if_error("model")
        return Done(self._build_message(effect.protocol, len(effect.request.messages)), usage)

    def to_tool_output(self, location: EffectLocation, invocation: ToolInvocation) -> Json:
        """Charge `$usage` to the budget and return the callee's output.

        Raises `EngineError` for `$error`, and for an output that the tool treats as a failure, such as an exit code.
        """
        location.budget_tracker.add_usage(self._parse_usage())
        self.raise_if_error("tool")
        callee = invocation.callee
        output = self._build_tool_output(callee.outputs)
        if isinstance(callee, Tool) and callee.metadata.validate_output:
            callee.metadata.validate_output(invocation.arguments, output)
        return output

    def to_user_response(self, returns: SchemaValidator | None) -> Json:
        """Return the output of an `ask_person` step that declares `returns`."""
        self._reject_model_only_keys("a user prompt")
        return (returns or TEXT_OUTPUT_VALIDATOR).validate_and_prune(self._parse_ask_output(returns))

    def raise_if_error(self, default_kind: ErrorKind) -> None:
        """Raise the `EngineError` that `$error` describes, if there is one."""
        if (spec := self._get_special_value("$error")) is not None:
            error: Json = {"message": spec} if isinstance(spec, str) else self._validate_value(_ERROR_VALIDATOR, spec)
            raise EngineError(error.get("kind", default_kind), error.get("message", "assumed to fail"))

    def _parse_usage(self) -> Usage:
        usage = self._validate_value(_USAGE_VALIDATOR, self._get_special_value("$usage") or {})
        return Usage(input_tokens=0, output_tokens=usage.get("tokens", 0), cost=usage.get("cost", 0))

    def _build_message(self, protocol: NativeProtocol, turn_index: int) -> Message:
        if (raw_text := self._get_special_value("$text")) is not None:
            return Message("assistant", raw_text if isinstance(raw_text, str) else to_json(raw_text))
        if (spec := self._get_special_value("$call")) is not None:
            specs = spec if isinstance(spec, list) else [spec]
            calls = [self._validate_value(_CALL_VALIDATOR, call) for call in specs]
            tool_calls = tuple(
                ToolCall(f"call_{turn_index}_{index}", call["tool"], call["with"]) for index, call in enumerate(calls)
            )
            return Message("assistant", tool_calls=tool_calls)
        output = self._parse_ask_output(protocol.returns)
        return Message("assistant", protocol.format_answer(output if protocol.returns else output["text"]))

    def _parse_ask_output(self, returns: SchemaValidator | None) -> Json:
        output = {"text": self.value} if returns is None and isinstance(self.value, str) else self._get_payload()
        validator = returns or TEXT_OUTPUT_VALIDATOR
        self._validate_value(validator, output)
        # A real model may return extra fields, but one that resembles an omitted field is a typo in the test.
        omitted_fields = validator.properties.keys() - output.keys()
        self._reject_unknown_fields([key for key in output if find_closest_match(key, omitted_fields)], validator)
        return output

    def _build_tool_output(self, validator: SchemaValidator | None) -> Json:
        self._reject_model_only_keys("a tool")
        output = self._get_payload()
        if validator is None:
            return output
        if isinstance(output, dict) and validator.properties:
            self._reject_unknown_fields(list(output), validator)
            output = build_empty_value(validator.schema) | output
        return self._validate_value(validator, output)

    def _get_special_value(self, key: str) -> Json:
        return self.value.get(key) if isinstance(self.value, dict) else None

    def _get_payload(self) -> Json:
        """Return `value` without `$usage`, rejecting a misspelled special key."""
        if not isinstance(self.value, dict):
            return self.value
        if "$timeout" in self.value:
            message = "write `{$timeout: true}`, and only for a `wait`, `ask_person` or `approve` that has a `timeout`"
            raise TestFailureError(self.position, f"`{self.name}` cannot expire this way; {message}")
        for key in self.value:
            if key.startswith("$") and key not in SPECIAL_KEYS and (closest := find_closest_match(key, SPECIAL_KEYS)):
                raise TestFailureError(self.position, f"`{key}` is not a special key; did you mean `{closest}`?")
        return {key: value for key, value in self.value.items() if key != "$usage"}

    def _reject_model_only_keys(self, target_description: str) -> None:
        for key in ("$text", "$call"):
            if self._get_special_value(key) is not None:
                message = f"`{key}` is only valid in a model response, and `{self.name}` is {target_description}"
                raise TestFailureError(self.position, message)

    def _reject_unknown_fields(self, keys: list[str], validator: SchemaValidator) -> None:
        for key in keys:
            if key not in validator.properties:
                hint = suggest_name(key, validator.properties, "fields")
                message = f"the stub response for `{self.name}` has an unknown field `{key}`: {hint}"
                raise TestFailureError(self.position, message)

    def _validate_value(self, validator: SchemaValidator, value: Json) -> Json:
        try:
            return validator.validate(value)
        except ValidationError as error:
            raise self._create_invalid_response_error(error) from None

    def _create_invalid_response_error(self, error: ValidationError) -> TestFailureError:
        message = f"the stub response for `{self.name}` is invalid: {error}"
        return TestFailureError(self.position, message, format_preview(self.value, 300))


def build_empty_value(schema: Schema) -> Json:
    """Return a minimal value for `schema`, used for the tool outputs that a stub omits."""
    for keyword in ("examples", "enum"):
        if schema.get(keyword):
            return schema[keyword][0]
    for keyword in ("const", "default", "minimum"):
        if keyword in schema:
            return schema[keyword]
    if "anyOf" in schema:
        return build_empty_value(schema["anyOf"][-1])
    type_name = next(iter(get_schema_types(schema)), "null")
    if type_name == "object":
        properties = schema.get("properties", {})
        return {name: build_empty_value(properties.get(name, {})) for name in schema.get("required", ())}
    return _EMPTY_VALUES[type_name]
