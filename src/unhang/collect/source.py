"""The source text behind a frame, and the loops and branches around it."""

import ast
import functools
import os
import re
import warnings

from unhang.collect.redact import redact_text
from unhang.model.frames import is_user
from unhang.model.live import Frame

MOST_BYTES = 1 << 20
MOST_TEXT = 240
MOST_LINES = 12
MOST_BRANCHES = 32

_IDLE_STATEMENT = re.compile(r"pass|continue|break|[\w.]*(sleep|sched_yield)\(.*\)|\w+ \+= [\d.]+")
_ABOUT_THE_RANK = re.compile(r"(?i)rank|main_process|master|is_main|global_zero|(?<!% )\b[a-z]\w* [=!]= \d\b")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BRANCHES = (ast.If, ast.Match, ast.ExceptHandler)


def annotate_stack(frames: list[Frame], cwd: str = "") -> None:
    """Give source text to the innermost frame and to the user's innermost few."""
    for frame in frames[:1] + [frame for frame in frames if is_user(frame.file)][:6]:
        if not frame.source:
            annotate(frame, cwd)


def annotate(frame: Frame, cwd: str = "") -> None:
    path = os.path.join(cwd, frame.file)
    try:
        modified = os.stat(path).st_mtime_ns
        lines = _lines(path, modified)
    except (OSError, ValueError):
        return
    if not 0 < frame.line <= len(lines):
        return
    frame.source = redact_text(_statement(lines, frame.line - 1))[:MOST_TEXT]
    if is_user(frame.file) and (tree := _tree(path, modified)):
        _describe_surroundings(frame, tree)


@functools.lru_cache(maxsize=16)
def _lines(path: str, _modified: int) -> list[str]:
    if not os.path.isfile(path):
        return []
    with open(path, "rb") as file:
        return [line.decode("utf-8-sig", "replace") for line in file.read(MOST_BYTES).splitlines()]


@functools.lru_cache(maxsize=8)
def _tree(path: str, modified: int) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse("\n".join(_lines(path, modified)))
    except (SyntaxError, ValueError, RecursionError):
        return None


def _statement(lines: list[str], index: int) -> str:
    """The line, with those that complete its brackets."""
    text = ""
    for line in lines[index : index + MOST_LINES]:
        text = f"{text} {_without_comment(line)}".strip()
        if sum(map(text.count, "([{")) <= sum(map(text.count, ")]}")):
            break
    return text.replace("( ", "(").replace(", )", ")").replace(" )", ")")


def _without_comment(line: str) -> str:
    return re.sub(r"(^|\s)#[^\"']*$", "", line[: MOST_TEXT * 4]).strip()


def _describe_surroundings(frame: Frame, tree: ast.Module) -> None:
    scope, around = _enclosing(tree, frame.line)
    backward = {
        node.lineno for node in _walk(scope) if isinstance(node, ast.Call) and _name(node) == "backward"
    }
    frame.backward_line = backward.pop() if len(backward) == 1 else None
    branches = (
        n for n in _walk(scope) if isinstance(n, ast.If) and _ABOUT_THE_RANK.search(ast.unparse(n.test))
    )
    blocks = (block for node in branches for block in (node.body, node.orelse) if block)
    frame.rank_branches = [(block[0].lineno, block[-1].end_lineno or 0) for block in blocks][:MOST_BRANCHES]
    loops = [node for node in around if isinstance(node, ast.For | ast.While)]
    if not loops:
        return
    loop = loops[-1]
    frame.loop_lines, frame.loop_depth = (loop.lineno, loop.end_lineno or loop.lineno), len(loops)
    frame.loop = redact_text(_polling_tests(loop))[:MOST_TEXT]
    guards = (node for node in around[: around.index(loop)] if isinstance(node, (*_BRANCHES, ast.Try)))
    frame.loop_is_plain = (
        isinstance(loop, ast.For)
        and all(isinstance(guard, ast.If) and "__name__" in ast.unparse(guard.test) for guard in guards)
        and not any(map(_is_another_way, _walk(loop)))
    )


def _enclosing(tree: ast.Module, line: int) -> tuple[ast.AST, list[ast.AST]]:
    """The function or module that holds the line, and its statements around the line, outermost first."""
    scope: ast.AST = tree
    around: list[ast.AST] = []
    for node in ast.walk(tree):  # Parents come before their children.
        if isinstance(node, ast.stmt | ast.ExceptHandler) and node.lineno <= line <= (node.end_lineno or 0):
            scope, around = (node, []) if isinstance(node, _SCOPES) else (scope, [*around, node])
    return scope, around


def _walk(top: ast.AST) -> list[ast.AST]:
    """Without the functions that are only defined there."""
    nodes = [top]
    for node in nodes:
        nodes += [child for child in ast.iter_child_nodes(node) if not isinstance(child, _SCOPES)]
    return nodes


def _name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def _is_another_way(node: ast.AST) -> bool:
    """Whether it can leave a loop early, or go round it without a training step."""
    if isinstance(node, _BRANCHES):
        return any(isinstance(inner, ast.Call) and _name(inner) == "backward" for inner in _walk(node))
    if isinstance(node, ast.Call):
        return _name(node).endswith(("exit", "no_sync"))
    return isinstance(node, ast.Break | ast.Continue | ast.Return | ast.Raise | ast.Try)


def _polling_tests(loop: ast.For | ast.While) -> str:
    """The tests of a `while` loop, if it does nothing else but sleep."""
    tests = []
    for node in ast.walk(loop):
        if isinstance(node, ast.While | ast.If):
            tests.append(ast.unparse(node.test))
        elif isinstance(node, ast.stmt) and not _IDLE_STATEMENT.fullmatch(ast.unparse(node)):
            return ""
    return "; ".join(tests)
