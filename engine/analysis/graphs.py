"""Directed graph traversals. All are iterative, because states, flows and machines can form chains of any length."""

from collections.abc import Hashable, Iterable, Mapping


def list_postorder[N: Hashable](
    roots: Iterable[N], edges: Mapping[N, Iterable[N]], visited: set[N] | None = None
) -> list[N]:
    """Return the nodes reachable from `roots`, each after its successors unless they form a cycle.

    Nodes in `visited` are not entered, and the returned nodes are added to it.
    """
    if visited is None:
        visited = set()
    order: list[N] = []
    path: list[N] = []
    stack = [iter(roots)]
    while stack:
        node = next((node for node in stack[-1] if node not in visited), None)
        if node is not None:
            visited.add(node)
            path.append(node)
            stack.append(iter(edges.get(node, ())))
        else:
            stack.pop()
            if path:
                order.append(path.pop())
    return order


def find_cyclic_nodes[N: Hashable](edges: Mapping[N, list[N]]) -> set[N]:
    """Return the nodes that lie on a cycle, using Kosaraju's algorithm."""
    reversed_edges: dict[N, list[N]] = {}
    for source, targets in edges.items():
        for target in targets:
            reversed_edges.setdefault(target, []).append(source)
    visited: set[N] = set()
    components = [list_postorder([node], reversed_edges, visited) for node in reversed(list_postorder(edges, edges))]
    return {node for component in components for node in component if len(component) > 1 or node in edges.get(node, ())}
