"""Discovery, selection and reporting in `engine test`."""

from xml.etree import ElementTree

import pytest

from support.commands import run_cli
from support.machines import write_test_file

POEM = r"""
machine: poem
steps:
  - compute: {title: Ode, text: "one\ntwo\nthree"}
verifies:
  - test: has a title
    expect: {title: Ode}
  - test: "<counts> & \e[2J"
    expect:
      title: Ode
      text: "one\n2\nthree"
"""


@pytest.fixture(autouse=True)
def write_poem_machine(isolate_environment):
    write_test_file(POEM, "verse/poem.yaml")


def test_failure_report_has_file_line_and_diff():
    result = run_cli("test")
    lines = [line.strip() for line in result.out.splitlines()]
    assert (result.code, result.err) == (1, "")
    assert lines[2] == r"FAIL <counts> & \u001b[2J"
    assert lines[3].startswith("verse/poem.yaml:10:")
    assert lines[4:10] == ["--- expected", "+++ actual", "one", "-2", "+two", "three"]
    assert lines[-1].startswith("1 passed, 1 failed")


@pytest.mark.parametrize(("text", "summary"), [("A TITLE", "1 passed, 0 failed"), ("poem", "1 passed, 1 failed")])
def test_k_option_filters_by_test_or_machine_name(text, summary):
    assert summary in run_cli("test", "-k", text).out


def test_empty_selection_is_usage_error():
    assert run_cli("test", "-k", "sonnet").code == 2
    assert run_cli("test", write_test_file("steps: [{compute: 1}]")).code == 2


def test_junit_report_has_results_and_failure_detail():
    assert run_cli("test", "--junit", "out/report.xml").code == 1
    suite = ElementTree.parse("out/report.xml").find("testsuite")
    passed, failed = suite
    assert [suite.get(key) for key in ("name", "tests", "failures")] == ["poem", "2", "1"]
    assert (passed.get("name"), passed.get("line"), len(passed)) == ("has a title", "5", 0)
    assert failed.get("name") == "<counts> & \ufffd[2J"
    assert "-2\n+two" in failed.findtext("failure")


def test_discovery_deduplicates_machines_and_skips_other_files():
    write_test_file(POEM, ".hidden/poem.yaml")
    write_test_file(POEM, "node_modules/poem.yaml")
    write_test_file("services: {}", "compose.yml")
    assert "1 passed, 1 failed" in run_cli("test", ".", "verse/poem.yaml").out


def test_invalid_machine_prevents_all_tests():
    write_test_file("steps: [{compute: '{{ nope }}'}]", "bad.yaml")
    result = run_cli("test")
    assert (result.code, result.out) == (2, "")
    assert result.err.startswith("bad.yaml:2:")
