"""LangGraph. The durable loop stores its history in a delta channel, which is its fastest and smallest option."""

import operator
import sqlite3
from typing import Annotated, TypedDict

import workload
lazy from langchain.agents import create_agent as create_langchain_agent
lazy from langchain_openai import ChatOpenAI
lazy from langgraph.channels import DeltaChannel
lazy from langgraph.checkpoint.sqlite import SqliteSaver
lazy from langgraph.graph import END, StateGraph


def create_agent(model):
    chat_model = ChatOpenAI(model=model, use_responses_api=False, **workload.CLIENT_OPTIONS)
    graph = create_langchain_agent(chat_model, tools=[workload.add], system_prompt=workload.INSTRUCTIONS)

    async def run_agent():
        messages = [{"role": "user", "content": workload.TASK}]
        final_state = await graph.ainvoke({"messages": messages}, {"recursion_limit": 10**5})
        return final_state["messages"][-1].content

    return run_agent


def create_loop(iterations, store_directory):
    def extend_history(history, updates):
        return [*history, *(entry for update in updates for entry in update)]

    history_channel = DeltaChannel(extend_history) if store_directory else operator.add

    class LoopState(TypedDict):
        history: Annotated[list, history_channel]
        count: int
        plan: dict
        total: int

    def plan_call(state):
        return {"plan": {"action": "act" if state["count"] < iterations else END, "a": state["count"], "b": 1}}

    def call_tool(state):
        return {"total": workload.add_and_record(state["plan"]["a"], state["plan"]["b"])}

    def record_result(state):
        return {"count": state["count"] + 1, "history": [workload.format_history_entry(state["total"])]}

    builder = StateGraph(LoopState).add_node("reason", plan_call).set_entry_point("reason")
    builder.add_sequence([("act", call_tool), ("observe", record_result)])
    builder.add_conditional_edges("reason", lambda state: state["plan"]["action"], ["act", END])
    builder.add_edge("observe", "reason")
    checkpointer = None
    if store_directory:
        checkpointer = SqliteSaver(sqlite3.connect(store_directory / "runs.db", check_same_thread=False))
    graph = builder.compile(checkpointer)
    config = {"configurable": {"thread_id": "one"}, "recursion_limit": 10**6}
    return lambda: graph.invoke({"history": [], "count": 0}, config)["history"]
