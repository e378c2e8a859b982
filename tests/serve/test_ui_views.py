"""The web page's view models and endpoints, without a browser."""

import asyncio
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings

import engine
from engine.analysis.diagram.builder import END_NODE_ID
from engine.execution.options import generate_run_id
from engine.execution.stored_run import StoredRun
from engine.serve.ui.forms import build_form, parse_form
from engine.serve.ui.run_view import PAGE_SIZE, RunView
from support import commands, generated
from support.agents import CallReply, format_reply
from support.machines import FakeModel, load_test_machine, write_test_file
from support.model_server import ModelServer
from support.serving import ServerProcess


def run_and_load_view(text, inputs=None, **options):
    with suppress(engine.EngineError):
        load_test_machine(text).run(inputs, run_id="it", **options)
    return load_view("it")


def load_view(run_id):
    return asyncio.run(RunView.from_replay(StoredRun(run_id)))


def load_cards(view, row):
    return asyncio.run(view.load_cards(row.key))


def list_rows(view, offset=0, row_filter="all", node_id=None):
    return view.get_page(offset, row_filter, node_id).rows


def load_sections(view, row):
    sections = (section for card in load_cards(view, row) for section in card.sections)
    return {section.label: [(value.name, value.text) for value in section.values] for section in sections}


@pytest.mark.parametrize(
    ("steps", "expected_edges"),
    [
        ("[{id: a, if: 1 > 2, compute: 1}, {id: b, compute: 2}]", "/start>a a>b b>/end"),
        ("[{id: m, match: 1 + 1, when: {1: {id: a, compute: 1}, 2: {id: b, compute: 2}}}]", "/start>m m>b b>/end"),
        ("[{id: f, for_each: range(2), do: {id: a, compute: 1}}]", "/start>f f>a a>f f>/end"),
        ("[{id: f, for_each: range(0), do: {id: a, compute: 1}}]", "/start>f f>/end"),
        ("[{id: p, parallel: [{id: a, compute: 1}, {id: b, compute: 2}]}]", "/start>p p>a p>b a>/end b>/end"),
        ("[{id: a, call: std/calculate, with: {expression: x}, on_error: {id: h, compute: 1}}]", "/start>a a>h h>/end"),
        ("[{id: a, ask_person: Well?}, {id: b, compute: 1}]", "/start>a"),
        (
            "[{id: s, start: x, states: {x: {do: {id: a, compute: 1}, "
            "next: [{if: 1 > 2, to: y}, {to: z}]}, y: {}, z: {}}}]",
            "/start>s s>a a>s/state/z s/state/z>/end",
        ),
    ],
)
def test_path_contains_exactly_the_followed_edges(steps, expected_edges):
    view = run_and_load_view(f"steps: {steps}")
    edges = (view.diagram.edges[index] for index in view.path.edge_indexes)
    assert {f"{edge.source}>{edge.target}" for edge in edges} == set(expected_edges.split())


def test_path_follows_handoffs():
    steps = "steps: [{id: a, ask: Hi., handoffs: [b, c]}, {id: b, ask: Hi., handoffs: [a]}, {id: c, ask: Hi.}]"
    transfers = [format_reply(CallReply(f"transfer_to_{name}"), "native") for name in "ba"]
    view = run_and_load_view(steps, model=FakeModel(*transfers, "Done."))
    edges = (view.diagram.edges[index] for index in view.path.edge_indexes)
    assert {f"{edge.source}>{edge.target}" for edge in edges} == {"/start>a", "a>b", "b>a", "a>/end"}


@settings(max_examples=30)
@given(generated.generate_machines(races=True))
def test_every_row_has_cards_and_the_path_reaches_every_executed_step(machine):
    run_id = generate_run_id()
    with suppress(engine.EngineError):
        generated.load_generated_machine(machine).run(generated.INPUTS, model=generated.FakeBackend(0), run_id=run_id)
    view = load_view(run_id)
    keys = [row.key for row in list_rows(view)]
    assert len(set(keys)) == len(keys) > 0
    assert all(load_cards(view, row) for row in list_rows(view) if row.kind != "iteration")
    edges = [view.diagram.edges[index] for index in view.path.edge_indexes]
    if not list_rows(view, row_filter="failed"):  # an error can leave a block where the diagram has no edge
        assert {*view.path.visit_counts, END_NODE_ID} <= {edge.target for edge in edges}


