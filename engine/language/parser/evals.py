"""Parsing of `evals`. Only `check` and `eval` read their data files and judges, so a deployment needs neither."""

from engine.language import nodes
from engine.language.document import MappingNode
from engine.language.expressions import Expression
from engine.language.parser import settings, templates, tools
from engine.language.parser.entries import ParserTable, YamlEntry

DECIMAL_MARKS = frozendict(point=".", comma=",")
_FIELD_NAMES = frozendict(
    eval="name", given="inputs", assuming="assumptions", real="real_names", sheet="sheet_name", decimal="decimal_mark"
)


def parse_evals(entry: YamlEntry) -> tuple[nodes.EvalSpec, ...]:
    """Parse `evals`."""
    names: set[str] = set()

    def parse_eval(item: YamlEntry) -> nodes.EvalSpec:
        values = item.parse_record(EVAL_KEYS, required=["eval", "data", "scores"])
        spec = nodes.EvalSpec(position=item.position, **{_FIELD_NAMES.get(key, key): values[key] for key in values})
        if spec.name in names:
            raise item.report_key_error("duplicate", f"two evals are called `{spec.name}`", "rename one")
        names.add(spec.name)
        return spec

    return entry.parse_items(parse_eval)


def _parse_scores(entry: YamlEntry) -> dict[str, Expression | nodes.ToolUse]:
    if not entry.get_entries():
        hint = "add one, such as `correct: output.answer == row.answer`"
        raise entry.report_value_error("bad-value", "`scores` is empty", hint)
    return entry.parse_values(_parse_score)


def _parse_score(entry: YamlEntry) -> Expression | nodes.ToolUse:
    if not isinstance(entry.node, MappingNode):
        return templates.parse_bare_expression(entry)
    values = entry.parse_record(SCORER_KEYS, required=["call"])
    return nodes.ToolUse(values["call"], values.get("with"))


SCORER_KEYS: ParserTable = {"call": tools.parse_reference, "with": tools.parse_arguments}
EVAL_KEYS: ParserTable = {
    "eval": YamlEntry.parse_literal,
    "data": lambda entry: entry.attach_position(entry.file.resolve_path(entry.parse_literal())),
    "sheet": YamlEntry.parse_literal,
    "encoding": YamlEntry.parse_literal,
    "decimal": lambda entry: DECIMAL_MARKS[entry.parse_choice(DECIMAL_MARKS)],
    "given": settings.parse_json_object,
    "assuming": templates.parse_mapping,
    "real": lambda entry: entry.parse_items(lambda name: name.attach_position(name.parse_string())),
    "scores": _parse_scores,
}
