from contextlib import ExitStack

import pytest

from support.machines import write_test_file
from support.model_server import ModelServer
from support.serving import ServerProcess

TOOLS = '''
from pathlib import Path

def refund(order: str, amount: int) -> str:
    """Refund an order."""
    with Path("refunds").open("a") as refunds:
        refunds.write(f"{order}={amount};")
    return f"refunded {amount}"
'''
MESSAGE = "inputs: {message: string}\n"
MACHINES = {
    "plain": 'steps: [{id: reply, ask: "{{ input.message }}", system: Be brief., conversation: main}]',
    "checked": """steps:
  - ask: "{{ input.message }}"
    ensure: [{that: "'rude' not in output.text", else: Be kind.}]""",
    "drafted": 'steps: [{id: draft, ask: "{{ input.message }}"}, {ask: "Improve {{ steps.draft.text }}"}]',
    "wrapped": 'steps: [{id: draft, ask: "{{ input.message }}"}, {compute: "{{ steps.draft.text | length }} letters"}]',
    "nested": """steps:
  - match: input.message
    when: {a: {fail: never}}
    otherwise: {call: ./plain.yaml, with: "{{ input }}"}""",
    "broken": "steps: [{fail: out of stock}]",
    "survey": "steps: [{id: count, ask_person: How many?, returns: {count: integer}}]",
    "shop": """steps:
  - id: reply
    ask: "{{ input.message }}"
    conversation: main
    tools: [{call: ./tools.py:refund, approve: {editable: [amount]}}]""",
}


@pytest.fixture
def chat_machines():
    write_test_file(TOOLS, "tools.py")
    for name, steps in MACHINES.items():
        write_test_file(MESSAGE + steps, f"{name}.yaml")


@pytest.fixture
def start_servers(chat_machines):
    """Yield a function that returns `engine serve` and its model server, which sends the function's arguments."""
    with ExitStack() as stack:

        def start_with_responses(*responses):
            model = stack.enter_context(ModelServer(*responses))
            server = ServerProcess("serve", ".", "--model", "openai:test", OPENAI_BASE_URL=model.url)
            return stack.enter_context(server), model

        yield start_with_responses
