"""Burr. It has no model client, so its agent calls the OpenAI SDK directly."""

import json

import workload
from burr.core import ApplicationBuilder, GraphBuilder, Result, action, default, when
lazy from burr.core.persistence import SQLitePersister
lazy from openai import AsyncOpenAI


def create_agent(model):
    completions = AsyncOpenAI(**workload.CLIENT_OPTIONS).chat.completions

    @action(reads=["messages"], writes=["messages", "has_tool_calls"])
    async def call_model(state):
        completion = await completions.create(model=model, tools=workload.TOOLS, messages=state["messages"])
        message = completion.choices[0].message
        return state.update(has_tool_calls=bool(message.tool_calls)).append(messages=message.to_dict())

    @action(reads=["messages"], writes=["messages"])
    async def call_tools(state):
        results = []
        for call in state["messages"][-1]["tool_calls"]:
            total = workload.add_and_record(**json.loads(call["function"]["arguments"]))
            results.append({"role": "tool", "tool_call_id": call["id"], "content": f"{total}"})
        return state.extend(messages=results)

    transitions = [
        ("call_model", "call_tools", when(has_tool_calls=True)),
        ("call_model", "end", default),
        ("call_tools", "call_model"),
    ]
    graph_builder = GraphBuilder().with_actions(call_model, call_tools, end=Result("messages"))
    graph = graph_builder.with_transitions(*transitions).build()

    async def run_agent():
        messages = [{"role": "system", "content": workload.INSTRUCTIONS}, {"role": "user", "content": workload.TASK}]
        builder = ApplicationBuilder().with_graph(graph).with_entrypoint("call_model").with_state(messages=messages)
        _, result, _ = await builder.build().arun(halt_after=["end"])
        return result["messages"][-1]["content"]

    return run_agent


def create_loop(iterations, store_directory):
    @action(reads=["count"], writes=["more", "plan"])
    def plan_call(state):
        return state.update(more=state["count"] < iterations, plan={"a": state["count"], "b": 1})

    @action(reads=["plan"], writes=["total"])
    def call_tool(state):
        return state.update(total=workload.add_and_record(**state["plan"]))

    @action(reads=["total", "count", "history"], writes=["count", "history"])
    def record_result(state):
        return state.increment(count=1).append(history=workload.format_history_entry(state["total"]))

    actions = {"reason": plan_call, "act": call_tool, "observe": record_result, "end": Result("history")}
    transitions = [
        ("reason", "act", when(more=True)),
        ("reason", "end", default),
        ("act", "observe"),
        ("observe", "reason"),
    ]
    builder = ApplicationBuilder().with_actions(**actions).with_transitions(*transitions)
    if store_directory:
        persister = SQLitePersister.from_values(str(store_directory / "runs.db"))
        persister.initialize()
        builder = builder.with_identifiers(app_id="one", partition_key="one").with_state_persister(persister)
    application = builder.with_entrypoint("reason").with_state(count=0, history=[]).build()
    return lambda: application.run(halt_after=["end"])[1]["history"]
