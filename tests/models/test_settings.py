"""The model settings `headers`, `reasoning`, `price`, `attempts`, `timeout` and `idle_timeout`."""

import json
import re
import subprocess
from pathlib import Path

import msgspec
import pytest

import engine
from engine.language.nodes import ModelSpec
from engine.models.curl import build_curl_command
from engine.runtime.model import Message, ToolCall
from support.machines import load_test_machine, write_test_file
from support.model_requests import TOOL, get_notices, make_request, run_exchange
from support.model_server import DONE, STALL, ModelServer, make_chunk, make_error_response, make_stream
from support.wire_formats import make_message_item, make_messages_stream, make_responses_stream, make_text_block

SECRET = "gateway-secret-value"
HEADERS = {"X-Team": "search", "authorization": "Token {{ secrets.GATEWAY }}"}
CLAUDE_RESPONSE = make_messages_stream(make_text_block("Hi"))


@pytest.fixture(autouse=True)
def set_secret(monkeypatch):
    monkeypatch.setenv("GATEWAY", SECRET)


def load_machine(server, step=None, **settings):
    model = {"name": "openai:test", "base_url": server.url, **settings}
    steps = [{"ask": "Hi", **(step or {})}]
    return load_test_machine(f"secrets: [GATEWAY]\nmodel: {json.dumps(model)}\nsteps: {json.dumps(steps)}")


def test_unset_settings_are_absent_from_hashed_encoding():
    assert msgspec.json.encode(ModelSpec("openai:a", 0.5)) == b'{"name":"openai:a","temperature":0.5}'


def test_header_secret_reaches_only_its_server():
    events = []
    with ModelServer(make_error_response(401, f"Unknown token {SECRET}")) as server, ModelServer("Hi") as fallback:
        machine = load_machine(server, headers=HEADERS, fallback={"name": "openai:other", "base_url": fallback.url})
        machine.run(store="store", on_event=events.append)
    headers = server.requests[0].headers
    assert (headers["x-team"], headers["authorization"]) == ("search", f"Token {SECRET}")
    assert not fallback.requests[0].headers.keys() & {"x-team", "authorization"}
    assert "Unknown token" in repr(events) and SECRET not in repr(events)
    assert not any(SECRET.encode() in path.read_bytes() for path in Path("store").rglob("*") if path.is_file())


def test_step_with_another_base_url_inherits_no_headers():
    with ModelServer("Hi") as server, ModelServer("Hi") as other_server:
        load_machine(server, {"model": {"base_url": other_server.url}}, headers=HEADERS).run(store=None)
    assert not other_server.requests[0].headers.keys() & {"x-team", "authorization"}


def test_secret_with_line_break_is_rejected_before_run(monkeypatch):
    monkeypatch.setenv("GATEWAY", "first\r\nX-Second: 1")
    with ModelServer("Hi") as server, pytest.raises(engine.UsageError, match="secret GATEWAY, as printable ASCII"):
        load_machine(server, headers=HEADERS).run(store=None)


def test_curl_command_expands_header_secret():
    with ModelServer("Hi") as server:
        command = build_curl_command(make_request(server.make_spec(headers=HEADERS | {"X-Text": "$(echo 'a')"})))
        subprocess.run(["sh", "-c", command], check=True, capture_output=True)
    headers = server.requests[0].headers
    assert (SECRET in command, headers["authorization"], headers["x-text"]) == (False, f"Token {SECRET}", "$(echo 'a')")


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ('headers: {A: "{{ secrets.OTHER }}"}', "the secret `OTHER` in `headers` is not declared"),
        ('headers: {A: "{{ input.name }}"}', "no template other than a secret"),
        ('headers: {A: "a\\nb"}', "one line of printable ASCII"),
        ("headers: {A B: c}", "cannot be the name of a header"),
        ("headers: {Host: c}", "cannot be the name of a header"),
        ("reasoning: extreme", "`reasoning` must be one of"),
        ("price: {input: 1}", "needs `output`"),
        ("price: {input: -1, output: 1}", "at least 0"),
        ("attempts: 0", "at least 1"),
        ("idle_timeout: 0", "longer than zero"),
    ],
)
def test_check_reports_invalid_setting(settings, expected_text):
    (diagnostic,) = engine.check(write_test_file(f"machine: m\nmodel: {{{settings}}}\nsteps: [ask: Hi]"))
    assert (expected_text in diagnostic.message, diagnostic.position.line) == (True, 2)


