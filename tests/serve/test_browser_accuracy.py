"""The page shows what a run did, and sends only the replies that the user chose."""

# ruff: noqa: F811

import subprocess
from pathlib import Path

import pytest

from support.browser import browser, click_button, copy_with_button, expect, open_view, page  # noqa: F401
from support.commands import run_cli
from support.machines import run_cli_subprocess, write_test_file
from support.model_server import STALL, ModelServer, make_chunk, make_error_response, make_stream
from support.polling import wait_until
from support.serving import ServerProcess, count_gate_calls, write_gate_tool
from support.wire_formats import make_message_item, make_messages_stream, make_responses_stream, make_text_block

pytestmark = pytest.mark.browser


def double_click(page, button, wait_for_update):
    """Send the second click only when the page has handled the first, which is the worst case."""
    button.hover()
    page.mouse.down()
    page.mouse.up()
    wait_for_update()
    button.hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)


@pytest.mark.parametrize("label", ["Deny", "Answer", "Run it again"])
def test_double_click_sends_one_reply(page, label):
    write_gate_tool()
    step = {
        "Deny": "{call: std/calculate, with: {expression: '1'}, approve: true, on_error: continue}",
        "Answer": "{ask_person: Note, returns: {'note?': string}}",
        "Run it again": "{call: ./gate.py:hold, with: {name: open}}",
    }[label]
    write_test_file(f"steps: [{{for_each: range(3), concurrency: 3, do: {step}}}]")
    with ServerProcess("serve", ".") as server:
        run_id = server.start_run("case")
        wait_until(lambda: count_gate_calls("open") == 3 or server.get_run(run_id)["status"] == "paused")
        server.stop(kill=True)
    Path("open").touch()
    run_cli("resume", run_id)
    with ServerProcess("ui") as server:
        open_view(page, server, f"run?id={run_id}")
        reply_urls = []
        page.on("request", lambda request: request.method == "POST" and reply_urls.append(request.url))
        button = page.get_by_role("button", name=label).first
        double_click(page, button, lambda: expect(page.locator(".request")).to_have_count(2))
        page.reload()
        expect(page.locator(".request")).to_have_count(2)
        assert len(reply_urls) == 1


def test_double_click_starts_one_run(page):
    write_test_file("steps: [{call: std/calculate, with: {expression: '1'}, approve: true}]")
    with ServerProcess("ui") as server:
        open_view(page, server, f"machine?file={Path('case.yaml').resolve()}")
        button = page.locator("button.primary")
        double_click(page, button, lambda: expect(page.locator(".request")).to_have_count(1))
        page.reload()
        expect(page.locator(".request")).to_have_count(1)
        assert [run["status"] for run in server.http.get("/runs").json()] == ["paused"]


def run_case(*arguments):
    return run_cli("run", "case.yaml", "--run-id", "it", *arguments)


def expand_row(page, title):
    row = page.locator(".line").filter(has=page.get_by_text(title, exact=True)).first
    row.locator("> summary").click()
    return row


def test_system_prompt_is_the_one_that_was_sent_in_each_wire_format(page):
    answer = '{"count": 1}'
    stubs = answer, make_responses_stream(make_message_item(answer)), make_messages_stream(make_text_block(answer))
    with ModelServer(*stubs) as model:
        common_keys = "ask: How many?, system: Be brief., returns: {count: integer}"
        write_test_file(f"""
            steps:
              - {{id: chat, model: {{name: "openai:x", base_url: "{model.url}"}}, {common_keys}}}
              - {{id: responses, model: {{name: "openai:x", base_url: "{model.url}", api: responses}}, {common_keys}}}
              - {{id: messages, model: {{name: "anthropic:x", base_url: "{model.url}"}}, {common_keys}}}
        """)
        assert run_case().code == 0
    chat, responses, messages = (request.body for request in model.requests)
    sent_prompts = {
        "chat": chat["messages"][0]["content"],
        "responses": responses["input"][0]["content"],
        "messages": messages["system"][0]["text"],
    }
    with ServerProcess("ui") as server:
        open_view(page, server, "run?id=it")
        for step, sent_prompt in sent_prompts.items():
            assert "count" in sent_prompt
            assert expand_row(page, step).locator(".section pre").first.text_content() == sent_prompt
    assert sent_prompts["chat"].splitlines()[-1] in run_cli_subprocess("show", "it", "--full").stdout


def test_curl_repeats_the_answered_request_to_its_server(page, monkeypatch):
    rejection = make_error_response(400, "Unsupported parameter: temperature")
    with ModelServer(make_error_response(404, "no such model")) as primary, ModelServer(rejection, "Hi.") as fallback:
        write_test_file(f"""
            model:
              name: openai:first
              base_url: {primary.url}
              fallback: [{{name: "openai:second", temperature: 0.5}}]
            steps: [{{id: greet, ask: Hello?}}]
        """)
        with monkeypatch.context() as patch:
            patch.setenv("OPENAI_BASE_URL", fallback.url)
            assert run_case().code == 0
        with ServerProcess("ui") as server:
            open_view(page, server, "run?id=it")
            expect(expand_row(page, "greet")).to_contain_text("HTTP requests (3)")
            commands = copy_with_button(page, "Copy as curl"), run_cli_subprocess("show", "it", "--curl").stdout
        for command in commands:
            assert fallback.url in command
            assert "api.openai.com" not in command
            subprocess.run(command, shell=True, check=True, capture_output=True)
    rejected, answered, *repeated = (request.body for request in fallback.requests)
    assert rejected != answered
    assert repeated == [answered, answered]


