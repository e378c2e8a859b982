import json
import subprocess
import sys
from pathlib import Path

import pytest

import engine
from engine.stdlib_tools import file_index
from engine.stdlib_tools.retrieval import search
from support.commands import run_cli
from support.machines import FakeModel, write_test_file
from support.model_server import ModelServer, StubResponse, make_error_response

SYNONYM_GROUPS = (("car", "vehicle"), ("tea", "drink"))


def search_paths(harness, query, **arguments):
    return [passage["path"] for passage in harness.call_tool(search, query=query, **arguments)["passages"]]


@pytest.fixture
def stable_timestamps(monkeypatch):
    monkeypatch.setattr(file_index, "_TIMESTAMP_RESOLUTION_NS", -1_000_000_000)


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("retry limit", "maxRetryLimit = 3"),
        ("retry limit", "MAX_RETRY_LIMIT = 3"),
        ("server", "class HTTPServer: ..."),
        ("httpserver", "class HTTPServer: ..."),
        ("parseHeader", "def parse_header(): ..."),
        ("connections", "connecting"),
        ("东京", "我住在东京都"),
        ('"NEAR( -x* \0 tea', "tea"),
    ],
)
def test_query_matches_word_forms_and_identifier_parts(harness, query, text):
    harness.write_files({"a": text, "b": "unrelated 京剧"})
    assert search_paths(harness, query) == ["a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_passages_cover_the_file_and_cite_their_first_line(harness, encoding):
    lines = [f"word {number} " * (number % 9) for number in range(300)]
    harness.write_files({"a": "\r\n".join(lines).encode(encoding)})
    passages = harness.call_tool(search, query="word", limit=100)["passages"]
    cited_lines = {
        number: line.rstrip()
        for passage in passages
        for number, line in enumerate(passage["text"].split("\n"), passage["line"])
        if line
    }
    assert cited_lines == {number: line.rstrip() for number, line in enumerate(lines, 1) if line}
    assert max(len(passage["text"]) for passage in passages) <= 1000


def test_only_changed_files_are_read_again(harness, monkeypatch, stable_timestamps):
    harness.write_files({"kept": "tea", "edited": "tea", "removed": "tea"})
    assert len(search_paths(harness, "tea")) == 3
    harness.write_files({"edited": "coffee", "added": "tea"})
    (harness.root / "removed").unlink()
    read_paths = []
    read_passages = file_index.read_passages
    monkeypatch.setattr(file_index, "read_passages", lambda *args: read_paths.append(args[1]) or read_passages(*args))
    assert sorted(search_paths(harness, "tea")) == ["added", "kept"]
    assert search_paths(harness, "coffee") == ["edited"]
    assert read_paths == ["added", "edited"]


def test_immediate_edit_of_the_same_size_is_found(harness):
    for word in ("tea", "ale", "gin"):
        harness.write_files({"a": word})
        assert search_paths(harness, word) == ["a"]


def test_nested_gitignore_files_apply_and_can_change(harness):
    harness.write_files(dict.fromkeys(["a.log", "build/a", "src/a.log", "src/b.log", "src/top", "top"], "tea"))
    harness.write_files({".gitignore": "*.log\nbuild/\n/top\n!\n[z-a]", "src/.gitignore": "!a.log"})
    assert sorted(search_paths(harness, "tea")) == ["src/a.log", "src/top"]
    harness.write_files({".gitignore": "src"})
    assert sorted(search_paths(harness, "tea")) == ["a.log", "build/a", "top"]


def test_indexed_files_outside_the_glob_or_read_list_are_not_returned(harness):
    harness.write_files({"docs/a.md": "tea", "src/a.py": "tea", ".github/a": "tea", ".env": "tea", "bin": b"tea\0"})
    (harness.root / "link").hardlink_to(harness.root / ".env")
    assert search_paths(harness, "tea", glob=".github") == [".github/a"]
    assert sorted(search_paths(harness, "tea")) == ["docs/a.md", "src/a.py"]
    assert search_paths(harness, "tea", glob="*.py") == ["src/a.py"]
    harness.set_permissions(read=("docs/**",))
    assert search_paths(harness, "tea") == ["docs/a.md"]
    harness.assert_permission_denied(search, query="tea", glob="../*")


def test_corrupt_index_is_rebuilt(harness):
    harness.write_files({"a": "tea"})
    search_paths(harness, "tea")
    (index_path,) = harness.data_directory.glob("search-*.db")
    index_path.write_text("plain text " * 50)
    assert search_paths(harness, "tea") == ["a"]


def load_search_machine(embeddings="none", header="", later_steps=""):
    write_test_file("A car.", "docs/a.md")
    write_test_file("Some tea.", "docs/b.md")
    source = f"""
        machine: find
        {header}
        inputs: {{query: string}}
        steps:
          - id: search
            call: std/search
            with: {{query: "{{{{ input.query }}}}", glob: docs, embeddings: "{embeddings}"}}
          {later_steps}
    """
    return engine.load(write_test_file(source, "find.yaml"))


def test_run_without_a_store_writes_no_index(tmp_path):
    machine = load_search_machine()
    paths = set(tmp_path.rglob("*"))
    assert machine.run({"query": "tea"}, store=None).output["passages"][0]["path"] == "docs/b.md"
    assert set(tmp_path.rglob("*")) == paths


def test_model_cannot_choose_the_embeddings():
    source = "machine: a\nsteps: [{ask: Hello., tools: [std/search]}]"
    engine.load(write_test_file(source, "a.yaml")).run(model=(model := FakeModel("Hello.")))
    assert list(model.requests[0].tools[0].parameters["properties"]) == ["query", "glob", "limit"]


def make_embedding_response(request):
    """Return one dimension per synonym group, and 10 tokens per text."""
    texts = request.body["input"]
    data = [
        {"index": index, "embedding": [sum(map(text.count, group)) for group in SYNONYM_GROUPS]}
        for index, text in enumerate(texts)
    ]
    body = {"data": data[::-1], "usage": {"prompt_tokens": 10 * len(texts)}}
    return StubResponse([json.dumps(body, indent=1).encode()], headers=(("Content-Type", "application/json"),))


@pytest.fixture
def start_embedding_server(monkeypatch, request):
    def start_server(*stubs):
        server = ModelServer(*stubs, make_embedding_response).__enter__()
        request.addfinalizer(server.__exit__)
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "test-key-123456")
        return server

    return start_server


