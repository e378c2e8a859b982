"""A secret is passed to its tool and redacted everywhere else."""

import html
import json
from base64 import b64decode, b64encode, encodebytes
from pathlib import Path
from urllib.parse import quote

import pytest
from yarl import URL

from engine import EngineError, TextDelta, Usage, UsageError
from engine.runtime.redaction.redactor import Redactor
from support.commands import run_cli
from support.machines import FakeModel, load_test_machine, run_cli_subprocess, write_test_file
from support.model_server import ModelServer, make_chunk, make_stream
from support.run_cases import ExpectedError, FakeUser, assert_run_result, parametrize_cases

SECRET = 'swordfish/"a b"'
PLACEHOLDER = "[secret TOKEN]"
SECRET_STEP = "{id: a, call: @note, with: {value: '{{ secrets.TOKEN }}'}}"


@pytest.fixture(autouse=True)
def set_token(monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)


def build_machine_source(*steps):
    return f"secrets: [TOKEN]\nsteps: [{', '.join(steps)}]"


def test_tool_receives_secret_and_later_steps_receive_placeholder():
    assert_run_result(
        build_machine_source(SECRET_STEP, "{compute: {is_redacted: \"{{ steps.a.value == '[secret TOKEN]' }}\"}}"),
        {"is_redacted": True},
        [SECRET],
    )


@pytest.mark.parametrize("filter_text", ["", "| urlencode", "| tojson", "| quote"])
def test_escaped_secret_is_redacted_in_events_approvals_and_prompts(filter_text):
    events = []
    user = FakeUser(True)
    model = FakeModel("ok")
    call = f"{{id: a, call: @note, approve: true, with: {{value: 'is {{{{ secrets.TOKEN {filter_text} }}}}'}}}}"
    ask = "{ask: '{{ steps.a }} {{ input.text }}', system: '{{ input.text }}'}"
    machine = f"inputs: {{text: string}}\n{build_machine_source(call, ask)}"
    assert_run_result(
        machine, {"text": "ok"}, inputs={"text": SECRET}, on_event=events.append, person=user, model=model
    )
    for text in map(repr, (events, user.requests, model.requests)):
        assert PLACEHOLDER in text
        assert "swordfish" not in text


@parametrize_cases(
    {
        "a tool's error": (
            "{call: std/read_file, with: {path: '{{ secrets.TOKEN }}'}}",
            ExpectedError("tool", PLACEHOLDER),
        ),
        "an invalid argument": (
            "{call: std/sleep, with: {seconds: '{{ [secrets.TOKEN, 1][0 * 1] }}'}}",
            ExpectedError("input", PLACEHOLDER),
        ),
        "file content": ("{call: std/read_file, with: {path: data.txt}}", {"content": PLACEHOLDER}),
        "a called machine's result": (
            "{call: ./inner.yaml, with: {text: '{{ secrets.TOKEN }}'}}",
            {PLACEHOLDER: [f"<{PLACEHOLDER}>"]},
        ),
    }
)
def test_secret_is_redacted_in_errors_and_outputs(case):
    write_test_file(SECRET, "data.txt")
    write_test_file(
        "inputs: {text: string}\nsteps: [{compute: \"{{ {input.text: ['<' ~ input.text ~ '>']} }}\"}]", "inner.yaml"
    )
    assert_run_result(build_machine_source(case[0]), case[1])


def test_truncated_secret_is_redacted(monkeypatch):
    monkeypatch.setenv("TOKEN", "swordfish" + "x" * 150)
    step = "{call: std/sleep, with: {seconds: '{{ [secrets.TOKEN, 1][0 * 1] }}'}}"
    assert_run_result(build_machine_source(step), ExpectedError("input", PLACEHOLDER))


