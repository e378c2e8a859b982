"""Fixpoint inference of accumulator types, and checks of loops."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping

from engine.analysis.assignability import TypedValue
from engine.analysis.findings import Findings
from engine.analysis.scope import Symbol
from engine.analysis.step_index import StepIndex
from engine.analysis.types import ANY, NOTHING, NUMERIC_KINDS, Type, join_types
from engine.language import nodes
from engine.language.diagnostics import find_closest_match, format_names
from engine.language.expressions import ArrayValue, Constant, ObjectValue, Value

type LoopTypes = Mapping[Symbol, Type]  # the types that one iteration passes to the next
type IterationChecker = Callable[[LoopTypes], LoopTypes]  # checks one iteration, and returns the types that it assigns

_SCALAR_PATTERN = re.compile(r"true|false|-?\d+(\.\d+)?")
_EXACT_PASSES = 3
_WIDENING_PASSES = 2


def infer_loop_types(seeds: LoopTypes, check_iteration: IterationChecker, findings: Findings) -> LoopTypes:
    """Check a loop once with its fixpoint types, and return the types after the loop."""
    return _apply_updates(seeds, check_iteration(_find_fixpoint(seeds, check_iteration, findings)))


def _find_fixpoint(seeds: LoopTypes, check_iteration: IterationChecker, findings: Findings) -> LoopTypes:
    """Return types that are valid in every iteration. A type that does not converge is widened to `ANY`.

    During an outer loop's search, an inner loop uses `ANY` at once, or each nesting level would multiply the passes.
    """
    if not findings.is_suppressed:
        current = seeds
        with findings.suppress_diagnostics():
            for pass_index in range(_EXACT_PASSES + _WIDENING_PASSES):
                updated = _apply_updates(current, check_iteration(current))
                if updated == current:
                    return current
                is_exact = pass_index < _EXACT_PASSES
                current = {
                    symbol: updated_type if is_exact or updated_type == current[symbol] else ANY
                    for symbol, updated_type in updated.items()
                }
    return dict.fromkeys(seeds, ANY)


def _apply_updates(types: LoopTypes, updates: LoopTypes) -> LoopTypes:
    return {symbol: join_types(symbol_type, updates.get(symbol, NOTHING)) for symbol, symbol_type in types.items()}


def get_accumulator_updates(accumulators: Iterable[str], output: Type) -> dict[Symbol, Type]:
    """Return the types that a body's `output` assigns to `accumulators`, omitting those that it never sets."""
    return {("loop", name): field_type for name in accumulators if (field_type := output.get_field(name))}


def check_accumulator_spelling(
    accumulators: Collection[str], output: Type, producers: Iterable[TypedValue], findings: Findings
) -> set[str]:
    """Report keys of `producers` that resemble an accumulator which is never set, and return those accumulators."""
    unset = [name for name in accumulators if output.get_field(name) is None]
    misspelt = set()
    for producer in producers if unset else ():
        for key in _get_literal_keys(producer):
            if key not in accumulators and (name := find_closest_match(key, unset)):
                misspelt.add(name)
                message = f"`{key}` is not an accumulator, and no step in the loop sets `{name}`"
                hint = f"did you mean `{name}`?"
                findings.add_error(producer.get_key_position(key), "misspelt-accumulator", message, hint)
    return misspelt


def check_lost_updates(accumulators: Collection[str], producers: Iterable[TypedValue], findings: Findings) -> None:
    """Warn about keys that resemble an accumulator, in `producers` that only the loop reads.

    This is not an error, since another producer may set the accumulator.
    """
    for producer in producers:
        keys = _get_literal_keys(producer)
        for key in keys:
            omitted = (name for name in accumulators if name not in keys)
            if key not in accumulators and (name := find_closest_match(key, omitted)):
                message = f"`{key}` is not an accumulator, so this value is discarded"
                findings.add_warning(producer.get_key_position(key), "lost-update", message, f"did you mean `{name}`?")


def _get_literal_keys(value: TypedValue) -> Collection[str]:
    return value.node.entries if isinstance(value.node, ObjectValue) else ()


def check_seeds(seeds: ObjectValue, output: Type, findings: Findings) -> None:
    """Warn about quoted scalar seeds, and about counters, flags and collections that `output` never updates.

    Any other seed may be an intentional constant.
    """
    for name, seed in seeds.entries.items():
        update = output.get_field(name)
        if update is None and (_is_empty(seed) or (isinstance(seed, Constant) and seed.value in (1, True))):
            message = f"no step in the loop sets `{name}`, so it keeps its initial value"
            hint = f"set `{name}` in the output of the body's last step"
            findings.add_warning(seeds.key_positions[name], "unset-accumulator", message, hint)
        elif update and update.kinds == {"array"} and not update.item_type.kinds and _is_empty(seed):
            message = f"no step in the loop appends an item to `{name}`"
            hint = f"set it to `loop.{name} + [item]`"
            findings.add_warning(seeds.key_positions[name], "unset-accumulator", message, hint)
        elif update and update.kinds and update.kinds <= NUMERIC_KINDS and _is_quoted_scalar(seed):
            message = f"`{name}` starts as a string, but the loop sets it to {update}"
            findings.add_warning(seed.position, "quoted-seed", message, "remove the quotes")


def _is_empty(seed: Value) -> bool:
    match seed:
        case Constant(value=content) | ArrayValue(items=content) | ObjectValue(entries=content):
            return not content
    return False


def _is_quoted_scalar(seed: Value) -> bool:
    return isinstance(seed, Constant) and isinstance(seed.value, str) and bool(_SCALAR_PATTERN.fullmatch(seed.value))


def check_invariant_condition(
    step: nodes.WhileStep, tested_accumulators: list[str], step_index: StepIndex, findings: Findings
) -> None:
    """Report a loop whose body sets none of `tested_accumulators`, unless it has another exit."""
    if step.on_error or step_index.can_reach(step.body, nodes.ReturnStep):
        return
    if tested_accumulators:
        hint = f"the output of the body's last step must set {format_names(tested_accumulators)}"
    elif step_index.can_reach(step.body, nodes.FailStep):
        return
    else:
        hint = (
            "test an accumulator: declare it under `accumulate`, read it as `loop.x`, "
            "and set it in the body's last step"
        )
    findings.add_error(step.test.position, "endless-loop", "the loop's body cannot change this condition", hint)
