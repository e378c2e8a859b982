"""The page's forms, lists and views, as a user edits a machine and moves between them."""

# ruff: noqa: F811

import re
from pathlib import Path

import pytest

from support.browser import browser, click_button, expect, open_view, page  # noqa: F401
from support.commands import run_cli
from support.machines import write_test_file
from support.serving import TOKEN, ServerProcess, count_gate_calls, write_gate_tool

pytestmark = pytest.mark.browser


def test_form_keeps_its_values_shows_errors_at_fields_and_follows_the_file(page):
    file = write_test_file("inputs: {topic: string, copies: integer}\nsteps: [{id: first, compute: 1}]")
    source = file.read_text()
    with ServerProcess("ui") as server:
        open_view(page, server, f"machine?file={file.resolve()}")
        page.get_by_label("topic").fill("cats")
        copies = page.get_by_label("copies")
        copies.fill("many")
        click_button(page, "Run")
        expect(copies).to_be_focused()
        expect(copies).to_have_accessible_description(re.compile("^`copies` must be integer"))

        page.evaluate("localStorage.clear()")
        page.reload()
        page.get_by_label("Token").fill("wrong")
        click_button(page, "Open")
        expect(page.get_by_role("alert")).to_contain_text("rejected the token")
        page.get_by_label("Token").fill(TOKEN)
        click_button(page, "Open")
        expect(copies).to_have_value("many")

        file.write_text(source.replace("machine:", "name:"))
        expect(page.locator(".notice.failed").first).to_contain_text("error[")
        file.write_text(source.replace("first", "second"))
        expect(page.locator("[data-node=second]")).to_be_visible()
        expect(page.get_by_label("topic")).to_have_value("cats")

        Path("typo.yaml").write_text(source.replace("machine:", "machin:"))
        page.get_by_role("link", name="Machines").click()
        expect(page.locator(".tile", has_text="typo.yaml")).to_contain_text(re.compile(r"\d errors?"))


def test_failed_run_is_summarized_resumed_on_the_edited_file_and_repeated(page):
    file = write_test_file("inputs: {topic: string, tags: [string]}\nsteps: [{id: last, fail: out of paper}]")
    assert run_cli("run", file, "-i", "topic=cats", "-i", 'tags=["a"]').code == 1
    with ServerProcess("ui") as server:
        open_view(page, server)
        expect(page.locator("tbody .summary")).to_have_text(['topic: cats · tags: ["a"]', "out of paper"])
        page.get_by_role("link", name="case").click()
        file.write_text(file.read_text().replace("fail: out of paper", "ask_person: Which printer?"))
        click_button(page, "Resume on the edited file")
        expect(page.locator(".request")).to_contain_text("Which printer?")
        click_button(page, "Repeat with these inputs")
        expect(page.get_by_label("tags")).to_have_value('["a"]')
        click_button(page, "Run")
        expect(page.locator(".request")).to_contain_text("Which printer?")

        page.get_by_role("link", name="Inbox").click()
        expect(page.locator("tbody .summary")).to_have_text(["Which printer?"] * 2)
        page.get_by_role("link", name="case · last").first.click()
        click_button(page, "Decline")
        expect(page.locator(".title .badge")).to_have_text("failed")
        page.get_by_role("link", name="Inbox").click()
        expect(page.locator("tbody tr")).to_have_count(1)


def test_timeline_follows_a_live_run_and_keeps_its_filters_and_the_graph_zooms(page):
    write_gate_tool()
    file = write_test_file("""
        steps:
          - {id: each, for_each: range(150), do: {id: one, compute: 1}}
          - {id: hold, call: ./gate.py:hold, with: {name: open}}
    """)
    with ServerProcess("ui") as server:
        page.set_viewport_size({"width": 360, "height": 700})
        open_view(page, server, f"machine?file={file.resolve()}")
        click_button(page, "Run")
        try:
            expect(page.locator(".line").last).to_contain_text("hold")
        finally:
            Path("open").touch()
        page.get_by_label("Show").select_option("tool")
        page.locator("[data-node=hold]").click()
        page.reload()
        expect(page.locator(".line")).to_have_count(1)
        expect(page.get_by_label("Show")).to_have_value("tool")
        expect(page.locator(".node.selected")).to_have_attribute("data-node", "hold")

        font_sizes = page.locator(".canvas text").evaluate_all(
            "texts => texts.map(text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a)"
        )
        assert min(font_sizes) == pytest.approx(11, abs=0.05)
        image = page.locator(".canvas svg")
        width = image.bounding_box()["width"]
        click_button(page, "Zoom in")
        assert image.bounding_box()["width"] == pytest.approx(width * 1.25, abs=1)


def test_run_is_forked_from_a_step(page):
    write_gate_tool()
    Path("open").touch()
    file = write_test_file("""
        steps:
          - {id: hold, call: ./gate.py:hold, with: {name: open}}
          - {id: last, compute: original}
    """)
    with ServerProcess("ui") as server:
        open_view(page, server, f"machine?file={file.resolve()}")
        click_button(page, "Run")
        expect(page.locator(".result")).to_contain_text("original")
        file.write_text(file.read_text().replace("original", "revised"))
        for label, expected_output in (("Fork from this step", "original"), ("Fork on the edited file", "revised")):
            source_id = page.locator(".heading .code").text_content()
            page.locator(".line > summary").last.click()
            click_button(page, label)
            expect(page.locator(".heading .code")).not_to_have_text(source_id)
            expect(page.locator(".result")).to_contain_text(expected_output)
    assert count_gate_calls("open") == 1