@pytest.mark.parametrize("value", [None, ""])
@pytest.mark.parametrize(
    "machine", [build_machine_source(SECRET_STEP), "- {call: @note, with: {value: 1}}\n- call: ./inner.yaml"]
)
def test_unset_secret_fails_before_any_step(machine, value, monkeypatch):
    write_test_file(build_machine_source("{compute: 1}"), "inner.yaml")
    if value is None:
        monkeypatch.delenv("TOKEN")
    else:
        monkeypatch.setenv("TOKEN", value)
    assert_run_result(machine, ExpectedError("input", "TOKEN"), [])


def test_subprocess_receives_secret_only_through_env_input():
    shell = "{call: std/shell, with: {command: 'echo \"$TOKEN,$GIVEN\"', env: {GIVEN: '{{ secrets.TOKEN }}'}}, id: a}"
    assert_run_result(
        build_machine_source(shell, "{compute: '{{ steps.a.stdout }}'}"), f",{PLACEHOLDER}\n", allow=["shell"]
    )


def test_undeclared_api_key_is_redacted(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "key-0123456789")
    write_test_file("key-0123456789", "data.txt")
    assert_run_result("- {call: std/read_file, with: {path: data.txt}}", {"content": "[secret SOME_API_KEY]"})


@pytest.mark.parametrize(
    ("machine", "inputs"),
    [
        ("inputs: {a: string}\nsteps: [{compute: '{{ input.a }}'}]", {"a": "key-0123456789"}),
        ("steps: [{compute: key-0123456789}]", {}),
        ("secrets: [SOME_API_KEY]\nsteps: [{call: ./inner.yaml, with: {a: '{{ secrets.SOME_API_KEY }}'}}]", {}),
        (
            "secrets: [SOME_API_KEY]\n"
            "steps: [{call: std/sleep, with: {seconds: '{{ [secrets.SOME_API_KEY, 1][0 * 1] }}'}, on_error: continue}]",
            {},
        ),
    ],
)
def test_secret_from_any_source_is_redacted_in_events(machine, inputs, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "key-0123456789")
    write_test_file("inputs: {a: string}\nsteps: [{compute: '{{ input.a }}'}]", "inner.yaml")
    load_test_machine(machine).run(inputs, on_event=(events := []).append)
    assert "[secret SOME_API_KEY]" in repr(events)
    assert "0123456789" not in repr(events)


SPECIAL_SECRET = "swordfish/é+&=\"' <marlin>~(x)"
KEY_FILE = "-----BEGIN KEY-----\nMIIEvQIBADswordfish\nb3BlbnNza+marlin/C1r\n-----END KEY-----"


@pytest.mark.parametrize(
    "escape",
    [
        json.dumps,
        html.escape,
        lambda text: json.dumps(json.dumps(text).replace("/", "\\/")),
        lambda text: str(URL("/").with_query(k=text)),
        lambda text: quote(quote(text)).lower(),
        lambda text: repr(text.encode()),
    ],
)
def test_secret_is_redacted_under_any_escaping(escape):
    redacted = Redactor({"TOKEN": SPECIAL_SECRET}).redact({"body": escape(SPECIAL_SECRET)})["body"]
    assert PLACEHOLDER in redacted and "swordfish" not in redacted and "marlin" not in redacted


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_secret_is_redacted_in_basic_authorization_header(user):
    [redacted] = Redactor({"TOKEN": SPECIAL_SECRET}).redact([b64encode(f"{user}:{SPECIAL_SECRET}".encode()).decode()])
    assert PLACEHOLDER in redacted and len(redacted) <= len(PLACEHOLDER) + 10


@pytest.mark.parametrize(
    "step",
    [
        "{call: std/grep, with: {pattern: ., glob: data.txt}}",
        "{call: std/read_file, with: {path: data.txt, offset: 2, limit: 2}}",
    ],
)
def test_each_line_of_multiline_secret_is_redacted(step, monkeypatch):
    monkeypatch.setenv("TOKEN", KEY_FILE)
    write_test_file(KEY_FILE, "data.txt")
    text = repr(load_test_machine(build_machine_source(step)).run().output)
    assert text.count(PLACEHOLDER) == 2 and "swordfish" not in text and "marlin" not in text


