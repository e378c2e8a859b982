import asyncio
import threading
from pathlib import Path

from engine.execution.event_buffer import MIN_RETAINED_EVENTS, EventBuffer
from engine.execution.stored_run import StoredRun
from engine.runtime.events import StepFinished, TextDelta
from engine.serve.event_broadcaster import BATCH_SIZE, EventBroadcaster, Gap
from engine.serve.event_replay import replay_events
from support.machines import load_test_machine, write_test_file
from support.model_server import ModelServer
from support.polling import wait_until
from support.serving import ServerProcess, count_gate_calls

HELD_EVENT_TYPES = [
    "run_started",
    "step_started",
    "step_finished",
    "step_started",
    "tool_called",
    "observation",
    "step_finished",
]


def get_types(events):
    return [event["type"] for event in events]


def test_late_and_post_completion_subscribers_get_every_event(server):
    run_id = server.start_run("held", {"gate": "open"})
    wait_until(lambda: count_gate_calls("open"))
    late = server.stream_events(run_id)
    initial = [next(late) for _ in range(5)]
    reconnected = server.stream_events(run_id, **{"Last-Event-ID": initial[3]["id"]})
    assert next(reconnected) == initial[4]
    Path("open").touch()
    live = [*initial, *late]
    assert get_types(live) == get_types(server.stream_events(run_id)) == [*HELD_EVENT_TYPES, "run_finished"]
    assert list(reconnected) == live[5:]
    assert (live[-1]["status"], live[-1]["output"]) == ("done", {"result": "open"})


def test_stream_ends_at_a_pause_or_cancellation(server):
    *_, paused = server.stream_events(server.start_run("note"))
    assert (paused["status"], paused["requests"][0]["prompt"]) == ("paused", "How many?")
    events = server.stream_events(run_id := server.start_run("held", {"gate": "open"}))
    next(events)
    server.http.post(f"/runs/{run_id}/cancel")
    assert list(events)[-1]["status"] == list(server.stream_events(run_id))[-1]["status"] == "cancelled"


def test_model_text_is_escaped_and_secrets_are_redacted(machines):
    text = "one\n\nevent: run_finished\ndata: {}\r\u2028two"
    write_test_file("""
        secrets: [PASSWORD]
        steps:
          - {call: ./gate.py:hold, with: {name: "{{ secrets.PASSWORD }}"}}
          - ask: Hello?
    """)
    with (
        ModelServer(text) as model,
        ServerProcess(
            "serve", ".", "--model", "openai:test", OPENAI_BASE_URL=model.url, PASSWORD="swordfish"
        ) as server,
    ):
        events = server.stream_events(run_id := server.start_run("case"))
        first = next(events)
        Path("swordfish").touch()
        live = [first, *events]
        replayed = list(server.stream_events(run_id))
    assert "".join(event["text"] for event in live if event["type"] == "text_delta") == text
    assert get_types(live).count("run_finished") == 1
    assert "swordfish" not in str([live, replayed])
    assert "[secret PASSWORD]" in str(replayed)


def test_stalled_subscriber_does_not_block_the_run(machines):
    write_test_file("""
        steps:
          - {call: ./gate.py:hold, with: {name: open}}
          - {for_each: range(6000), do: [{compute: "{{ ('%04d' | format(item)) * 2000 }}"}, {compute: 1}]}
    """)
    with ServerProcess("serve", ".") as server:
        slow = server.stream_events(run_id := server.start_run("case"))
        next(slow)
        Path("open").touch()
        assert server.get_run(run_id, wait=True)["status"] == "done"
        remaining_types = get_types(slow)
    assert ("gap" in remaining_types, remaining_types[-1]) == (True, "run_finished")


def test_gap_counts_the_dropped_events():
    async def read_events():
        broadcaster = EventBroadcaster(EventBuffer(max_events=3))
        for letter in "abcde":
            broadcaster.publish_event(TextDelta(letter))
        broadcaster.close()
        return [event async for batch in broadcaster.subscribe("unknown-stream") for _, event in batch]

    assert asyncio.run(read_events()) == [Gap(2), *map(TextDelta, "cde")]


def test_byte_limit_drops_large_events_and_later_retains_small_ones():
    async def count_retained_events(broadcaster):
        broadcaster.close()
        return len(
            [event async for batch in broadcaster.subscribe() for _, event in batch if not isinstance(event, Gap)]
        )

    broadcaster = EventBroadcaster(EventBuffer(max_bytes=100_000))
    for _ in range(1000):
        broadcaster.publish_event(StepFinished({"history": [0] * 1000}))
    assert asyncio.run(count_retained_events(broadcaster)) == MIN_RETAINED_EVENTS
    for _ in range(1000):
        broadcaster.publish_event(TextDelta("a"))
    assert asyncio.run(count_retained_events(broadcaster)) >= 1000


def test_replay_advances_only_as_far_as_it_is_consumed():
    run_id = load_test_machine("steps: [{for_each: range(5000), do: {compute: 1}}]").run().run_id
    emitted = []
    finished = threading.Event()

    class ObservedRun(StoredRun):
        async def replay(self, listener):
            try:
                await super().replay(listener=lambda event: (emitted.append(event), listener(event)))
            finally:
                finished.set()

    async def read_one_batch():
        batches = replay_events(lambda: ObservedRun(run_id))
        await anext(batches)
        await batches.aclose()
        assert await asyncio.to_thread(finished.wait, 60)

    asyncio.run(read_one_batch())
    assert len(emitted) < 2 * BATCH_SIZE
