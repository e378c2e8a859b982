import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import engine
from engine.language.errors import UsageError
from engine.runtime.data_directory import ensure_data_directory
from engine.runtime.memory_store import generate_unnamed_session
from engine.stdlib_tools.memory import recall, remember
from support.machines import FakeModel, write_test_file


def remember_all(harness, *texts, **arguments):
    return [harness.call_tool(remember, text=text, **arguments)["id"] for text in texts]


def recall_texts(harness, query, **arguments):
    return [memory["text"] for memory in harness.call_tool(recall, query=query, **arguments)["memories"]]


def test_results_are_ordered_by_rank_then_recency(harness):
    remember_all(harness, "likes green tea", "hates black tea", "sells iced tea", "owns a cat", "has a teapot")
    assert recall_texts(harness, "Green tea?") == ["likes green tea", "sells iced tea", "hates black tea"]
    assert recall_texts(harness, "Green tea?", limit=1) == ["likes green tea"]


def test_limit_applies_within_scope(harness):
    remember_all(harness, "some old note about tea", scope="a")
    remember_all(harness, *(f"tea {number}" for number in range(12)))
    assert recall_texts(harness, "tea", scope="a", limit=1) == ["some old note about tea"]
    assert len(recall_texts(harness, "tea")) == 10
    assert recall_texts(harness, "tea", scope="%") == []


@pytest.mark.parametrize("query", ['"tea', "NOT tea", "tea AND x", "x:tea", "NEAR(tea", "-tea^", "x\0tea", "❤️tea"])
def test_query_is_not_parsed_as_fts_syntax(harness, query):
    remember_all(harness, "tea", "coffee")
    assert recall_texts(harness, query) == ["tea"]


@pytest.mark.parametrize("query", ["", " ?! ", "*", "te*", '""'])
def test_query_without_common_words_returns_nothing(harness, query):
    remember_all(harness, "tea")
    assert recall_texts(harness, query) == []


@pytest.mark.parametrize(
    ("query", "text"), [("NAIVE", "naïve"), ("nai\u0308ve", "naïve"), ("чай", "Чай"), ("चाय", "चाय")]
)
def test_matching_ignores_case_and_accents_in_any_script(harness, query, text):
    remember_all(harness, "naïve", "Чай", "चाय", "चाचा")
    assert recall_texts(harness, query) == [text]


def test_matching_ignores_word_endings_and_splits_identifiers(harness):
    remember_all(harness, "set maxRetryLimit to 3", "likes tea")
    assert recall_texts(harness, "retries") == ["set maxRetryLimit to 3"]


def test_recall_does_not_create_data_directory(harness):
    assert recall_texts(harness, "tea") == []
    assert not harness.data_directory.exists()


def test_newer_schema_version_is_rejected_and_unmodified(harness):
    remember_all(harness, "tea")
    with closing(sqlite3.connect(harness.data_directory / "memory.db")) as database:
        database.execute("PRAGMA user_version = 3")
    before = (harness.data_directory / "memory.db").read_bytes()
    assert "upgrade" in harness.assert_error(remember, text="more").message
    assert "format 3" in harness.assert_error(recall, query="tea").message
    assert (harness.data_directory / "memory.db").read_bytes() == before


def test_format_1_default_scope_is_migrated_to_shared(harness):
    harness.data_directory.mkdir()
    path = shutil.copy(Path(__file__).parents[1] / "formats/store/home/memory.db", harness.data_directory)
    with closing(sqlite3.connect(path)) as database, database:
        rows = [("", "green tea"), ("", "black tea"), ("shared", "black tea")]
        database.executemany("INSERT INTO memories (scope, text) VALUES (?, ?)", rows)
    assert recall_texts(harness, "tea") == []
    assert recall_texts(harness, "tea", scope="shared") == ["black tea", "green tea"]
    assert recall_texts(harness, "sevens", scope="sums") == ["Six sevens are 42."]
    assert remember_all(harness, "green tea", scope="shared") == [2]
    with closing(sqlite3.connect(path)) as database:
        database.execute("INSERT INTO words (words, rank) VALUES ('integrity-check', 1)")


def run_memory_machine(name, text, scope=None, **options):
    """Remember `text`, and return every memory that the run can recall."""
    source = f"""
        machine: {name}
        inputs: {{text: string, "scope?": string}}
        steps:
          - {{call: std/recall, with: {{query: other}}}}
          - {{call: std/remember, with: {{text: "note {{{{ input.text }}}}", scope: "{{{{ input.scope }}}}"}}}}
          - {{call: std/recall, with: {{query: note, scope: "{{{{ input.scope }}}}"}}}}
    """
    result = engine.load(write_test_file(source, f"{name}.yaml")).run({"text": text, "scope": scope}, **options)
    return sorted(memory["text"].removeprefix("note ") for memory in result.output["memories"])