def test_secret_suffix_is_redacted_in_truncated_command_output(monkeypatch):
    monkeypatch.setenv("TOKEN", "0123456789-swordfish")
    command = {"command": "printf %s%0990d $TOKEN 0; exit 1", "env": {"TOKEN": "{{ secrets.TOKEN }}"}}
    assert_run_result(
        build_machine_source(json.dumps({"call": "std/shell", "with": command})),
        ExpectedError("tool", f"…{PLACEHOLDER}00"),
        allow=["shell"],
    )


def test_api_key_env_variable_is_redacted(monkeypatch):
    monkeypatch.setenv("GATEWAY", "key-0123456789")
    write_test_file("key-0123456789", "data.txt")
    model = "model: {name: local, fallback: [{name: 'openai:a', api_key_env: GATEWAY}]}"
    assert_run_result(
        f"{model}\nsteps: [{{call: std/read_file, with: {{path: data.txt}}}}]", {"content": "[secret GATEWAY]"}
    )


@pytest.mark.parametrize(
    "call",
    [
        "std/write_file, with: {path: copy.txt, content: '{{ steps.read.content }}'}",
        "std/write_file, with: {path: data.txt, content: '# Title {{ steps.read.content }}'}",
        "std/write_file, with: {path: data.txt, content: '{{ steps.read.content | urlencode }}', append: true}",
        "std/edit_file, with: {path: data.txt, old: 'key =', new: '{{ steps.read.content }}'}",
        "std/shell, with: {command: [tee, copy.txt], stdin: '{{ steps.read.content }}'}",
        "std/http, with: {url: '{{ input.url }}', json: {items: ['{{ steps.read.content }}']}}",
        "std/remember, with: {text: '{{ steps.read.content }}'}",
        "'support.run_cases:note', with: {value: '{{ steps.read.content }}'}",
    ],
)
def test_placeholder_is_rejected_as_a_tool_argument(call, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "key-0123456789")
    path = write_test_file("key = key-0123456789", "data.txt")
    machine = load_test_machine(f"""
        inputs: {{url: string}}
        permissions: {{http: [127.0.0.1]}}
        steps: [{{id: read, call: std/read_file, with: {{path: data.txt}}}}, {{call: {call}}}]
    """)
    with ModelServer() as server, pytest.raises(EngineError, match=r"not called: .* \[secret SOME_API_KEY\]"):
        machine.run({"url": server.url})
    assert (path.read_text(), Path("copy.txt").exists(), server.requests) == ("key = key-0123456789", False, [])


def test_attachment_with_a_secret_is_rejected():
    Path("report.pdf").write_text(f"%PDF-1.7 {SECRET}")
    source = build_machine_source("{ask: Summarize., attach: report.pdf}")
    with pytest.raises(EngineError, match="contains the secret TOKEN"):
        load_test_machine(source).run(model=FakeModel())


@pytest.mark.parametrize(("secret", "parse"), [("73914862", "int"), ("073914862", "int"), ("73914862.50", "float")])
def test_secret_returned_as_a_number_is_redacted(secret, parse, monkeypatch, tmp_path):
    monkeypatch.setenv("TOKEN", secret)
    write_test_file(f"def parse(text: str):\n    return {{'values': [{parse}(text), 7, True]}}\n", f"to_{parse}.py")
    step = f"{{call: './to_{parse}.py:parse', with: {{text: '{{{{ secrets.TOKEN }}}}'}}}}"
    events = []
    result = load_test_machine(build_machine_source(step)).run(on_event=events.append, store=tmp_path / "runs")
    assert result.output == {"values": [PLACEHOLDER, 7, True]}
    assert "73914862" not in repr(events)
    assert not any(b"73914862" in path.read_bytes() for path in (tmp_path / "runs").glob("runs.db*"))


