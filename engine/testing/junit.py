"""Test results as JUnit XML, for CI systems."""

import re
from collections.abc import Sequence
from itertools import groupby
from xml.etree import ElementTree as xml

from engine.testing.cases import TestResult

_INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def format_junit_xml(results: Sequence[TestResult]) -> str:
    """Return a JUnit XML document with one `testsuite` for each consecutive group of `results` from one file."""
    root = xml.Element("testsuites", _compute_totals(results))
    for _, group in groupby(results, lambda result: result.machine.path):
        suite_results = list(group)
        suite = xml.SubElement(root, "testsuite", _compute_totals(suite_results), name=suite_results[0].machine.name)
        suite.extend(map(_build_case_element, suite_results))
    return serialize_xml(root)


def serialize_xml(root: xml.Element) -> str:
    """Return the indented document, with the characters that XML cannot hold replaced."""
    xml.indent(root)
    return _INVALID_XML_CHARACTER.sub("\ufffd", xml.tostring(root, encoding="unicode")) + "\n"


def _compute_totals(results: Sequence[TestResult]) -> dict[str, str]:
    failure_count = sum(bool(result.failures) for result in results)
    seconds = sum(result.seconds for result in results)
    return {"tests": str(len(results)), "failures": str(failure_count), "errors": "0", "time": f"{seconds:.3f}"}


def _build_case_element(result: TestResult) -> xml.Element:
    position = result.case.position
    attributes = {"classname": result.machine.name, "file": position.file, "line": str(position.line)}
    element = xml.Element("testcase", attributes, name=result.case.name, time=f"{result.seconds:.3f}")
    if result.failures:
        failure_element = xml.SubElement(element, "failure", message=result.failures[0].message)
        failure_element.text = "\n".join(failure.format_with_detail() for failure in result.failures)
    return element
