"""A worker selects examples from the run's snapshot."""

import pytest

from support.machines import write_test_file
from support.model_server import ModelServer

pytestmark = pytest.mark.cluster


def test_worker_sends_the_nearest_example(cluster):
    write_test_file("text,reply\nlate card,card\neuro rate,rate\n", "train.csv")
    with ModelServer("rate") as server:
        machine_file = write_test_file(f"""
            model: {{name: "openai:test", base_url: "{server.url}"}}
            steps: [{{ask: dollar rate, examples: {{data: train.csv, input: text, output: reply, count: 1}}}}]
        """)
        cluster.start_worker()
        assert cluster.run_machine(machine_file).json == {"text": "rate"}
    assert [message["content"] for message in server.requests[0].body["messages"]] == [
        "euro rate",
        "rate",
        "dollar rate",
    ]