def test_secret_as_a_numeric_input_is_rejected_before_storage(monkeypatch):
    monkeypatch.setenv("TOKEN", "4711")
    machine = load_test_machine("inputs: {pins: [integer]}\n" + build_machine_source("{compute: 1}"))
    with pytest.raises(UsageError, match=r"`pins` contains \[secret TOKEN\] as a number"):
        machine.run({"pins": [1, 4711]})


def test_numeric_secret_does_not_change_token_counts():
    assert Redactor({"TOKEN": "4711"}).redact(Usage(input_tokens=4711)) == Usage(input_tokens=4711)


@pytest.mark.parametrize("secret", ["swordfish-0a1b2c3d", "".join(f"{number}?>" for number in range(60))])
def test_secret_is_redacted_in_single_lines_of_wrapped_base64(secret):
    for offset in range(57):
        lines = encodebytes(b"x" * offset + secret.encode() + b"y" * 200).decode().splitlines()
        redacted = Redactor({"TOKEN": secret}).redact_tool_output([{"text": line} for line in lines])
        visible = b"".join(b64decode(item["text"]) for item in redacted if PLACEHOLDER not in item["text"])
        assert len(visible.strip(b"xy")) <= 5 and visible.endswith(b"y" * 100)


def test_grep_does_not_return_lines_of_an_encoded_secret(monkeypatch):
    monkeypatch.setenv("TOKEN", LONG_SECRET)
    Path("data.b64").write_bytes(encodebytes(LONG_SECRET.encode()))
    result = load_test_machine(build_machine_source("{call: std/grep, with: {pattern: ., glob: '*.b64'}}")).run()
    assert [match["text"].rstrip("=") for match in result.output["matches"]] == [PLACEHOLDER] * 2


LONG_SECRET = "swordfish-" + "0a1b2c3d?>" * 9


@pytest.mark.parametrize("escape", [str, json.dumps, quote, lambda text: text.replace("\n", "\r\n    ")])
def test_secret_is_redacted_in_wrapped_base64_at_any_offset(escape):
    for offset in range(60):
        [redacted] = Redactor({"TOKEN": LONG_SECRET}).redact(
            [escape(encodebytes(b"x" * offset + LONG_SECRET.encode()).decode())]
        )
        assert PLACEHOLDER in redacted and len(redacted.partition(PLACEHOLDER)[2]) < 20


@pytest.mark.parametrize("escape", [html.escape, json.dumps, quote])
def test_escaped_secret_is_tokenized_and_restored_after_rotation(escape):
    tokenized = Redactor({"TOKEN": SPECIAL_SECRET}).tokenize([escape(SPECIAL_SECRET)])
    assert "swordfish" not in tokenized.value[0]
    for secret in (SPECIAL_SECRET, f"new {SPECIAL_SECRET}"):
        assert Redactor({"TOKEN": secret}).detokenize(tokenized) == [escape(secret)]


@pytest.mark.parametrize(
    ("secret", "input_text"),
    [
        (LONG_SECRET, b64encode(f"me:{LONG_SECRET}".encode()).decode()),
        (LONG_SECRET, encodebytes(LONG_SECRET.encode()).decode()),
        (KEY_FILE, KEY_FILE.splitlines()[2]),
    ],
)
def test_input_with_unrestorable_secret_is_rejected_before_storage(secret, input_text, monkeypatch):
    monkeypatch.setenv("TOKEN", secret)
    machine = load_test_machine(f"inputs: {{text: string}}\n{build_machine_source('{compute: 1}')}")
    with pytest.raises(UsageError, match=r"the input `text` contains \[secret TOKEN\] in encoded"):
        machine.run({"text": input_text})
    assert not Path(".engine").exists()
    assert machine.run({"text": input_text}, store=None).output == machine.run({"text": secret}).output == 1


