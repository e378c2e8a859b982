"""`engine eval --temporal`."""

from pathlib import Path

import pytest

from support.commands import run_cli
from support.machines import write_test_file
from support.model_server import ModelServer

pytestmark = pytest.mark.cluster


def test_rows_and_judges_run_on_workers_with_assumptions_and_the_cache(cluster):
    with ModelServer("Yes.") as server:
        model = f'model: {{name: "openai:test", base_url: "{server.url}"}}'
        write_test_file(f"{model}\nsteps: [{{ask: Polite}}, {{compute: {{score: 0.5}}}}]", "judge.yaml")
        write_test_file("n\n1\n2\n", "rows.csv")
        file = write_test_file(f"""
            inputs: {{n: integer}}
            {model}
            steps:
              - {{call: std/write_file, with: {{path: written, content: a}}}}
              - {{id: reply, ask: "{{{{ input.n }}}}"}}
            evals:
              - eval: replies
                data: rows.csv
                assuming: {{write_file: {{path: written, bytes: 1}}}}
                scores: {{called: calls.reply | length == 1, polite: {{call: ./judge.yaml}}}}
        """)
        cluster.start_worker()
        for _ in range(2):
            options = ("--format", "json", "--budget", "model_calls=4", "--temporal", cluster.address)
            [variant] = run_cli("eval", file, *options).json["variants"]
            assert [score["mean"] for score in variant["scores"].values()] == [1, 0.5]
            assert len(server.requests) == 3
    assert (variant["usage"]["cache_hits"], variant["judge_usage"]["cache_hits"]) == (2, 2)
    assert not Path("written").exists()
