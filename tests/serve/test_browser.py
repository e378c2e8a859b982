"""The page in headless Chromium."""

# ruff: noqa: F811

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.browser import browser, click_button, copy_with_button, expect, open_view, page  # noqa: F401
from support.commands import run_cli
from support.machines import run_cli_subprocess, write_test_file
from support.model_server import STALL, ModelServer, make_chunk, make_stream
from support.serving import ServerProcess, count_gate_calls

pytestmark = pytest.mark.browser
MARKUP = "<img src=x id=made onerror=alert(1)></svg><script>alert(1)</script>"


def test_run_is_started_from_the_form_approved_and_inspected(page):
    file = write_test_file("""
        inputs: {topic: string, copies: {type: integer, maximum: 3}}
        steps:
          - {id: draft, ask: "Write on {{ input.topic }}"}
          - {id: save, call: std/write_file, with: {path: out.txt, content: "{{ steps.draft.text * input.copies }}"}}
    """)
    with (
        ModelServer("Purr.") as model,
        ServerProcess("ui", "--model", "openai:test", OPENAI_BASE_URL=model.url) as server,
    ):
        open_view(page, server, "machines")
        page.locator(".tile").click()
        page.get_by_label("topic").fill("cats")
        page.get_by_label("copies").fill("9")
        click_button(page, "Run")
        expect(page.get_by_role("alert")).to_contain_text("`copies`")
        page.get_by_label("copies").fill("2")
        click_button(page, "Run")

        expect(page.locator(".request")).to_contain_text("Purr.Purr.")
        expect(page.locator("[data-node=save]")).to_have_attribute("data-status", "paused")
        assert not Path("out.txt").exists()
        click_button(page, "Approve")
        expect(page.locator(".result")).to_contain_text("out.txt")
        assert Path("out.txt").read_text() == "Purr.Purr."

        page.locator("[data-node=draft]").click()
        expect(page.locator(".line")).to_have_count(1)
        page.locator(".line > summary").click()
        expect(page.locator(".cards")).to_contain_text("Write on cats")
        subprocess.run(copy_with_button(page, "Copy as curl"), shell=True, check=True, capture_output=True)
        assert model.requests[1].body == model.requests[0].body
        file.write_text(f"{file.read_text()}verifies:\n{copy_with_button(page, 'Copy as test')}\n")
    assert run_cli_subprocess("test", file).returncode == 0