@pytest.mark.parametrize("edit", [False, True])
@pytest.mark.parametrize("change", ["a key is set", "an upgrade"])
def test_recorded_call_matches_after_redaction_is_extended(change, edit, monkeypatch):
    content = "key-0123456789" if change == "a key is set" else encodebytes(LONG_SECRET.encode()).decode()
    monkeypatch.setenv("TOKEN", LONG_SECRET)
    send = f"call: std/write_file, with: {{path: sent.txt, append: true, content: {json.dumps(content)}}}"
    write_test_file(build_machine_source(f"{{id: send, {send}}}", "{id: go, ask_person: Go on.}"))
    with monkeypatch.context() as patch:
        patch.setattr(
            "engine.runtime.redaction.redactor._get_cached_redactor",
            lambda values: Redactor(dict(values), legacy_encodings=True),
        )
        assert run_cli("run", "case.yaml", "--allow", "write", "--run-id", "one").code == 3
    monkeypatch.setenv("NEW_API_KEY", "key-0123456789")
    if edit:
        write_test_file(build_machine_source(f"{{id: moved, {send}}}"))
        assert "before the edit" in run_cli("resume", "one", "--edited").err
        assert run_cli("resume", "one", "--deny").code == 1
    else:
        assert run_cli("resume", "one", "--answer", "yes").json == {"text": "yes"}
    assert Path("sent.txt").read_text() == content


@pytest.mark.parametrize("chunk_length", [1, 5, 100])
def test_secret_split_across_deltas_is_redacted_without_losing_text(chunk_length, monkeypatch):
    text = f"swords and {SECRET}, then sword"
    events = []
    chunks = [make_chunk(content=text[start : start + chunk_length]) for start in range(0, len(text), chunk_length)]
    with ModelServer(make_stream(*chunks, make_chunk("stop"))) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        load_test_machine(build_machine_source("{ask: Hi}")).run(model="openai:test", on_event=events.append)
    assert (
        "".join(event.text for event in events if isinstance(event, TextDelta))
        == f"swords and {PLACEHOLDER}, then sword"
    )


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be"])
def test_secret_is_redacted_in_utf_16_output(codec):
    [redacted] = Redactor({"TOKEN": SECRET}).redact([f"a={SECRET};".encode(codec).decode()])
    assert redacted.replace("\0", "") == f"a={PLACEHOLDER};"


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_cli_redacts_output_printed_by_python_tool(kind):
    write_test_file(
        f"import sys\n{kind} print_text(text: str):\n    print(text)\n    print([text], file=sys.stderr)\n",
        "printing.py",
    )
    step = "{call: './printing.py:print_text', with: {text: '{{ secrets.TOKEN }}'}}"
    assert (
        run_cli("run", write_test_file(f"machine: m\n{build_machine_source(step)}", "m.yaml"), "-q").err
        == f"{PLACEHOLDER}\n['{PLACEHOLDER}']\n"
    )


def test_cli_redacts_output_of_threads_bytes_and_subprocesses():
    code = """
        import os, subprocess, sys, threading

        def print_text(text: str):
            thread = threading.Thread(target=print, args=("thread", text))
            thread.start()
            thread.join()
            print("characters ", *text, sep="")
            sys.stdout.buffer.write(f"bytes {text}\\n".encode())
            os.write(1, f"descriptor {text}\\n".encode())
            subprocess.run(["echo", "child", text])
            subprocess.run(["echo", "redirected", text], stdout=sys.stderr)
            print("original", text, file=sys.__stdout__)
    """
    write_test_file(code, "leaking.py")
    step = "{call: './leaking.py:print_text', with: {text: '{{ secrets.TOKEN }}'}}"
    process = run_cli_subprocess("run", write_test_file(f"machine: m\n{build_machine_source(step)}", "m.yaml"), "-q")
    sources = ["bytes", "characters", "child", "descriptor", "original", "redirected", "thread"]
    assert sorted(process.stderr.splitlines()) == [f"{source} {PLACEHOLDER}" for source in sources]
    assert json.loads(process.stdout) == {"result": None}