@pytest.mark.parametrize(("cached_price", "expected_cost"), [({}, 0.006), ({"cached_input": 1}, 0.0056)])
def test_price_enables_cost_budget(cached_price, expected_cost):
    usage = {"prompt_tokens": 1000, "completion_tokens": 500, "prompt_tokens_details": {"cached_tokens": 400}}
    with ModelServer(make_stream(make_chunk("stop", content="Hi"), {"choices": [], "usage": usage}, DONE)) as server:
        result = load_machine(server, price={"input": 2, "output": 8, **cached_price}).run(budget={"cost": 1})
    assert result.usage.cost == pytest.approx(expected_cost)


@pytest.mark.parametrize("attempt_count", [1, 6])
def test_attempts_overrides_policy(attempt_count):
    _, bodies = run_exchange(make_error_response(503, "busy"), settings={"attempts": attempt_count})
    assert len(bodies) == attempt_count


@pytest.mark.parametrize(("key", "expected_text"), [("idle_timeout", "idle timeout"), ("timeout", "total timeout")])
def test_timeout_setting_ends_stalled_request(key, expected_text):
    with ModelServer(make_stream(STALL)) as server, pytest.raises(engine.EngineError) as error:
        load_machine(server, attempts=1, **{key: "50ms"}).run(store=None)
    assert f"{expected_text} of 0.05 s" in error.value.message


def test_retry_after_ms_takes_precedence():
    events, _ = run_exchange(make_error_response(429, "slow", {"retry-after-ms": "100", "retry-after": "999"}), "Hi")
    assert get_notices(events)[0].message.endswith("Retrying in 0.1 s")


@pytest.mark.parametrize(
    ("name", "effort", "expected_fields"),
    [
        ("openai:test", "low", {"reasoning_effort": "low"}),
        ("openai:test", "max", {"reasoning_effort": "xhigh"}),
        ("gemini:test", "max", {"reasoning_effort": "high"}),
        ("xai:test", "none", {"reasoning_effort": "none"}),
        ("mistral:test", "low", {"reasoning_effort": "high", "stream_options": None}),
        ("deepseek:test", "none", {"thinking": {"type": "disabled"}, "reasoning_effort": None}),
        ("openrouter:test", "high", {"reasoning": {"effort": "high"}}),
        ("anthropic:test", "max", {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}),
        ("anthropic:test", "none", {"thinking": {"type": "disabled"}, "output_config": None}),
    ],
)
def test_reasoning_is_mapped_per_provider(name, effort, expected_fields):
    _, (body,) = run_exchange(
        CLAUDE_RESPONSE if "anthropic" in name else "Hi", name=name, settings={"reasoning": effort}
    )
    assert {field: body.get(field) for field in expected_fields} == expected_fields


def test_reasoning_merges_with_extra_in_responses():
    settings = {"api": "responses", "reasoning": "high", "extra": {"reasoning": {"summary": "auto"}}}
    _, (body,) = run_exchange(make_responses_stream(make_message_item("Hi")), settings=settings)
    assert body["reasoning"] == {"effort": "high", "summary": "auto"}


def test_rejected_effort_is_omitted_with_warning():
    rejection = make_error_response(400, "Unrecognized request argument supplied: reasoning_effort")
    events, bodies = run_exchange(rejection, "Hi", settings={"reasoning": "low"})
    assert ["reasoning_effort" in body for body in bodies] == [True, False]
    assert "rejected `reasoning effort`" in get_notices(events)[0].message


def test_claude_without_adaptive_thinking_gets_budget():
    rejection = make_error_response(400, "adaptive thinking is not supported on this model")
    settings = {"reasoning": "high", "max_tokens": 4000}
    _, bodies = run_exchange(rejection, CLAUDE_RESPONSE, name="anthropic:test", settings=settings)
    assert (bodies[1]["thinking"], "output_config" in bodies[1]) == ({"type": "enabled", "budget_tokens": 3000}, False)


def test_mistral_receives_nine_character_call_ids():
    call = Message("assistant", tool_calls=(ToolCall("call_from_openai", "f", {}),), origin="openai:test")
    messages = [Message("user", "Hi"), call, Message("tool", "1", call_id="call_from_openai")]
    _, (body,) = run_exchange("Hi", name="mistral:test", messages=messages, tools=[TOOL])
    assert re.fullmatch("[A-Za-z0-9]{9}", body["messages"][-1]["tool_call_id"])
