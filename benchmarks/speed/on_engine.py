"""The engine, through its public API."""

from pathlib import Path

import engine

SCRIPT_DIRECTORY = Path(__file__).parent


def create_agent(model):
    machine = engine.load(SCRIPT_DIRECTORY / "agent.yaml")

    async def run_agent():
        return (await machine.arun(model=f"openai:{model}")).output["text"]

    return run_agent


def create_loop(iterations, store_directory, idempotent=True):
    path = SCRIPT_DIRECTORY / "loop.yaml"
    if not idempotent:
        text = path.read_text().replace("idempotent: true", "idempotent: false")
        path = Path("synced.yaml")
        path.write_text(text)
    machine = engine.load(path)
    return lambda: machine.run({"iterations": iterations}, store=store_directory).output["history"]
