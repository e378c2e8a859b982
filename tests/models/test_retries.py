import asyncio
import itertools
import socket
import threading
from contextlib import aclosing

import pytest

from engine.language.nodes import ModelSpec
from engine.models import ProviderRouter
from engine.models.retries import RetryPolicy
from engine.runtime.events import Notice, TextDelta
from support.model_requests import (
    cancel_after_events,
    collect_events,
    get_notices,
    make_request,
    run_exchange,
    send_request,
    send_requests,
)
from support.model_server import (
    RESET,
    STALL,
    ModelServer,
    StubResponse,
    make_chunk,
    make_error_response,
    make_stream,
    make_text_response,
)

PING = b": ping\n\n"


@pytest.mark.parametrize(
    "error_response", [make_error_response(429, "slow down"), make_error_response(503, "busy"), make_stream(RESET)]
)
def test_transient_error_is_retried(error_response):
    events, bodies = run_exchange(error_response, error_response, "ok")
    assert (events[-1].message.text, len(bodies), len(get_notices(events))) == ("ok", 3, 2)


def test_retry_emits_restart_notice():
    partial_delta, notice, full_delta, done = run_exchange(make_stream(make_chunk(content="Ha")), "Whole")[0]
    assert (partial_delta, notice.restart, full_delta, done.message.text) == (
        TextDelta("Ha"),
        True,
        TextDelta("Whole"),
        "Whole",
    )


def test_final_error_has_partial_message():
    events, bodies = run_exchange(make_stream(make_chunk(content="Ha")))
    assert (events[-1].partial.text, len(bodies)) == ("Ha", 3)


@pytest.mark.parametrize(
    "response",
    [
        make_error_response(401, "no"),
        make_error_response(404, "no such model"),
        make_error_response(429, "pay up", code="insufficient_quota"),
        make_error_response(429, "later", {"Retry-After": "3600"}),
        make_error_response(429, "later", {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}),
    ],
)
def test_permanent_error_is_not_retried(response):
    events, bodies = run_exchange(response, "ok")
    assert (f"HTTP {response.status}" in events[-1].message, len(bodies)) == (True, 1)


def test_retry_after_sets_delay():
    events, _ = run_exchange(make_error_response(429, "later", {"Retry-After": "0.1"}), "ok")
    assert "Retrying in 0.1 s" in events[0].message


def test_stalled_stream_is_retried():
    events, _ = run_exchange(
        make_stream(make_chunk(content="a"), STALL), "ok", retry_policy=RetryPolicy(initial_delay=0, idle_timeout=0.3)
    )
    assert "exceeded the idle timeout of 0.3 s" in get_notices(events)[0].message
    assert events[-1].message.text == "ok"


def test_pings_reset_idle_timeout_but_not_total_timeout():
    events, _ = run_exchange(
        StubResponse(itertools.cycle([PING, 0.01])), retry_policy=RetryPolicy(idle_timeout=0.4, total_timeout=0.6)
    )
    assert [event.message for event in events] == ["`openai:test` exceeded the total timeout of 0.6 s"]


def test_connection_error_names_host():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        result = send_request(ModelSpec("openai:x", base_url=f"http://{host}/v1"))[-1]
    assert f"is unreachable at {host}: the connection was refused" in result.message


def test_fallbacks_are_tried_in_order_with_their_own_settings():
    with ModelServer(make_error_response(500, "down")) as failing_server, ModelServer("ok") as healthy_server:
        fallback = (ModelSpec("nowhere:x"), healthy_server.make_spec("groq:spare"))
        events = send_request(failing_server.make_spec(temperature=1, fallback=fallback))
    assert (events[-1].message.origin, len(failing_server.requests)) == ("groq:spare", 3)
    assert "temperature" not in healthy_server.requests[0].body
    assert isinstance(events[-3], Notice)
    assert "Falling back to `groq:spare`" in events[-3].message


@pytest.mark.parametrize(
    "response", [make_text_response("Half", finish="length"), make_error_response(400, "maximum context length is 8")]
)
def test_token_and_context_limit_errors_do_not_fall_back(response):
    with ModelServer(response) as server:
        send_request(server.make_spec(fallback=(server.make_spec(),)))
    assert len(server.requests) == 1


def test_cancellation_closes_connection():
    async def main(server):
        async with aclosing(ProviderRouter()) as router:
            await cancel_after_events(1, router, make_request(server.make_spec()))
            return await asyncio.to_thread(server.client_disconnected.wait, 5)

    with ModelServer(make_stream(make_chunk(content="a"), STALL)) as server:
        assert asyncio.run(main(server))


def test_connections_are_reused():
    with ModelServer(make_stream(*make_text_response("ok").parts, 0.01)) as server:
        send_requests(*[make_request(server.make_spec())] * 3)
    assert len({recorded.port for recorded in server.requests}) == 1


def test_concurrent_requests_receive_their_own_responses():
    barrier = threading.Barrier(100, timeout=30)

    def echo_prompt(recorded):
        barrier.wait()
        return recorded.body["messages"][0]["content"]

    async def main(server):
        async with aclosing(ProviderRouter()) as router:
            return await asyncio.gather(
                *(collect_events(router, make_request(server.make_spec(), str(index))) for index in range(100))
            )

    with ModelServer(echo_prompt) as server:
        assert [events[-1].message.text for events in asyncio.run(main(server))] == list(map(str, range(100)))
