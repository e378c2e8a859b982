"""`engine graph`. Mermaid 10, 11 and 13 render the expected escapes as the original text."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.analysis.diagram.builder import Diagram, DiagramEdge, DiagramNode
from engine.analysis.diagram.labels import format_label
from engine.analysis.diagram.mermaid import render_mermaid
from support.commands import run_cli
from support.machines import write_test_file

ROOT = Path(__file__).parent.parent.parent


def render_graph(text):
    result = run_cli("graph", write_test_file(text))
    assert (result.code, result.err) == (0, "")
    return result.out


def test_charts_in_docs_match_command_output():
    chart_count = 0
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S):
            if language == "yaml":
                machine = text
            elif language == "mermaid":
                assert text == render_graph(machine), page.name
                chart_count += 1
    assert chart_count


@pytest.mark.parametrize("file", sorted((ROOT / "machines").glob("*.yaml")), ids=lambda file: file.stem)
def test_example_edges_connect_exactly_the_declared_nodes(file):
    chart = run_cli("graph", file).out
    edges = re.findall(r"^  (n\d+) .* (n\d+)$", chart, re.M)
    assert {end for edge in edges for end in edge} == set(re.findall(r"^ +(n\d+)[\[({]", chart, re.M)) != set()


def test_invisible_edge_keeps_next_step_below_loop():
    chart = render_graph("steps: [{for_each: '[1]', do: {ask: hi, tools: {now: {call: std/clock, approve: true}}}}]")
    assert '[["<b>tools</b><br>now#58; std/clock (approve)"]]' in chart
    assert '\n  n2 -.- n3\n  n2 --> n1\n  n1 -->|"done"| n4\n  n2 ~~~ n4\n' in chart


@pytest.mark.parametrize(
    ("text", "escaped"),
    [
        ('"] --> x', "#34;] --#62; x"),
        ("<img src=x>&lt;#35;", "#60;img src=x#62;#38;lt#59;#35;35#59;"),
        ("`*a* _b_ c_d`", "#96;#42;a#42; #95;b#95; c_d#96;"),
        ("- [a](b)", "#45; [a]#40;b)"),
        ("1. one", "1#46; one"),
        ("%%{init}%%", "#37;#37;{init}#37;#37;"),
        ("direction LR", "direction#32;LR"),
        ("$$x", "#36;#8288;#36;x"),
        ("fa:fa-car", "fa#58;#8288;fa-car"),
        ("a\\nb", "a#92;#8288;nb"),
        ("ﬂ°°60¶ß", "ﬂ#8288;#176;#176;60#182;#8288;ß"),
        ("a\nb\x1b\u202e", "a b#92;u001b#92;u202e"),
        ("x" * 100, "x" * 59 + "…"),
    ],
)
def test_label_text_is_escaped(text, escaped):
    assert f'["<b>compute</b><br>{escaped}"]' in render_graph(
        f"steps: [{{description: {json.dumps(text)}, compute: {{}}}}]"
    )


@given(
    st.text(st.sampled_from('"<>&#;`*_$\\n:|[]() \n\x00é') | st.characters(exclude_characters="\u2060")).map(
        format_label
    )
)
def test_escaped_label_round_trips(text):
    chart = render_mermaid(Diagram({"a": DiagramNode("a", "compute", "a")}, [DiagramEdge("a", "a", f"x{text}")], []))
    escaped = re.fullmatch(r'  n0 -->\|"x([^"<>&`*$\\:%]*)"\| n0', chart.split("\n")[2])[1]
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), escaped).replace("\u2060", "") == text


def test_chart_over_mermaid_limits_is_printed_with_warning():
    assert render_graph("steps: " + json.dumps([{"compute": {}}] * 499))
    result = run_cli("graph", write_test_file("steps: " + json.dumps([{"compute": {}}] * 500)))
    assert (result.code, result.out.count("-->")) == (0, 501)
    assert "500 edges" in result.err


@pytest.mark.parametrize(("file", "expected_text"), [("case.yaml", "case.yaml:2:"), ("gone.yaml", "gone.yaml")])
def test_invalid_machine_prints_no_chart(file, expected_text):
    write_test_file("steps: [{run: nowhere}]")
    result = run_cli("graph", file)
    assert (result.code, result.out) == (2, "")
    assert expected_text in result.err
