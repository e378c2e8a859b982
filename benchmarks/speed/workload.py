"""The prompts, the tool and the expected results that all frameworks share."""

import os

INSTRUCTIONS = "You are a careful adder."
TASK = "Keep adding one, with the tool."
SCHEMA = {"type": "object", "properties": {name: {"type": "integer"} for name in "ab"}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds two integers.", "parameters": SCHEMA}}]
BASE_URL = os.environ.get("OPENAI_BASE_URL")
# 500 concurrent agents can exceed a client's default timeout.
CLIENT_OPTIONS = {"base_url": BASE_URL, "max_retries": 0, "timeout": 900}

recorded_sums = []  # one per tool call


def add_and_record(a, b):
    recorded_sums.append(a + b)
    return recorded_sums[-1]


async def add(a: int, b: int) -> int:
    """Adds two integers."""
    return add_and_record(a, b)


def format_history_entry(total):
    """Return the 200 bytes that one loop iteration appends to its history."""
    return f"{'.' * 190}{total + 1_000_000_000}"
