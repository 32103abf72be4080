"""Which steps a table may leave out. One that raised, or gave NaN or inf, is always shown."""

from __future__ import annotations

from collections.abc import Iterator

from datafetch.render.outline import Node, outermost_first
from datafetch.render.table.field_lines import is_array, is_spoilt


def is_private_helper(node: Node) -> bool:
    """Whether an op has a private name, and either works for another op or gives no array."""
    row = node.row
    if row.op is None or not row.op.name.startswith("_") or _is_faulty(node):
        return False
    is_alone = all(inner.line and not _is_faulty(inner) for inner in outermost_first(node.inside))
    return is_alone and (row.depth > 0 or not any(map(is_array, row.fields.values())))


def closing_order(nodes: list[Node]) -> list[Node]:
    """The steps whose insides may be folded, in the order in which to do so.

    Those with only statements inside come first, and then the innermost, the largest and the last.
    """
    found = [(has_ops(node), -level, -size([node]), -at, node) for at, (level, node) in enumerate(_closable(nodes, 0))]
    return [node for *_, node in sorted(found)]


def has_ops(node: Node) -> bool:
    return any(inner.row.op for inner in outermost_first(node.inside))


def size(nodes: list[Node]) -> int:
    return len(list(outermost_first(nodes)))


def _closable(nodes: list[Node], level: int) -> Iterator[tuple[int, Node]]:
    shown = [node for node in nodes if not (node.is_stage or node.is_quiet or is_private_helper(node))]
    for node in shown:
        inside = list(outermost_first(node.inside))
        is_worth_it = not all(inner.is_quiet for inner in inside) and not any(map(_is_faulty, inside))
        # A step that stands alone holds all of the work, and so does the statement that calls the transforms.
        holds_all = len(shown) == 1 or (node.line is not None and has_ops(node))
        if is_worth_it and not holds_all:
            yield level, node
        yield from _closable(node.inside, level + 1)


def _is_faulty(node: Node) -> bool:
    return bool(node.raised or node.row.errors) or any(map(is_spoilt, node.row.fields.values()))
