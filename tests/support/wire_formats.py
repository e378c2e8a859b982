"""Stub responses for `ModelServer` in the Responses and Messages wire formats."""

import json

from support.model_server import make_stream


def encode_sse(*events):
    return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events]


def make_message_item(text, **fields):
    return {"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": text}], **fields}


def make_function_call_item(name, arguments, call_id="call_1"):
    return {"type": "function_call", "id": "fc_1", "call_id": call_id, "name": name, "arguments": arguments}


def make_responses_stream(*items, status="completed", **fields):
    """Return a Responses stream with the output `items`."""
    events = [{"type": "response.created", "response": {"status": "in_progress", "output": []}}]
    for item in items:
        added_item = {key: item[key] for key in ("type", "id", "phase") if key in item}
        events.append({"type": "response.output_item.added", "item": added_item})
        for part in item.get("content", []) + item.get("summary", []):
            delta_type = {"summary_text": "reasoning_summary_text"}.get(part["type"], part["type"])
            events += [
                {"type": f"response.{delta_type}.delta", "delta": fragment}
                for fragment in _split_in_half(part.get("text", ""))
            ]
        events.append({"type": "response.output_item.done", "item": item})
    response = {"status": status, "output": items, "usage": {"input_tokens": 10, "output_tokens": 5}, **fields}
    return make_stream(*encode_sse(*events, {"type": f"response.{status}", "response": response}))


def make_text_block(text):
    return {"type": "text", "text": text}


def make_tool_use_block(name, arguments, call_id="toolu_1"):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def make_messages_stream(*blocks, stop="end_turn", usage=None, **fields):
    """Return a Messages stream with the content `blocks`. The input of a `tool_use` block is JSON text."""
    usage = usage or {"input_tokens": 10}
    events = [{"type": "message_start", "message": {"content": [], "usage": {"output_tokens": 1, **usage}}}]
    for index, block in enumerate(blocks):
        empty_fields = {key: {} if key == "input" else "" for key in block.keys() & _DELTA_TYPES.keys()}
        empty_fields |= {"citations": []} if "citations" in block else {}
        empty_fields |= {"content": None} if block["type"] == "compaction" else {}
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | empty_fields},
            {"type": "ping"},
        ]
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in _iter_deltas(block)]
        events.append({"type": "content_block_stop", "index": index})
    final_delta = {"delta": {"stop_reason": stop, **fields}, "usage": {"output_tokens": 5, "input_tokens": None}}
    return make_stream(*encode_sse(*events, {"type": "message_delta", **final_delta}, {"type": "message_stop"}))


_DELTA_TYPES = {"text": "text", "thinking": "thinking", "signature": "signature", "input": "input_json"}


def _iter_deltas(block):
    if block["type"] == "compaction":
        yield {"type": "compaction_delta", "content": block["content"]}
    for citation in block.get("citations", []):
        yield {"type": "citations_delta", "citation": citation}
    for key, delta_type in _DELTA_TYPES.items():
        if key in block:
            for fragment in [block[key]] if key == "signature" else _split_in_half(block[key]):
                yield {"type": f"{delta_type}_delta", "partial_json" if key == "input" else key: fragment}


def _split_in_half(text):
    return text[: len(text) // 2], text[len(text) // 2 :]