def test_step_row_shows_its_prompt_response_and_accumulator_changes():
    text = """
        steps:
          - id: think
            while: loop.n < 2
            accumulate: {n: 0, seen: [], goal: same}
            do:
              - {id: say, system: Be brief., ask: "Round {{ loop.n }}"}
              - {compute: {n: "{{ loop.n + 1 }}", seen: "{{ loop.seen + [steps.say.text] }}"}}
    """
    view = run_and_load_view(
        text, model=FakeModel("one", engine.Message("assistant", "two", reasoning="Hm."), usage=engine.Usage(3, 4))
    )
    assert [row.title for row in list_rows(view)] == [
        "think",
        *(["iteration 1", "say", "compute", "iteration 2", "say", "compute"]),
    ]
    assert (list_rows(view)[0].usage.tokens, list_rows(view)[4].summary) == (14, "changed n, seen")
    assert load_sections(view, list_rows(view, node_id="say")[1]) == {
        "System": [("", "Be brief.")],
        "Prompt": [("", "Round 1")],
        "Reasoning": [("", "Hm.")],
        "Answer": [("", "two")],
        "Output": [("text", "two")],
        "n": [("before", "1"), ("after", "2")],
        "seen": [("appended", '["two"]')],
        "Unchanged (1)": [("goal", "same")],
    }


def test_agent_model_calls_and_tool_calls_are_separate_rows():
    call = engine.Message("assistant", tool_calls=(engine.ToolCall("1", "calculate", {"expression": "6*7"}),))
    view = run_and_load_view(
        "steps: [{id: agent, ask: Work it out., tools: [std/calculate]}]", model=FakeModel(call, "42")
    )
    assert [row.kind for row in list_rows(view)] == ["ask", "model", "tool", "model"]
    assert load_sections(view, *list_rows(view, row_filter="tool")) == {
        "Arguments": [("expression", "6*7")],
        "Result": [("result", "42")],
    }
    assert load_sections(view, list_rows(view)[-1])["Earlier messages (2)"][0] == ("user", "Work it out.")


def test_timeline_shows_attempts_errors_and_called_machines():
    write_test_file(
        "inputs: {n: integer}\nsteps: [{id: inner, call: std/calculate, with: {expression: '1/{{ input.n }}'}}]",
        "sub.yaml",
    )
    view = run_and_load_view(
        "steps: [{id: ok, compute: 1}, {id: outer, call: ./sub.yaml, with: {n: 0}, retry: 2, on_error: continue}]"
    )
    assert [row.title for row in list_rows(view)] == ["ok", "outer", "outer.inner", "attempt 2", "outer.inner"]
    outer, inner, _ = list_rows(view, row_filter="failed")
    assert load_sections(view, outer)["Arguments"] == [("n", "0")]
    assert "Tool error" in load_sections(view, inner)


def test_rows_and_cards_are_redacted(monkeypatch):
    monkeypatch.setenv("PASSWORD", "swordfish")
    text = """
        secrets: [PASSWORD]
        inputs: {message: string}
        steps:
          - {call: std/calculate, with: {expression: "{{ secrets.PASSWORD }}"}, on_error: continue}
          - {while: not loop.text, accumulate: {text: ""}, do: {compute: {text: "{{ input.message }}"}}}
    """
    view = run_and_load_view(text, {"message": "it is swordfish"})
    rendered = str([(row, load_cards(view, row)) for row in list_rows(view)])
    assert ("swordfish" in rendered, "it is [secret PASSWORD]" in rendered) == (False, True)


def test_long_timeline_is_paginated():
    view = run_and_load_view("steps: [{id: each, for_each: range(10000), do: {id: one, compute: '{{ item }}'}}]")
    last = view.get_page(10**9, "all", "one")
    assert (last.total, len(last.rows), last.rows[-1].summary, view.path.visit_counts["one"]) == (
        10000,
        PAGE_SIZE,
        "9999",
        10000,
    )


def test_memory_grows_linearly_with_a_growing_history():
    text = """
        inputs: {iterations: integer}
        steps:
          - while: loop.seen | length < input.iterations
            max_iterations: 1000
            accumulate: {seen: []}
            do:
              - {id: say, ask: "So far: {{ loop.seen }}"}
              - {compute: {seen: "{{ loop.seen + [steps.say.text] }}"}}
    """

    def measure_peak_memory(iterations):
        run_id = (
            load_test_machine(text)
            .run({"iterations": iterations}, model=FakeModel(*["word " * 20] * iterations))
            .run_id
        )
        tracemalloc.start()
        view = load_view(run_id)
        last = load_sections(view, list_rows(view, 10**9, node_id="say")[-1])
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert last["Prompt"][0][1].count("word") == 20 * (iterations - 1)
        assert last["seen"] == [("appended", f'[\n  "{"word " * 20}"\n]')]
        return peak_bytes

    assert measure_peak_memory(600) < 5 * measure_peak_memory(150)


