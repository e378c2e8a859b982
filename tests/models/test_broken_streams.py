"""Streams that break off, or that split a character across two deltas."""

import asyncio

import pytest

import engine
from engine.models import ProviderRouter
from engine.models.retries import RetryPolicy
from engine.runtime.model import Message, ModelRequest
from support.machines import run_test_machine
from support.model_server import DONE, RESET, STALL, ModelServer, make_chunk, make_stream


def complete_request(*stubs, max_attempts=2):
    async def send_request(server):
        router = ProviderRouter(RetryPolicy(max_attempts, initial_delay=0, idle_timeout=1))
        request = ModelRequest(server.make_spec("openai:gpt-5-mini"), None, [Message("user", "hi")])
        try:
            return await router.complete_request(request, lambda event: None)
        finally:
            await router.aclose()

    with ModelServer(*stubs) as server:
        return asyncio.run(send_request(server))


@pytest.mark.parametrize("failure", [RESET, STALL], ids=["reset", "idle timeout"])
def test_usage_includes_broken_attempt(failure):
    result = complete_request(make_stream(make_chunk(content="x" * 4000), failure), "ok")
    assert (result.message.text, result.usage.output_tokens) == ("ok", 1005)


def test_failed_request_has_usage_and_cost_of_every_attempt():
    usage = complete_request(make_stream(make_chunk(content="x" * 4000), RESET)).usage
    assert (usage.output_tokens, usage.cost) == (2000, pytest.approx(0.004, rel=0.01))


@pytest.mark.parametrize(
    ("fragments", "expected"),
    [
        (["a\ud83d", "\ude00b"], "a😀b"),
        (["\ud83d", "", "\ude00\ud83d", "\ude01"], "😀😁"),
        (["\\\ud83d", "\ude00"], "\\😀"),
        (["\\ud83d", "\\ude00", "😀"], "\\ud83d\\ude00😀"),
    ],
)
def test_surrogate_pair_split_across_events_is_joined(fragments, expected):
    chunks = [make_chunk(content=fragment) for fragment in fragments]
    assert complete_request(make_stream(*chunks, make_chunk("stop"), DONE), max_attempts=1).message.text == expected


def test_surrogate_pair_split_by_custom_client_is_joined():
    class SplittingClient:
        async def stream(self, request):
            fragments = ["a\ud83d", "\ude00b"]
            for fragment in fragments:
                yield engine.TextDelta(fragment)
            yield engine.Done(Message("assistant", "".join(fragments)))

    events = []
    assert run_test_machine("steps: [{ask: hi}]", model=SplittingClient(), on_event=events.append) == {"text": "a😀b"}
    assert [event.text for event in events if isinstance(event, engine.TextDelta)] == ["a", "😀b"]
