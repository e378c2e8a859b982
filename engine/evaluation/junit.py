"""An evaluation as JUnit XML: a suite for each variant, and a test case for each of its scores and gates."""

from xml.etree import ElementTree as xml

from engine.evaluation.report import Gate, Report, VariantResult
from engine.testing.junit import serialize_xml


def format_junit_xml(report: Report[VariantResult]) -> str:
    """Return the document for `report`. Only a gate can fail, as only a gate changes the exit code."""
    root = xml.Element("testsuites")
    for variant in report.variants:
        gates = [gate for gate in report.gates if (gate.eval_name, gate.variant) == (variant.eval_name, variant.label)]
        root.append(_build_suite(report.machine, variant, gates))
    _set_totals(root)
    return serialize_xml(root)


def _build_suite(machine_name: str, variant: VariantResult, gates: list[Gate]) -> xml.Element:
    name = f"{variant.eval_name} {variant.label}" if variant.settings else variant.eval_name
    class_name = f"{machine_name}.{name}"
    suite = xml.Element("testsuite", name=name)
    for score_name, summary in variant.scores.items():
        case = xml.SubElement(suite, "testcase", classname=class_name, name=score_name)
        xml.SubElement(case, "system-out").text = (
            f"mean={summary.mean} low={summary.low} high={summary.high} "
            f"row_count={variant.row_count} error_count={variant.error_count + summary.error_count}"
        )
    for gate in gates:
        case = xml.SubElement(suite, "testcase", classname=class_name, name=gate.name)
        if not gate.passed:
            xml.SubElement(case, "failure", message=gate.message).text = gate.message
    _set_totals(suite)
    return suite


def _set_totals(element: xml.Element) -> None:
    element.set("tests", str(len(element.findall(".//testcase"))))
    element.set("failures", str(len(element.findall(".//failure"))))
    element.set("errors", "0")
