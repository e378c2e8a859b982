"""FlatMachines with minimal overhead: the loop uses Python hooks, no templates and the fewest checkpoints."""

import asyncio

import flatmachines
import workload
lazy from flatagents.tools import ToolResult


def build_spec(kind, **data):
    return {"spec": kind, "spec_version": flatmachines.__version__, "data": data}


def build_persistence_config(store_directory):
    if store_directory:
        database_path = str(store_directory / "runs.db")
        return {"enabled": True, "backend": "sqlite", "db_path": database_path, "checkpoint_on": ["execute"]}
    return {"enabled": False, "backend": "memory", "checkpoint_on": []}


def create_agent(model):
    class AddToolProvider:
        def get_tool_definitions(self):
            return workload.TOOLS

        async def execute_tool(self, name, call_id, arguments):
            return ToolResult(content=f"{workload.add_and_record(**arguments)}")

    model_profiles = {"only": {"provider": "openai", "name": model, "base_url": workload.BASE_URL}}
    profile = build_spec("flatprofile", default="only", model_profiles=model_profiles)
    agent = build_spec("flatagent", profile=profile, prompt={"system": workload.INSTRUCTIONS, "user": workload.TASK})
    states = {
        "ask": {
            "type": "initial",
            "agent": "adder",
            "tool_loop": True,
            "output_to_context": {"text": "output.content"},
            "transitions": [{"to": "end"}],
        },
        "end": {"type": "final", "output": {"text": "context.text"}},
    }
    persistence = build_persistence_config(None)
    config = build_spec("flatmachine", name="agent", agents={"adder": agent}, states=states, persistence=persistence)

    async def run_agent():
        return (await flatmachines.FlatMachine(config_dict=config, tool_provider=AddToolProvider()).execute())["text"]

    return run_agent


def create_loop(iterations, store_directory):
    class LoopHooks(flatmachines.MachineHooks):
        def on_action(self, state, action, context):
            match action:
                case "reason":
                    context.update(action="add" if context["count"] < iterations else "stop", a=context["count"], b=1)
                case "act":
                    context["total"] = workload.add_and_record(context["a"], context["b"])
                case "observe":
                    context["count"] += 1
                    context["history"].append(workload.format_history_entry(context["total"]))
            return context

    transitions = {
        "reason": [{"to": "act", "condition": "context.action == 'add'"}, {"to": "end"}],
        "act": [{"to": "observe"}],
        "observe": [{"to": "reason"}],
    }
    states = {name: {"hooks": "all", "action": name, "transitions": transitions[name]} for name in transitions}
    states["reason"]["type"] = "initial"
    states["end"] = {"type": "final", "output": {"history": "context.history"}}
    registry = flatmachines.HooksRegistry()
    registry.register("all", LoopHooks)
    config = build_spec(
        "flatmachine",
        states=states,
        name="loop",
        context={"history": [], "count": 0},
        persistence=build_persistence_config(store_directory),
    )
    machine = flatmachines.FlatMachine(config_dict=config, hooks_registry=registry)
    return lambda: asyncio.run(machine.execute(max_steps=10**6))["history"]
