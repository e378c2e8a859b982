"""Pydantic AI. The loop uses pydantic-graph, without persistence."""

import asyncio

import workload
lazy from openai import AsyncOpenAI
lazy from pydantic_ai import Agent, UsageLimits
lazy from pydantic_ai.models.openai import OpenAIChatModel
lazy from pydantic_ai.providers.openai import OpenAIProvider
lazy from pydantic_graph import GraphBuilder


def create_agent(model):
    chat_model = OpenAIChatModel(model, provider=OpenAIProvider(openai_client=AsyncOpenAI(**workload.CLIENT_OPTIONS)))
    agent = Agent(chat_model, tools=[workload.add], instructions=workload.INSTRUCTIONS)
    usage_limits = UsageLimits(request_limit=None)

    async def run_agent():
        return (await agent.run(workload.TASK, usage_limits=usage_limits)).output

    return run_agent


def create_loop(iterations, store_directory):
    builder = GraphBuilder(state_type=list, output_type=dict)
    history = []

    @builder.step
    async def plan_call(step) -> dict:
        return {"more": len(step.state) < iterations, "a": len(step.state), "b": 1}

    @builder.step
    async def call_tool(step) -> int:
        return workload.add_and_record(step.inputs["a"], step.inputs["b"])

    @builder.step
    async def record_result(step) -> None:
        step.state.append(workload.format_history_entry(step.inputs))

    decision = builder.decision().branch(builder.match(dict, matches=lambda plan: plan["more"]).to(call_tool))
    decision = decision.branch(builder.match(dict).to(builder.end_node))
    edges = [
        (builder.start_node, plan_call),
        (plan_call, decision),
        (call_tool, record_result),
        (record_result, plan_call),
    ]
    builder.add(*(builder.edge_from(source).to(target) for source, target in edges))
    graph = builder.build()

    def run_loop():
        asyncio.run(graph.run(state=history))
        return history

    return run_loop