def test_provider_embeddings_find_a_synonym_and_are_requested_once(start_embedding_server):
    server = start_embedding_server(make_error_response(503, "busy", {"Retry-After": "0"}))
    machine = load_search_machine("openai:text-embedding-3-small")
    result = machine.run({"query": "vehicle"})
    assert [passage["path"] for passage in result.output["passages"]] == ["docs/a.md"]
    assert (result.usage.model_calls, result.usage.tokens, result.usage.cost) == (1, 30, pytest.approx(30 * 0.02e-6))
    write_test_file("A drink.", "docs/a.md")
    assert len(machine.run({"query": "drink"}).output["passages"]) == 2
    assert {request.path for request in server.requests} == {"/v1/embeddings"}
    assert [request.body["input"] for request in server.requests[3:]] == [["docs/a.md\nA drink."], ["drink"]]


def test_token_budget_stops_indexing_and_the_next_run_continues(start_embedding_server):
    server = start_embedding_server()
    load_search_machine("openai:small", "budget: {tokens: 500, model_calls: 1}")
    for number in range(100):
        write_test_file("Text.", f"docs/{number}.md")
    result = run_cli("run", "find.yaml", "vehicle")
    assert result.code != 0 and "tokens=500" in result.err
    assert run_cli("run", "find.yaml", "vehicle").json["passages"][0]["path"] == "docs/a.md"
    assert [len(request.body["input"]) for request in server.requests] == [96, 6, 1]


def test_embedding_usage_survives_a_resume(start_embedding_server):
    server = start_embedding_server()
    later_steps = "- {call: std/write_file, with: {path: out, content: '{{ steps.search.passages[0].path }}'}}"
    load_search_machine("openai:small", later_steps=later_steps)
    run_id = engine.load("find.yaml").run({"query": "vehicle"}).run_id
    result = engine.resume(run_id, allow=["write"])
    assert (result.usage.model_calls, result.usage.tokens, len(server.requests)) == (1, 30, 2)
    assert Path("out").read_text() == "docs/a.md"
    assert "30 tokens" in run_cli("show", run_id).out


def test_secret_reaches_neither_the_index_nor_the_provider(start_embedding_server, monkeypatch):
    server = start_embedding_server()
    monkeypatch.setenv("SERVICE_API_KEY", secret := "swordfish0123456789")
    machine = load_search_machine("openai:small")
    write_test_file("x" * 990 + secret, "docs/c.md")
    machine.run({"query": "tea"})
    (index_path,) = Path().rglob("search-*.db")
    assert b"swordfish" not in index_path.read_bytes() and "swordfish" not in str(server.requests)


def test_invalid_embedding_response_is_a_model_error(start_embedding_server):
    start_embedding_server(StubResponse([b'{"data": []}']))
    load_search_machine("openai:small")
    assert "did not return 2 embeddings" in run_cli("run", "find.yaml", "tea").err


@pytest.mark.model
def test_embedded_model_finds_a_passage_without_a_common_word():
    result = load_search_machine("local").run({"query": "automobile"})
    assert (result.output["passages"][0]["path"], result.usage.model_calls) == ("docs/a.md", 0)


def test_speed_benchmark_runs_on_a_small_workspace():
    script = Path(__file__).parents[2] / "benchmarks/retrieval.py"
    command = [sys.executable, script, "speed", "--files", "50", "--model", "none"]
    assert "after one edit" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
