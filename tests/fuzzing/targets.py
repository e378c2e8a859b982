"""The fuzz targets. Each accepts arbitrary bytes, and raises only if it finds a bug in the engine."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import msgspec

from engine.analysis.worst_case import compute_worst_case
from engine.execution.loader import link_and_check
from engine.language.errors import EngineError
from engine.language.expressions import FILTERS, METHODS, TESTS
from engine.language.nodes import ModelSpec
from engine.language.sources import SourceCache
from engine.language.validation import SchemaValidator, ValidationError
from engine.language.values import to_json
from engine.models.endpoints import ModelEndpoint
from engine.models.errors import ProviderError
from engine.models.profiles import PROFILES
from engine.models.transport import SseDecoder
from engine.models.wire_formats import WIRE_FORMATS
from engine.runtime.agent.tool_protocols import TOOL_PROTOCOLS
from engine.runtime.model import Done, Error, Message, ModelRequest, ToolSpec
from engine.tools import references
from engine.tools.references import UnresolvedToolError
from support import expressions, model_server, wire_formats

PROJECT_ROOT = Path(__file__).parents[2]
MODEL = ModelSpec("ollama:test")
INPUT = {"s": "a b, é", "n": 3, "x": -1.5, "l": [3, 1, 2], "o": {"a": 1, "b": None}, "r": [{"a": 1}, {"a": "b"}]}
OUTPUT_VALIDATOR = SchemaValidator({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]})
TOOLS = [ToolSpec("f", "", OUTPUT_VALIDATOR.schema), ToolSpec("g", "", {"properties": {"a": {}, "b": {}}})]


class FuzzTarget(NamedTuple):
    test_input: Callable[[bytes], None]
    seeds: list[bytes]


def assert_json_round_trip(value):
    """Assert that `value` would be read back from the ledger unchanged."""
    assert msgspec.json.decode(to_json(value)) == value


def fuzz_loader(data):
    path = Path("fuzzed.yaml").resolve()
    sources = SourceCache()
    sources.texts[path] = data.decode(errors="replace")
    with mock.patch.object(
        references, "_import_module", partial(_import_standard_tools_only, references._import_module)
    ):
        linked, report = link_and_check(path, sources)
    assert linked or report.has_errors
    for diagnostic in report.diagnostics:
        assert (
            diagnostic.position.line >= 1
            and diagnostic.position.column >= 1
            and f"{diagnostic}{diagnostic.hint}".encode()
        )
    if not report.has_errors:
        compute_worst_case(linked.program)


def _import_standard_tools_only(import_module, module_name, *arguments):
    """Reject other modules: `check` imports those that a machine names, and a fuzzed name could be any program."""
    if not module_name.startswith("engine.stdlib_tools."):
        raise UnresolvedToolError("not imported", "while fuzzing")
    return import_module(module_name, *arguments)


def fuzz_expression(data):
    template, diagnostics = expressions.parse_template(data.decode(errors="replace"), {"a.md": "{{ input.n }}"})
    variables = {"input": json.loads(json.dumps(INPUT)), "steps": {"a": {"b": 1}}, "loop": {"n": 1}}
    try:
        assert_json_round_trip(None if diagnostics else template.evaluate(variables))
    except EngineError as error:
        assert error.kind == "expression" and error.message.encode()
    assert variables["input"] == INPUT


def fuzz_stream(api, data):
    """Assert that the response does not depend on chunk boundaries, and that it can be resent as history."""
    endpoint = ModelEndpoint(MODEL.name, "test", PROFILES["ollama"], api, "http://unused.invalid")
    unchunked, chunked = (_read_stream(endpoint, data, chunk_size) for chunk_size in (len(data) + 1, 61))
    assert type(unchunked) is type(chunked)
    if isinstance(unchunked, Done):
        assert (unchunked.message.text, unchunked.message.reasoning) == (
            chunked.message.text,
            chunked.message.reasoning,
        )
        stored = msgspec.json.decode(to_json(unchunked), type=Done).message
        results = [Message("tool", "ok", call_id=call.id) for call in stored.tool_calls]
        request = ModelRequest(MODEL, None, [Message("user", "Hi"), stored, *results], TOOLS)
        with suppress(ProviderError):
            WIRE_FORMATS[api].request_builder(endpoint, request, set()).build_body()


def _read_stream(endpoint, data, chunk_size):
    decoder = SseDecoder()
    parser = WIRE_FORMATS[endpoint.api].response_parser(endpoint, ModelRequest(MODEL, None, [], TOOLS))
    try:
        for start in range(0, len(data) + chunk_size, chunk_size):
            parser.parse_events(
                decoder.feed(data[start : start + chunk_size]) if start < len(data) else decoder.finish()
            )
            parser.raise_pending_error()
        return parser.finish()[-1]
    except ProviderError as error:
        assert error.format_message(endpoint).isprintable()
        return Error(error.category)


def fuzz_tool_protocol(data):
    for protocol_class in TOOL_PROTOCOLS.values():
        for protocol in (protocol_class(TOOLS, None), protocol_class(TOOLS, OUTPUT_VALIDATOR)):
            reply = protocol.parse_tool_calls(Message("assistant", data.decode(errors="replace")), "call_1")
            assert_json_round_trip([[call.name, call.arguments, call.malformed] for call in reply.tool_calls])
            protocol.build_request(MODEL, None, [reply], True)
            with suppress(ValidationError):
                assert_json_round_trip(None if reply.tool_calls else protocol.parse_output(reply))


def _encode_response(response):
    parts = (part if isinstance(part, bytes) else f"data: {json.dumps(part)}\n\n".encode() for part in response.parts)
    return b"".join(parts)


_EXPRESSION_SEEDS = [
    *(
        f"{{{{ input.{variable} | {builtin}{arguments} }}}}"
        for builtin in FILTERS
        for variable in "slr"
        for arguments in ("", "(2)", "('a', 1)")
    ),
    *(
        f"{{{{ input.{variable}.{builtin}({arguments}) }}}}"
        for builtin in METHODS
        for variable in "so"
        for arguments in ("", "'a'", "9")
    ),
    *(f"{{{{ input.n is {builtin} }}}}" for builtin in TESTS),
    "{{ '%5.2f %s' % (input.x, 2 ** 9 // 4) ~ '{0:>4}{a!r}'.format(1, a=[1] * 2) if 1 < 2 in range(3) else steps.a }}",
    "{% for k, v in input.o.items() if v %}{{ loop.index }}{% else %}{% set a = input.l[1:] %}{% endfor %}",
    "{%- if not loop.n %}{% raw %}{{{% endraw %}{% elif {'a': '\\u00e9'} %}{% include 'a.md' %}{% endif -%}",
]
_PROTOCOL_SEEDS = [
    'Thought: hm\nAction: f\nAction Input: {"n": 1}\nObservation: 2',
    "**Action:** f: n=1\nPAUSE\nAction: g(a)",
    'Final Answer: ```json\n{"n": 1.0, "m": ["\\u00e9"]}\n```',
    '{"action": {"tool": "final_answer", "arguments": {"answer": {"n": 1}}}}',
    'So {"tool": "f", "arguments": {"n": 1e3}} or {"answer": "a"}',
]
_REASONING_FIELDS = {
    "reasoning_details": [{"type": "reasoning.text", "text": "hm", "index": 0}],
    "extra_content": {"a": 1},
}
_STREAM_SEEDS = {
    "chat": [
        model_server.make_text_response("<think>hm</think>Hi"),
        model_server.make_tool_call_response(("f", {"n": 1}), ("g", {})),
        model_server.make_stream(
            model_server.make_chunk("stop", content=[{"thinking": "a", "text": "b"}], **_REASONING_FIELDS)
        ),
        model_server.make_error_response(200, "too long", code=400, metadata={"raw": "a"}),
    ],
    "responses": [
        wire_formats.make_responses_stream(
            wire_formats.make_message_item("Hi", phase="commentary"),
            wire_formats.make_function_call_item("f", '{"n": 1}'),
        ),
        wire_formats.make_responses_stream(
            {"type": "reasoning", "encrypted_content": "a", "summary": []}, wire_formats.make_message_item("Hi")
        ),
        wire_formats.make_responses_stream(
            status="incomplete", incomplete_details={"reason": "content_filter"}, error=None
        ),
    ],
    "messages": [
        wire_formats.make_messages_stream(
            {"type": "thinking", "thinking": "hm", "signature": "a"}, wire_formats.make_tool_use_block("f", '{"n": 1}')
        ),
        wire_formats.make_messages_stream(
            wire_formats.make_text_block("Hi"), stop="refusal", stop_details={"explanation": "no"}
        ),
    ],
}
TARGETS = {
    "loader": FuzzTarget(fuzz_loader, [path.read_bytes() for path in sorted(PROJECT_ROOT.glob("[ms]*/*.yaml"))]),
    "expression": FuzzTarget(fuzz_expression, [text.encode() for text in _EXPRESSION_SEEDS]),
    "protocol": FuzzTarget(fuzz_tool_protocol, [text.encode() for text in _PROTOCOL_SEEDS]),
    **{
        api: FuzzTarget(partial(fuzz_stream, api), list(map(_encode_response, responses)))
        for api, responses in _STREAM_SEEDS.items()
    },
}
