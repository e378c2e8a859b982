"""Static analysis for `engine check`. Only a definite defect is an error: an unknown type produces no diagnostic."""

from collections.abc import Collection

from engine.analysis.checker import TypeChecker
from engine.analysis.exfiltration import check_exfiltration
from engine.analysis.findings import Findings
from engine.analysis.handoffs import check_handoffs
from engine.analysis.invariant_prompts import check_loop_invariant_prompts
from engine.analysis.models import ParameterLister, check_aliases, check_providers, check_sampling_parameters
from engine.analysis.permissions import check_denied_calls
from engine.analysis.reachability import check_reachability
from engine.analysis.step_index import StepIndex
from engine.analysis.structure import check_concurrent_conversations, check_concurrent_returns, check_flow_recursion
from engine.analysis.timeouts import check_timeouts
from engine.analysis.types import NOTHING
from engine.language import nodes
from engine.language.diagnostics import DiagnosticReport, limit_suggestion_cost
from engine.language.expressions import Constant
from engine.runtime.program import Program

__all__ = ["check_program"]


@limit_suggestion_cost()
def check_program(
    program: Program, providers: Collection[str], list_unsupported_parameters: ParameterLister, report: DiagnosticReport
) -> None:
    """Add the diagnostics of `program`, and of every machine that it can call, to `report`.

    `providers` holds the valid prefixes of a model name. `list_unsupported_parameters` returns the settings of a
    model that its provider rejects.
    """
    programs = program.list_reachable_programs()
    has_load_errors = report.has_errors
    for current in programs:
        step_index = StepIndex(current.machine)
        findings = Findings()
        check_flow_recursion(step_index, findings)
        check_concurrent_returns(step_index, findings)
        check_concurrent_conversations(current, step_index, findings)
        check_handoffs(current, step_index, findings)
        check_providers(current.machine, providers, findings)
        check_sampling_parameters(current.machine, list_unsupported_parameters, findings)
        check_aliases(current, programs, findings)
        check_reachability(step_index, findings)
        check_timeouts(current, findings)
        check_loop_invariant_prompts(step_index, findings)
        check_denied_calls(current, program, step_index, findings)
        check_exfiltration(current, program, step_index, findings)
        TypeChecker(current, step_index, findings).check_machine()
        _check_null_seeds(current, step_index, findings)
        findings.add_to_report(report, errors_only=has_load_errors)


def _check_null_seeds(program: Program, step_index: StepIndex, findings: Findings) -> None:
    """Warn about uses of a null-seeded accumulator that match no type assigned to it.

    Such an accumulator accepts any type, so these are not errors.
    """
    loops = (step for step in step_index.steps if isinstance(step, nodes.WhileStep | nodes.StatesStep))
    seeds = (seed for loop in loops if loop.accumulate for seed in loop.accumulate.entries.values())
    if any(isinstance(seed, Constant) and seed.value is None for seed in seeds):
        strict_findings = Findings()
        TypeChecker(program, step_index, strict_findings, null_seed_type=NOTHING).check_machine()
        findings.merge_as_warnings(strict_findings, ("wrong-type", "unknown-field"))
