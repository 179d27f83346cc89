"""Lays out the wait graph: those who wait on the left, those they wait for on the right."""

from collections.abc import Sequence
from dataclasses import dataclass

from unhang.model.ranks import unpack
from unhang.model.report import ProcessRow
from unhang.report.group_rows import RowGroup, group_rows, is_rank

MOST_NODES = 8
WIDTH, HEIGHT = 280, 96
GAP_X, GAP_Y = 64, 20
MARGIN = 4
LANE = 16  # Between the arrows that run under the boxes.


@dataclass
class Box:
    group: RowGroup
    x: int
    y: int


@dataclass
class Arrow:
    source: int
    target: int
    path: str  # In SVG's notation.
    in_cycle: bool


@dataclass
class WaitDiagram:
    nodes: list[Box]
    edges: list[Arrow]
    width: int
    height: int


def wait_graph(rows: Sequence[ProcessRow]) -> WaitDiagram | None:
    members = group_rows(rows, MOST_NODES)
    if not members:
        return None
    awaited = _awaited(members)
    layers = _layers(awaited, [group.culprit for group in members])
    columns = [[n for n, layer in enumerate(layers) if layer == x] for x in range(max(layers), -1, -1)]
    tallest = max(map(len, columns))
    direct = all(abs(layers[n] - layers[t]) == 1 for n, targets in enumerate(awaited) for t in targets)
    side = MARGIN if direct else GAP_X // 2
    nodes = [Box(group, 0, 0) for group in members]
    for x, column in enumerate(columns):
        for y, index in enumerate(column):
            nodes[index].x = side + x * (WIDTH + GAP_X)
            nodes[index].y = MARGIN + (2 * y + tallest - len(column)) * (HEIGHT + GAP_Y) // 2
    bottom = MARGIN + tallest * (HEIGHT + GAP_Y) - GAP_Y
    edges, lanes = [], 0
    for source, targets in enumerate(awaited):
        for target in sorted(targets):
            if abs(layers[source] - layers[target]) == 1:
                path = _across(nodes[source], nodes[target])
            else:
                lanes += 1
                path = _around(nodes[source], nodes[target], bottom + LANE * lanes)
            # Ranks in one box may wait for each other in a chain, which is no cycle.
            edges.append(Arrow(source, target, path, source != target and _reaches(awaited, target, source)))
    width = len(columns) * (WIDTH + GAP_X) - GAP_X + 2 * side
    return WaitDiagram(nodes, edges, width, bottom + LANE * lanes + MARGIN)


def _awaited(members: list[RowGroup]) -> list[set[int]]:
    """For each group, the groups that it waits for."""
    by_rank = {row.rank: n for n, group in enumerate(members) for row in group.rows if is_rank(row)}
    by_pid = {(row.host, row.pid): n for n, group in enumerate(members) for row in group.rows}
    awaited = []
    for group in members:
        ranks = {rank for text in {row.waits_for_ranks for row in group.rows} for rank in unpack(text)}
        pids = {(row.host, pid) for row in group.rows for pid in row.waits_for_pids}
        targets = {by_rank[rank] for rank in ranks if rank in by_rank}
        awaited.append(targets | {by_pid[pid] for pid in pids if pid in by_pid})
    return awaited


def _layers(awaited: list[set[int]], culprits: list[bool]) -> list[int]:
    """The length of the longest wait from each group. A cycle is cut so that its culprit comes last."""
    awaited = [
        {t for t in targets if not (culprits[n] and not culprits[t] and _reaches(awaited, t, n))}
        for n, targets in enumerate(awaited)
    ]
    layers: dict[int, int] = {}
    entered: set[int] = set()

    def visit(node: int) -> None:
        entered.add(node)
        for target in sorted(awaited[node], reverse=True):
            if target not in entered:
                visit(target)
        layers[node] = 1 + max((layers[target] for target in awaited[node] if target in layers), default=-1)

    for node in reversed(range(len(awaited))):
        if node not in entered:
            visit(node)
    return [layers[node] for node in range(len(awaited))]


def _reaches(awaited: list[set[int]], start: int, goal: int) -> bool:
    seen, todo = {start}, [start]
    while todo:
        new = awaited[todo.pop()] - seen
        seen |= new
        todo += new
    return goal in seen


def _across(source: Box, target: Box) -> str:
    """To the next column. An arrow that points back runs lower, so that a pair can be told apart."""
    way, x, y = (1, WIDTH, HEIGHT * 2 // 5) if target.x > source.x else (-1, 0, HEIGHT * 3 // 5)
    drop, span = target.y - source.y, way * (GAP_X - 12)
    return f"M{source.x + x} {source.y + y} c{span // 2} 0 {span // 2} {drop} {span} {drop} h{way * 10}"


def _around(source: Box, target: Box, lane: int) -> str:
    """Down a gap between columns, along a lane below all boxes, and up again."""
    start, end, out = source.y + HEIGHT * 4 // 5, target.y + HEIGHT * 4 // 5, GAP_X * 3 // 8
    along = target.x - source.x - WIDTH - 2 * out
    return f"M{source.x + WIDTH} {start} h{out} V{lane} h{along} V{end} h{out - 2}"
