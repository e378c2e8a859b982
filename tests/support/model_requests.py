"""Helpers that send requests through `ProviderRouter` directly, without a machine."""

import asyncio
from contextlib import aclosing

import msgspec

from engine.models import ProviderRouter
from engine.models.retries import RetryPolicy
from engine.runtime.events import Notice
from engine.runtime.model import Message, ModelRequest, ToolSpec
from support.model_server import ModelServer

FAST_RETRY_POLICY = RetryPolicy(max_attempts=3, initial_delay=0.001)


def make_request(spec, prompt="Hi", *, system=None, messages=None, **fields):
    return ModelRequest(spec, system, messages or [Message("user", prompt)], **fields)


async def collect_events(router, request):
    """Return the stream events of `request`, followed by its `Done` or `Error`."""
    events = []
    events.append(await router.complete_request(request, events.append))
    return events


async def cancel_after_events(event_count, router, request):
    """Send `request`, and cancel it after `event_count` stream events."""
    events = asyncio.Queue()
    task = asyncio.create_task(router.complete_request(request, events.put_nowait))
    for _ in range(event_count):
        await events.get()
    assert task.cancel()
    await asyncio.wait([task])


def send_requests(*requests, retry_policy=FAST_RETRY_POLICY):
    """Send `requests` sequentially through one router, and return a list of events for each."""

    async def main():
        async with aclosing(ProviderRouter(retry_policy)) as router:
            return [await collect_events(router, request) for request in requests]

    return asyncio.run(main())


def send_request(spec, *prompt, retry_policy=FAST_RETRY_POLICY, **fields):
    return send_requests(make_request(spec, *prompt, **fields), retry_policy=retry_policy)[0]


def run_exchange(*responses, name="openai:test", settings=None, **options):
    """Send one request to a server stubbed with `responses`. Return the events and the request bodies it received."""
    with ModelServer(*responses) as server:
        events = send_request(server.make_spec(name, **(settings or {})), **options)
    return events, [request.body for request in server.requests]


def get_result(*responses, **options):
    """Return the `Done` or `Error` of `run_exchange`."""
    return run_exchange(*responses, **options)[0][-1]


def get_notices(events):
    return [event for event in events if isinstance(event, Notice)]


def round_trip_message(message):
    """Serialize and deserialize `message`, as the ledger does."""
    return msgspec.json.decode(msgspec.json.encode(message), type=Message)


def make_object_schema(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


SCHEMA = make_object_schema(["city"], city={"type": "string"}, size={"type": ["integer", "null"], "default": None})
TOOL = ToolSpec("f", "Does it.", make_object_schema())
