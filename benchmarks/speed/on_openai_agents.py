"""The OpenAI Agents SDK on Chat Completions, with tracing disabled. It has no graphs, so it has no loop workload."""

import agents
import workload
from openai import AsyncOpenAI

agents.set_tracing_disabled(True)


def create_agent(model):
    chat_model = agents.OpenAIChatCompletionsModel(model, AsyncOpenAI(**workload.CLIENT_OPTIONS))
    tools = [agents.function_tool(workload.add)]
    agent = agents.Agent("adder", instructions=workload.INSTRUCTIONS, model=chat_model, tools=tools)

    async def run_agent():
        return (await agents.Runner.run(agent, workload.TASK, max_turns=10**5)).final_output

    return run_agent
