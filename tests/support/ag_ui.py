"""Builders for AG-UI requests, and readers for their responses."""

import json


def build_run_input(text="", thread="thread", **fields):
    messages = [{"id": "m1", "role": "user", "content": text}]
    return {"threadId": thread, "runId": "run", "messages": messages, **fields}


def build_resume_input(interrupt, payload, thread="thread", status="resolved"):
    entry = {"interruptId": interrupt["id"], "status": status, "payload": payload}
    return build_run_input(thread=thread, resume=[entry])


def parse_events(response):
    assert response.status_code == 200, response.text
    return [json.loads(line.removeprefix("data: ")) for line in response.text.split("\n") if line.startswith("data: ")]


def join_text(events):
    return "".join(event["delta"] for event in events if event["type"] == "TEXT_MESSAGE_CONTENT")


def get_interrupt(events):
    (interrupt,) = events[-1]["outcome"]["interrupts"]
    return interrupt