def test_run_in_another_process_is_polled_and_its_question_answered(page, machines):
    write_test_file("""
        steps:
          - {id: hold, call: ./gate.py:hold, with: {name: open}}
          - {id: check, ask_person: Happy?, returns: {happy: boolean}}
    """)
    with ServerProcess("ui") as server:
        open_view(page, server)
        command = [sys.executable, "-m", "engine", "run", "case.yaml", "-q"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
            try:
                page.get_by_role("link", name="case").click()
                expect(page.locator("[data-node=hold]")).to_have_attribute("data-status", "running")
            finally:
                Path("open").touch()
        page.get_by_label("happy").select_option("true")
        click_button(page, "Answer")
        expect(page.locator(".result .value")).to_have_text("happytrue")
    assert count_gate_calls("open") == 1


def test_response_is_streamed_and_the_run_is_cancelled(page):
    write_test_file("steps: [{id: muse, ask: Hello?}]")
    with (
        ModelServer(make_stream(make_chunk(content="Half a thought"), STALL)) as model,
        ServerProcess("ui", "--model", "openai:test", OPENAI_BASE_URL=model.url) as server,
    ):
        open_view(page, server, f"machine?file={Path('case.yaml').resolve()}")
        click_button(page, "Run")
        expect(page.locator(".streaming")).to_contain_text("Half a")
        page.on("dialog", lambda dialog: dialog.accept())
        click_button(page, "Cancel run")
        expect(page.locator(".title .badge")).to_have_text("cancelled")
        expect(page.locator(".streaming")).to_have_count(0)


def test_markup_in_run_data_is_rendered_as_text(page):
    compute_step = {"id": "constructor", "description": MARKUP, "compute": {MARKUP: "{{ input.text }}"}}
    match_step = {
        "match": "input.text",
        "when": {MARKUP: {"compute": 1}},
        "otherwise": {"ask_person": "{{ input.text }}"},
    }
    machine = {
        "machine": MARKUP,
        "description": MARKUP,
        "inputs": {"text": "string"},
        "steps": [compute_step, match_step],
    }
    Path("case.yaml").write_text(json.dumps(machine))
    assert run_cli("run", "case.yaml", f"{MARKUP}\u202e", "--run-id", "it").code == 3
    with ServerProcess("ui") as server:
        for view in ("runs", "machines", f"machine?file={Path('case.yaml').resolve()}", "run?id=it"):
            open_view(page, server, view)
            expect(page.locator("main")).to_contain_text(MARKUP)
            expect(page.locator("#made, main script")).to_have_count(0)
        page.locator(".line > summary").first.click()
        for selector in (".card", ".request"):
            expect(page.locator(selector)).to_contain_text(f"{MARKUP}\\u202e")
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_run_list_is_filtered_and_a_long_timeline_is_paginated(page, machines):
    run_cli(
        "run",
        write_test_file(
            "steps: [{id: each, for_each: range(10000), do: {id: one, compute: 'n{{ item }}'}}, {compute: 1}]"
        ),
        "-q",
    )
    run_cli("run", "double.yaml", "-i", "n=13")
    with ServerProcess("ui") as server:
        open_view(page, server)
        page.get_by_label("Status").select_option("done")
        expect(page.locator("tbody tr")).to_have_text([re.compile("^donecase")])
        page.get_by_role("link", name="case").click()
        page.locator("[data-node=one]").click()
        expect(page.locator(".pager")).to_contain_text("of 10,000")
        click_button(page, "Last")
        expect(page.locator(".line").last).to_contain_text("n9999")


def test_token_is_accepted_from_the_printed_link_or_the_sign_in_form(page):
    with ServerProcess("ui", ENGINE_TOKEN="") as server:
        link = re.search(r"open (\S+)", server.log)[1]
        page.goto(server.url)
        page.get_by_label("Token").fill(link.partition("=")[2])
        click_button(page, "Open")
        expect(page.locator("main")).to_contain_text("No runs yet")
        page.evaluate("localStorage.clear()")
        page.goto(link)
        expect(page).to_have_url(f"{server.url}/#/runs")
        page.reload()
        expect(page.locator("main")).to_contain_text("No runs yet")


def test_approval_is_edited_in_its_form(page):
    write_test_file("steps: [{call: std/calculate, with: {expression: 1 + 1}, approve: {editable: [expression]}}]")
    with ServerProcess("ui") as server:
        open_view(page, server, "machines")
        page.locator(".tile").click()
        click_button(page, "Run")
        page.get_by_placeholder("1 + 1").fill("6 * 7")
        click_button(page, "Approve")
        expect(page.locator(".panel.result")).to_contain_text("42")


def test_signal_is_sent_from_the_form_and_the_timer_is_shown(page):
    write_test_file("""
        steps:
          - {id: shipped, wait: {signal: shipped}, returns: {parcels: integer}, timeout: 2d}
          - {id: note, wait: {signal: note}}
          - {id: rest, wait: {until: "2999-01-01T00:00:00Z"}}
    """)
    assert run_cli("run", "case.yaml", "--run-id", "order").code == 3
    with ServerProcess("ui") as server:
        open_view(page, server, "run?id=order")
        request = page.locator(".request")
        expect(request).to_contain_text("times out on")
        page.get_by_label("parcels").fill("many")
        click_button(page, "Send signal")
        expect(page.get_by_role("alert")).to_contain_text("`parcels` must be integer")
        page.get_by_label("parcels").fill("2")
        click_button(page, "Send signal")
        page.get_by_label("payload").fill(json.dumps({"text": MARKUP}))
        click_button(page, "Send signal")

        expect(request).to_contain_text("Waiting for a timer")
        expect(request.locator("time")).to_have_attribute("datetime", "2999-01-01T00:00:00.000Z")
        expect(request.get_by_role("button")).to_have_count(0)
        expect(page.locator(".line").nth(0)).to_contain_text("parcels: 2")
        expect(page.locator(".line").nth(1)).to_contain_text(MARKUP)
        page.locator(".line > summary").nth(2).click()
        expect(page.locator(".cards").nth(2)).to_contain_text("Waiting.")

        page.on("dialog", lambda dialog: dialog.accept())
        click_button(page, "Cancel run")
        click_button(page, "Resume")
        expect(request).to_contain_text("Waiting for a timer")
