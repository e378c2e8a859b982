"""No framework: only the OpenAI SDK's cheapest supported call, streamed like the engine's."""

import json

import httpx2
import openai
import workload


def create_agent(model):
    client = openai.AsyncOpenAI(http_client=openai.DefaultAioHttpClient(), **workload.CLIENT_OPTIONS)

    async def run_agent():
        messages = [{"role": "system", "content": workload.INSTRUCTIONS}, {"role": "user", "content": workload.TASK}]
        while True:
            body = json.dumps({"model": model, "messages": messages, "tools": workload.TOOLS, "stream": True}).encode()
            response = await client.post("/chat/completions", cast_to=httpx2.Response, content=body, stream=True)
            first_event = (await response.aread()).split(b"\n")[0].removeprefix(b"data:")
            message = json.loads(first_event)["choices"][0]["delta"]
            messages.append(message)
            if not message.get("tool_calls"):
                return message["content"]
            for call in message["tool_calls"]:
                total = workload.add_and_record(**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": f"{total}"})

    return run_agent