def test_default_scope_is_the_machine_and_its_named_session():
    assert run_memory_machine("a", "1", session="alice") == ["1"]
    assert run_memory_machine("a", "2", session="bob") == ["2"]
    assert run_memory_machine("b", "3", session="alice") == ["3"]
    assert run_memory_machine("a", "4") == ["4"]
    assert run_memory_machine("a", "5", session="alice") == ["1", "5"]
    assert run_memory_machine("a", "6", session=generate_unnamed_session()) == ["4", "6"]


def test_explicit_scope_is_shared_and_cannot_name_a_default_scope():
    run_memory_machine("a", "1", session="alice")
    assert run_memory_machine("a", "2", '["a","alice"]', session="alice") == ["2"]
    assert run_memory_machine("b", "3", '["a","alice"]') == ["2", "3"]


def test_model_cannot_choose_the_scope():
    source = "machine: a\nsteps: [{ask: Hello., tools: [std/remember, std/recall]}]"
    engine.load(write_test_file(source, "a.yaml")).run(model=(model := FakeModel("Hello.")))
    assert [list(tool.parameters["properties"]) for tool in model.requests[0].tools] == [["text"], ["query", "limit"]]


def test_run_without_a_store_creates_no_file(tmp_path):
    paths = set(tmp_path.rglob("*"))
    assert run_memory_machine("a", "1", store=None) == ["1"]
    assert run_memory_machine("a", "2", store=None) == ["2"]
    assert set(tmp_path.rglob("*")) - paths == {tmp_path / "a.yaml"}


def test_corrupt_database_is_a_tool_error(harness):
    harness.write_files({"store/memory.db": "plain text " * 50})
    assert "not a database" in harness.assert_error(recall, query="tea").message


def test_concurrent_processes_share_a_new_database(harness, tmp_path):
    script = """
        import sys
        from pathlib import Path
        from engine.runtime.tool import ToolContext
        from engine.stdlib_tools.memory import remember

        print(flush=True)
        sys.stdin.read()
        for number in range(10):
            remember(ToolContext(Path(), Path(sys.argv[1]), frozenset(), None), f"note {sys.argv[2]}{number}", None)
    """
    command = [sys.executable, write_test_file(script, tmp_path / "writer.py"), harness.data_directory]
    writers = [subprocess.Popen([*command, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE) for name in "abcd"]
    for writer in writers:
        with writer.stdout:
            writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0] * 4
    assert len(recall_texts(harness, "note", limit=100)) == 40
    assert (harness.data_directory / ".gitignore").read_text() == "*\n"


@pytest.mark.parametrize("exists", [False, True])
def test_data_directory_is_private_and_git_ignored(tmp_path, exists):
    data_directory = tmp_path / "deep" / "home"
    if exists:
        data_directory.mkdir(parents=True)
    assert ensure_data_directory(ensure_data_directory(data_directory)) == data_directory
    assert (data_directory / ".gitignore").read_text() == "*\n"
    assert sys.platform == "win32" or data_directory.stat().st_mode & 0o777 == 0o700


def test_non_empty_directory_gets_no_gitignore(harness):
    harness.write_files({"store/thesis.md": "Mine."})
    assert [path.name for path in ensure_data_directory(harness.data_directory).iterdir()] == ["thesis.md"]


@pytest.mark.parametrize("name", ["file", "file/home"])
def test_uncreatable_data_directory_is_a_usage_error(harness, name):
    harness.write_files({"file": ""})
    with pytest.raises(UsageError, match="ENGINE_HOME"):
        ensure_data_directory(harness.root / name)


def test_run_from_before_scopes_keeps_the_shared_scope(monkeypatch):
    run_memory_machine("a", "1", "shared")
    source = "machine: a\nsteps: [{ask_person: Confirm.}, {call: std/recall, with: {query: note}}]"
    with monkeypatch.context() as patch:
        patch.setattr("engine.execution.options.VERSION", None)  # release 0.2.0 stored no version
        paused = engine.load(write_test_file(source, "a.yaml")).run()
    result = engine.resume(paused.run_id, paused.requests[0].answer("yes"))
    assert result.output == {"memories": [{"id": 1, "text": "note 1"}]}
