"""Rendering of a diagram as a Mermaid flowchart. Nodes have no fill colour, so that both page themes work."""

import re
from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from engine.analysis.diagram.builder import Diagram, DiagramEdge, DiagramGroup, DiagramNode

# Mermaid's default limits, which a chart cannot override.
MAX_EDGES = 500
MAX_CHARACTERS = 50_000

_NODE_SHAPES = frozendict(
    {
        **dict.fromkeys(("match", "while", "for_each", "next"), "{{%s}}"),  # hexagon
        **dict.fromkeys(("start", "end", "state", "return", "fail"), "([%s])"),  # stadium
        **dict.fromkeys(("call", "tool"), "[[%s]]"),  # subroutine
        "ask": "(%s)",
        "ask_person": "[/%s/]",
    }
)
_STROKE_COLOURS = frozendict(ask="#2f81f7", ask_person="#bf8700", call="#2da44e", tool="#2da44e", fail="#e5534b")
_EDGE_ARROWS = frozendict(next="-->", repeat="-->", error="-.->", uses="-.-")
# Mermaid parses HTML, Markdown and its own statements even inside quotes, so these become entity codes.
_MARKUP_PATTERN = re.compile(
    r"""[^\w ,./'?!=+()\[\]{}|…-]  # any character not known to be inert
    | (?<![^\W_])_ | _(?![^\W_])   # emphasis
    | (?<=\])\(                    # a link
    | ^[+-] | (?<=\d)[.)](?=[ ])   # a list
    | (?<=direction)[ ]""",
    re.VERBOSE,
)
# Mermaid decodes entity codes before it parses mathematics, icons, line breaks and its own placeholders, so a word
# joiner is inserted into those sequences.
_WORD_JOINER_PATTERN = re.compile(r"(?<=\$)(?=\$)|(?<=:)(?=fa-)|(?<=\\)(?=n)|(?<=ﬂ)(?=°)|(?<=¶)(?=ß)")


def render_mermaid(diagram: Diagram) -> str:
    """Return the Mermaid source of `diagram`."""
    return "\n".join(_MermaidWriter(_add_heading_nodes(diagram)).iter_lines())


def exceeds_mermaid_limits(chart: str) -> bool:
    """Return whether the Mermaid source `chart` exceeds `MAX_CHARACTERS` or `MAX_EDGES`."""
    return len(chart) > MAX_CHARACTERS or len(re.findall(r"^  n\d+ ", chart, re.MULTILINE)) > MAX_EDGES


def _add_heading_nodes(diagram: Diagram) -> Diagram:
    """Return `diagram` with each group's title as its first node, because Mermaid routes edges through titles."""
    headings = {
        group.entry: DiagramNode(f"{group.id}/heading", "state", group.title, group=group.id)
        for group in diagram.groups
        if group.title
    }
    nodes = {}
    for node in diagram.nodes.values():
        if heading := headings.get(node.id):
            nodes[heading.id] = heading
        nodes[node.id] = node
    edges = [
        replace(edge, target=headings[edge.target].id) if edge.target in headings and edge.kind != "repeat" else edge
        for edge in diagram.edges
    ]
    edges += [DiagramEdge(heading.id, entry_id) for entry_id, heading in headings.items()]
    return Diagram(nodes, edges, diagram.groups)


class _MermaidWriter:
    def __init__(self, diagram: Diagram) -> None:
        self._diagram = diagram
        # Ids are generated, because those in the machine file could be Mermaid keywords.
        self._node_ids = {node_id: f"n{index}" for index, node_id in enumerate(diagram.nodes)}
        self._subgraph_ids = {group.id: f"g{index}" for index, group in enumerate(diagram.groups)}
        self._parent_groups = {group.id: group.parent for group in diagram.groups}
        self._children: defaultdict[str | None, list[DiagramNode | DiagramGroup]] = defaultdict(list)
        for node in diagram.nodes.values():
            self._children[node.group].append(node)
        for group in diagram.groups:
            self._children[group.parent].append(group)

    def iter_lines(self) -> Iterator[str]:
        yield "flowchart TD"
        yield from self._iter_group_lines(None, "  ")
        edges = map(self._format_edge, self._diagram.edges)
        yield from (f"  {line}" for line in (*edges, *self._iter_layout_links(), *self._iter_styles()))

    def _iter_group_lines(self, group_id: str | None, indent: str) -> Iterator[str]:
        for child in self._children[group_id]:
            if isinstance(child, DiagramNode):
                yield indent + self._node_ids[child.id] + _NODE_SHAPES.get(child.kind, "[%s]") % _format_node(child)
            else:
                yield f'{indent}subgraph {self._subgraph_ids[child.id]} [" "]'
                yield from self._iter_group_lines(child.id, indent + "  ")
                yield f"{indent}end"

    def _format_edge(self, edge: DiagramEdge) -> str:
        label = f'|"{_escape_text(edge.label)}"|' if edge.label else ""
        return f"{self._node_ids[edge.source]} {_EDGE_ARROWS[edge.kind]}{label} {self._node_ids[edge.target]}"

    def _iter_layout_links(self) -> Iterator[str]:
        """Yield invisible links that put a loop's successor below its body instead of beside it."""
        node_indexes = {node_id: index for index, node_id in enumerate(self._diagram.nodes)}
        tails_by_loop = {edge.target: edge.source for edge in self._diagram.edges if edge.kind == "repeat"}
        for edge in self._diagram.edges:
            tail_id = tails_by_loop.get(edge.source)
            if (
                tail_id
                and node_indexes[edge.target] > node_indexes[tail_id]
                and not self._is_in_group(edge.target, self._diagram.nodes[edge.source].group)
            ):
                yield f"{self._node_ids[tail_id]} ~~~ {self._node_ids[edge.target]}"

    def _is_in_group(self, node_id: str, group_id: str | None) -> bool:
        ancestor_id = self._diagram.nodes[node_id].group
        while ancestor_id and ancestor_id != group_id:
            ancestor_id = self._parent_groups[ancestor_id]
        return ancestor_id == group_id

    def _iter_styles(self) -> Iterator[str]:
        for kind, colour in _STROKE_COLOURS.items():
            if node_ids := [self._node_ids[node.id] for node in self._diagram.nodes.values() if node.kind == kind]:
                yield f"classDef {kind}s stroke:{colour},stroke-width:2px"
                yield f"class {','.join(node_ids)} {kind}s"
        if self._diagram.groups:
            yield "classDef groups fill:#8881,stroke:#888"
            yield f"class {','.join(self._subgraph_ids.values())} groups"


def _format_node(node: DiagramNode) -> str:
    return '"' + "<br>".join([f"<b>{_escape_text(node.title)}</b>", *map(_escape_text, node.details)]) + '"'


def _escape_text(text: str) -> str:
    return _MARKUP_PATTERN.sub(lambda match: f"#{ord(match[0])};", _WORD_JOINER_PATTERN.sub("\N{WORD JOINER}", text))
