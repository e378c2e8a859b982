"""A Chat Completions server on loopback, which prints its port.

The model `adds-N-MS` delays each response by MS milliseconds, and makes N tool calls before it responds "done".
"""

import asyncio
import json
import socket

import msgspec
from aiohttp import web


def build_next_message(messages, expected_call_count):
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if results and results[-1] != str(len(results)):
        return {"role": "assistant", "content": f"wrong sum: {results[-1]!r}"}
    if len(results) == expected_call_count:
        return {"role": "assistant", "content": "done"}
    function = {"name": "add", "arguments": json.dumps({"a": len(results), "b": 1})}
    call = {"index": 0, "id": f"sum{len(results)}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


async def handle_completion(request):
    body = msgspec.json.decode(await request.read())
    expected_call_count, delay_ms = map(int, body["model"].split("-")[-2:])
    await asyncio.sleep(delay_ms / 1000)
    message = build_next_message(body["messages"], expected_call_count)
    final_choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    metadata = {"id": "reply", "created": 0, "model": body["model"]}
    usage = {"usage": {"prompt_tokens": 20, "completion_tokens": 10, "total_tokens": 30}}
    if not body.get("stream"):
        return web.json_response(
            metadata | usage | {"object": "chat.completion", "choices": [final_choice | {"message": message}]}
        )
    chunks = [
        {"choices": [{"index": 0, "delta": message}]},
        {"choices": [final_choice | {"delta": {}}]},
        usage | {"choices": []},
    ]
    events = [*(json.dumps(metadata | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks), "[DONE]"]
    return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    application = web.Application()
    application.router.add_post("/v1/chat/completions", handle_completion)
    web.run_app(application, sock=listener, backlog=4096, print=None, access_log=None)