def test_timeline_and_run_time_exclude_waiting_for_a_user():
    class SlowUser:
        async def answer(self, prompt, returns):
            await asyncio.sleep(0.05)
            return {"text": "Yes"}

    view = run_and_load_view("steps: [{ask_person: Well?}]", person=SlowUser())
    page = view.get_page(0, "all", None)
    (question,) = (record for record in view.run.history.records if record.kind == "question" and record.is_final)
    assert page.rows[0].span[1] <= page.seconds == view.run.history.seconds
    assert page.seconds + question.seconds == pytest.approx(
        view.run.history.records[-1].timestamp - view.run.history.records[1].timestamp, abs=1e-3
    )


def test_form_fields_are_parsed_as_the_declared_types():
    fields = "{code: string, n?: integer, sure: boolean, size?: {enum: [1, big]}, tags: [string], note?: string}"
    schema = load_test_machine(f"inputs: {fields}\nsteps: [{{compute: 1}}]").linked_program.program.inputs.schema
    assert [field.control for field in build_form(schema)] == ["text", "number", "choice", "choice", "json", "text"]
    submitted = {"code": "007", "n": "007", "sure": "false", "size": "1", "tags": '["a"]', "note": ""}
    assert parse_form(schema, submitted) == {"code": "007", "n": 7, "sure": False, "size": 1, "tags": ["a"]}


def test_static_files_are_public_and_data_requires_the_token(machines):
    write_test_file("steps: [{compute: 1}]", "elsewhere/private.yaml")
    with ServerProcess("ui", "double.yaml") as server:
        page = server.http.get("/", headers={"Authorization": ""})
        assert (page.status_code, "default-src 'none'" in page.headers["content-security-policy"]) == (200, True)
        assert server.http.get("/", headers={"Host": "other.example"}).status_code == 403
        for path in ("/ui/machines", "/ui/machine-names", "/runs"):
            assert server.http.get(path, headers={"Authorization": ""}).status_code == 401
        assert (
            server.http.get("/ui/machine", params={"file": Path("elsewhere/private.yaml").resolve()}).status_code == 404
        )


def test_delta_stream_contains_model_text_and_no_step_outputs(machines):
    file = write_test_file(
        "steps: [{compute: large_output}, {ask: Hello?}, {call: ./gate.py:hold, with: {name: open}}]"
    ).resolve()
    with (
        ModelServer("Hi.") as model,
        ServerProcess("ui", "--model", "openai:test", OPENAI_BASE_URL=model.url) as server,
    ):
        run_id = server.http.post("/ui/machine/runs", params={"file": file}).json()["run_id"]
        with server.http.stream("GET", f"/ui/runs/{run_id}/deltas") as response:
            Path("open").touch()
            body = response.read().decode()
    assert ('"text":"Hi."' in body, "step_finished" in body, "large_output" in body) == (True, True, False)


def test_edited_machine_is_reloaded_without_a_restart():
    file = write_test_file("steps: [{compute: 1}]").resolve()
    with ServerProcess("ui") as server:
        write_test_file("steps: [{compute: '{{ input.nope }}'}]")
        (diagnostic,) = server.http.get("/ui/machines").json()[0]["diagnostics"]
        assert (diagnostic["severity"], diagnostic["position"][:12]) == ("error", "case.yaml:2:")
        assert server.http.post("/ui/machine/runs", params={"file": file}).status_code == 409
        write_test_file("steps: [{compute: 2}]")
        run_id = server.http.post("/ui/machine/runs", params={"file": file}).json()["run_id"]
        assert server.get_run(run_id, wait=True)["output"] == 2


def test_resumed_run_requires_its_own_dotenv_and_keeps_its_options():
    write_test_file("A=1", "other/.env")
    commands.run_cli("run", write_test_file("steps: [{ask_person: Well?}]", "other/far.yaml"), "--run-id", "far")
    near = write_test_file("steps: [{ask_person: Well?}, {call: std/write_file, with: {path: a, content: b}}]")
    commands.run_cli("run", near, "--run-id", "near")
    with ServerProcess("ui", "--allow", "write") as server:
        assert "other/.env" in server.post_reply("far", "2", "answer", "Yes").json()["detail"]
        assert server.post_reply("near", "2", "answer", "Yes", wait=True).json()["requests"][0]["kind"] == "approval"