def test_timed_out_and_cancelled_model_calls_are_shown_and_counted(page):
    write_test_file("""
        steps:
          - {id: slow, ask: First prompt, timeout: 3s, on_error: continue}
          - {id: stuck, ask: Second prompt}
    """)
    with (
        ModelServer("Warm.", *[make_stream(make_chunk(content="Half"), STALL)] * 2, "Done.") as model,
        ServerProcess("ui", "--model", "openai:test", OPENAI_BASE_URL=model.url) as server,
    ):
        # The first request imports the HTTP client, which must not count against the timeout.
        Path("case.yaml").write_text(Path("case.yaml").read_text().replace("steps:", "steps:\n  - {ask: Ready?}"))
        open_view(page, server, f"machine?file={Path('case.yaml').resolve()}")
        click_button(page, "Run")
        expect(page.locator(".streaming")).to_contain_text("stuck is writing")
        page.on("dialog", lambda dialog: dialog.accept())
        click_button(page, "Cancel run")
        expect(page.locator(".title .badge")).to_have_text("cancelled")
        expect(expand_row(page, "slow")).to_contain_text("First prompt")
        expect(expand_row(page, "stuck")).to_contain_text("Second prompt")
        click_button(page, "Resume")
        expect(page.locator(".result")).to_contain_text("Done.")
        expect(page.locator(".stats")).to_contain_text("Model calls4Tokensat least 30")
        expect(page.locator(".line[data-kind=model]")).to_have_count(2)
        run_id = server.http.get("/runs").json()[0]["run_id"]
    assert run_cli_subprocess("show", run_id).stdout.count("prompt: Second prompt") == 2
    assert run_cli("replay", run_id).code == 0


def test_handled_error_and_cancelled_branch_are_labelled(page):
    write_test_file("""
        steps:
          - {id: guarded, fail: out of stock, on_error: {id: substitute, compute: 1}}
          - id: both
            parallel:
              - {id: sibling, ask_person: Who?}
              - {id: broken, fail: no route}
            on_error: {id: escalate, ask_person: What now?}
    """)
    assert run_case().code == 3
    with ServerProcess("ui") as server:
        open_view(page, server, "run?id=it")
        expect(page.locator("[data-node=sibling]")).to_have_attribute("data-status", "cancelled")
        expect(page.locator("[data-node=escalate]")).to_have_attribute("data-status", "paused")
        page.get_by_label("Show").select_option("failed")
        expect(page.locator(".line .label b")).to_have_text(["guarded", "both", "broken"])
        row = expand_row(page, "guarded")
        expect(row.locator(".badge")).to_have_text("handled error")
        expect(row.locator(".failure")).to_contain_text("out of stock")
    shown = run_cli_subprocess("show", "it").stdout
    assert "handled failed error: out of stock" in shown
    assert shown.count("waiting for a person") == 1


def test_items_over_the_concurrency_limit_are_queued(page):
    write_gate_tool()
    write_test_file("""
        steps:
          - for_each: range(5)
            concurrency: 2
            do: {id: hold, call: ./gate.py:hold, with: {name: "gate{{ item }}"}}
    """)
    with ServerProcess("ui") as server:
        open_view(page, server, f"machine?file={Path('case.yaml').resolve()}")
        click_button(page, "Run")
        try:
            for queued_count in (3, 2):
                expect(page.locator("[data-kind=call] .dot.queued")).to_have_count(queued_count)
                expect(page.locator("[data-kind=call] .dot.running")).to_have_count(2)
                Path("gate1").touch()
        finally:
            for index in range(5):
                Path(f"gate{index}").touch()


def test_write_approval_shows_escapes_the_resolved_path_and_a_diff(page):
    Path("real.txt").write_text("same\nold")
    Path("link.txt").symlink_to("real.txt")
    write_test_file("""
        inputs: {text: string}
        steps: [{call: std/write_file, with: {path: link.txt, content: "{{ input.text }}"}}]
    """)
    assert run_case("same\nn\u200be\U000e0041w 👩\u200d💻").code == 3
    with ServerProcess("ui") as server:
        open_view(page, server, "run?id=it")
        expect(page.locator(".preview > code")).to_have_text(str(Path("real.txt").resolve()))
        expect(page.locator(".diff .failure")).to_have_text("-old")
        assert page.locator(".diff .success").text_content() == "+n\\u200be\\u{e0041}w 👩\u200d💻"


def test_cancelled_synchronous_call_may_still_take_effect(page):
    write_test_file(
        """
        import time
        from pathlib import Path

        def charge() -> None:
            Path("started").touch()
            while not Path("open").exists():
                time.sleep(0.02)
        """,
        "tools.py",
    )
    write_test_file("steps: [{call: ./tools.py:charge}]")
    with ServerProcess("ui") as server:
        open_view(page, server, f"machine?file={Path('case.yaml').resolve()}")
        click_button(page, "Run")
        try:
            wait_until(Path("started").exists)
            page.on("dialog", lambda dialog: dialog.accept())
            click_button(page, "Cancel run")
            expect(page.locator(".abandoned")).to_contain_text("charge had not returned")
            expect(page.locator(".abandoned")).to_contain_text("may still take effect")
        finally:
            Path("open").touch()


@pytest.mark.parametrize("indentation", ["", "  "])
def test_copied_test_passes_as_pasted(page, indentation):
    file = write_test_file(f"steps: [{{compute: {{n: 1}}}}]\nverifies:\n{indentation}- {{test: a, expect: {{n: 1}}}}\n")
    assert run_case().code == 0
    with ServerProcess("ui") as server:
        open_view(page, server, "run?id=it")
        file.write_text(file.read_text() + copy_with_button(page, "Copy as test"))
    assert "2 passed" in run_cli_subprocess("test", file).stdout
