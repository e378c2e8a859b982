"""Formats benchmark results as Markdown tables and an SVG chart."""

from typing import NamedTuple


class ReportRow(NamedTuple):
    title: str
    workload: str
    metric: str
    unit: str
    is_charted: bool = False


DISPLAY_NAMES = {
    "engine": "engine",
    "langgraph": "LangGraph",
    "pydantic_ai": "Pydantic AI",
    "openai_agents": "OpenAI Agents",
    "burr": "Burr",
    "flatmachines": "FlatMachines",
    "sdk": "bare SDK",
}
UNIT_SCALES = {"µs": 1e-6, "ms": 1e-3, "s": 1, "MB": 1e6}
ROWS = [
    ReportRow("Loop, not stored: an iteration", "loop", "cpu", "µs", is_charted=True),
    ReportRow("Loop, durable: an iteration", "durable", "cpu", "µs", is_charted=True),
    ReportRow("Loop, durable: disk", "durable", "disk", "MB"),
    ReportRow("Loop, durable, unsafe tool: an iteration", "synced", "cpu", "µs"),
    ReportRow("The same, wall time", "synced", "wall", "µs"),
    ReportRow("Agent: a turn", "turn", "cpu", "ms", is_charted=True),
    ReportRow("500 agents at once", "crowd", "cpu", "s", is_charted=True),
    ReportRow("500 agents at once: memory", "crowd", "memory", "MB"),
    ReportRow("Whole process, from Python", "process", "cpu", "s"),
    ReportRow("Whole process, `engine run`", "command", "cpu", "s", is_charted=True),
]


def iter_rows(results):
    """Yield each row that has results, with its values by framework in the row's unit."""
    if process_results := results.get("process"):
        results = results | {"command": process_results | {"engine": process_results["command"]}}
    for row in ROWS:
        if metrics := results.get(row.workload):
            scale = UNIT_SCALES[row.unit]
            yield row, {name: metrics[name][row.metric] / scale for name in DISPLAY_NAMES if name in metrics}


def format_quantity(value, unit):
    precision = 0 if value >= 20 else 1 if value >= 2 else 2
    return f"{value:,.{precision}f} {unit}"


def format_results_table(results):
    table_rows = []
    for row, values in iter_rows(results):
        cells = {name: format_quantity(value, row.unit) for name, value in values.items()}
        for peer in values.keys() - {"engine", "sdk"}:
            cells[peer] += f" ({values[peer] / values['engine']:,.1f}x)"
        table_rows.append([row.title, *(cells.get(name, "") for name in DISPLAY_NAMES)])
    return format_markdown_table(DISPLAY_NAMES.values(), table_rows)


def format_profile_table(results):
    profiles = {
        f"{workload}, {framework}": shares
        for workload, shares_by_framework in results.items()
        for framework, shares in shares_by_framework.items()
    }
    components = list(next(iter(profiles.values())))
    table_rows = [[title, *(f"{shares[name]:.0%}" for name in components)] for title, shares in profiles.items()]
    return format_markdown_table(components, table_rows)


def format_markdown_table(value_headers, rows):
    header = ["Workload", *value_headers]
    alignment = ["---", *("--:" for _ in value_headers)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, alignment, *rows))


def render_chart(results):
    """Return an SVG bar chart in which each workload has its own linear scale."""
    elements = []
    y = 8
    for row, values in iter_rows(results):
        if not row.is_charted:
            continue
        values.pop("sdk", None)
        title = row.title.replace("`", "")
        elements.append(f'<text x="16" y="{y + 22}" font-weight="bold">{title} (CPU, less is better)</text>')
        y += 32
        for name in sorted(values, key=values.get):
            width = max(480 * values[name] / max(values.values()), 1)
            color = "#1a7f37" if name == "engine" else "#afb8c1"
            label = format_quantity(values[name], row.unit)
            elements.append(f'<text x="130" y="{y + 13}" text-anchor="end">{DISPLAY_NAMES[name]}</text>')
            elements.append(f'<rect x="138" y="{y}" width="{width:.1f}" height="16" fill="{color}"/>')
            elements.append(f'<text x="{144 + width:.1f}" y="{y + 13}">{label}</text>')
            y += 20
    start_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {y + 12}" width="720" font-family="sans-serif" '
        'font-size="13">'
    )
    return "\n".join([start_tag, '<rect width="100%" height="100%" fill="#fff"/>', *elements, "</svg>\n"])
