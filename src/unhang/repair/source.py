"""Reads the job's own code, without running it, for lines that would undo a repair or make it unsafe."""

import ast
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from unhang.collect.bounded import within
from unhang.collect.redact import redact_text

MOST_FILES = 400
MOST_BYTES = 1 << 20
TIMEOUT_S = 10
SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".sbatch", ".slurm", ".bat", ".cmd", ".ps1")
_SHELL_SETTING = re.compile(r"(?:^|[\s;&(\"]|\$env:)([A-Z][A-Z0-9_]*) ?=(\S*)")
_PORT = re.compile(
    r"(?:tcp://[^\s/'\"]{0,255}:|(?:master|main_process)[_-]port[= ]"
    r"|rdzv[_-]endpoint[= ]\S{0,255}:)(\d{1,5})\b"
)


@dataclass(frozen=True)
class SourceLine:
    place: str  # "train.py:12"
    text: str


@dataclass
class ScriptFacts:
    sets: dict[str, SourceLine] = field(default_factory=dict)  # Variables that it sets whatever they were.
    ports: dict[int, SourceLine] = field(default_factory=dict)  # Rendezvous ports written into it.
    copies: SourceLine | None = None  # A call that copies between GPUs outside NCCL.
    build_directory: SourceLine | None = None  # A build folder of its own choice.
    shell_words: list[str] = field(default_factory=list)  # Of the shell scripts that start the job.


def read_source(argv: Sequence[str], more_files: Sequence[str] = ()) -> ScriptFacts:
    """The scripts on the command line and the modules beside them that they import."""
    reader = _SourceReader()
    with suppress(TimeoutError):  # What was read by then still counts.
        within(TIMEOUT_S, lambda: reader.read(argv, more_files))
    return reader.source


class _SourceReader:
    def __init__(self) -> None:
        self.source = ScriptFacts()
        self.roots = [Path()]
        self.queue: list[Path] = []

    def read(self, argv: Sequence[str], more_files: Sequence[str]) -> None:
        self._command(argv)
        for program, flag, code in zip(argv, argv[1:], argv[2:], strict=False):
            if os.path.basename(program) in SHELLS and re.fullmatch(r"-\w*c", flag):
                self._shell("the command, line ", code)
            elif flag == "-c":
                self._python("the command, line ", code, Path())
        for name in more_files:
            self._add(Path(name))
        for path in self.queue:  # It grows.
            try:
                with open(path, "rb") as file:
                    text = file.read(MOST_BYTES).decode("utf-8-sig", "replace")
            except OSError:
                continue
            if path.suffix == ".py":
                self._python(f"{_short(path)}:", text, path.parent)
            else:
                self._shell(f"{_short(path)}:", text)

    def _command(self, words: Sequence[str]) -> None:
        for previous, word in zip(["", *words], words, strict=False):
            if word.endswith(".py") and os.path.isfile(word):
                self.roots.append(Path(word).parent)
                self._add(Path(word))
            elif word.endswith(SHELL_SUFFIXES):
                self._add(Path(word))
            elif previous in ("-m", "--module"):
                self._import(f"{word}.__main__", self.roots)

    def _add(self, path: Path) -> None:
        if len(self.queue) < MOST_FILES and os.path.isfile(path):
            path = Path(os.path.abspath(path))
            if path not in self.queue:
                self.queue.append(path)

    def _import(self, name: str, roots: Sequence[Path]) -> None:
        for folder in roots:
            for part in filter(None, name.split(".")):
                self._add(folder / f"{part}.py")
                folder = folder / part
                if not os.path.isdir(folder):
                    break
                self._add(folder / "__init__.py")

    def _shell(self, prefix: str, text: str) -> None:
        for number, line in enumerate(text.splitlines(), start=1):
            if line.lstrip().lower().startswith(("#", "rem ", "::")):
                continue
            here = SourceLine(f"{prefix}{number}", _quote(line))
            for name, value in _SHELL_SETTING.findall(line):
                if name not in value:  # ${NAME:-default} keeps what it is given.
                    self.source.sets.setdefault(name, here)
                    if name == "MASTER_PORT" and (digits := re.match(r"[\"']?(\d{1,5})\b", value)):
                        self.source.ports.setdefault(int(digits[1]), here)
            for port in _PORT.findall(line):
                self.source.ports.setdefault(int(port), here)
            words = [word.strip("\"';") for word in line.split()]
            self.source.shell_words += words
            self._command(words)

    def _python(self, prefix: str, text: str, folder: Path) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return
        lines = re.split(r"\r\n?|\n", text)
        source = self.source
        parallel = {"DataParallel", "data_parallel"}
        for node, tests in _walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._import(alias.name, self.roots)
            elif isinstance(node, ast.ImportFrom):
                roots = [folder.joinpath(*[".."] * (node.level - 1))] if node.level else self.roots
                for alias in node.names:
                    self._import(f"{node.module or ''}.{alias.name}", roots)
                    if alias.name in parallel and alias.asname:
                        parallel.add(alias.asname)
            if not isinstance(node, (ast.Assign, ast.Call, ast.ClassDef)):
                continue
            here = SourceLine(f"{prefix}{node.lineno}", _quote(lines[node.lineno - 1]))
            for name, value in _settings(node):
                if not any(name in _strings(part) for part in (value, *tests)):
                    source.sets.setdefault(name, here)
                    if name == "MASTER_PORT":
                        source.ports.update(dict.fromkeys(_numbers(value), here))
            if isinstance(node, ast.ClassDef) and any(_last_name(base) in parallel for base in node.bases):
                source.copies = source.copies or here
            if not isinstance(node, ast.Call):
                continue
            keywords = {keyword.arg: keyword.value for keyword in node.keywords}
            called = _last_name(node.func)
            if called in parallel or _spreads(keywords.get("device_map")):
                source.copies = source.copies or here
            if called == "init_process_group":
                for port in (port for string in _strings(node) for port in _PORT.findall(string)):
                    source.ports.setdefault(int(port), here)
            # StyleGAN passes a folder too, but one below the folder that torch gives it.
            if "build_directory" in keywords and "_get_build_directory" not in text:
                source.build_directory = source.build_directory or here


def _walk(tree: ast.AST) -> Iterator[tuple[ast.AST, tuple[ast.AST, ...]]]:
    """Each node, in the order of the text, with the conditions of the `if`s around it."""
    stack: list[tuple[ast.AST, tuple[ast.AST, ...]]] = [(tree, ())]
    while stack:
        node, tests = stack.pop()
        yield node, tests
        inner = (*tests, node.test) if isinstance(node, ast.If) else tests
        stack += [(child, inner) for child in reversed(list(ast.iter_child_nodes(node)))]


def _settings(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Variables that a statement sets, with their values."""
    pairs: list[tuple[ast.AST | None, ast.AST]] = []
    if isinstance(node, ast.Assign):
        subscripts = [target for target in node.targets if isinstance(target, ast.Subscript)]
        pairs = [(target.slice, node.value) for target in subscripts if _last_name(target.value) == "environ"]
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr == "putenv" and len(node.args) == 2:
            pairs = [(node.args[0], node.args[1])]
        elif node.func.attr == "update" and _last_name(node.func.value) == "environ":
            pairs = [(ast.Constant(keyword.arg), keyword.value) for keyword in node.keywords]
            for table in node.args:
                pairs += zip(table.keys, table.values, strict=True) if isinstance(table, ast.Dict) else []
    for key, value in pairs:
        if isinstance(key, ast.Constant) and isinstance(key.value, str):
            yield key.value, value


def _spreads(device_map: ast.AST | None) -> bool:
    """Whether a device_map may put a model on several GPUs. {"": rank} and "cuda:0" do not."""
    if isinstance(device_map, ast.Constant):
        return device_map.value in ("auto", "balanced", "balanced_low_0", "sequential")
    if isinstance(device_map, ast.Dict):
        return len({ast.dump(value) for value in device_map.values}) > 1
    return device_map is not None and not isinstance(device_map, ast.JoinedStr)


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _strings(tree: ast.AST) -> list[str]:
    return [str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)]


def _numbers(tree: ast.AST) -> list[int]:
    return [int(text) for text in _strings(tree) if re.fullmatch(r"[0-9]{1,5}", text)]


def _quote(line: str) -> str:
    return redact_text(line.strip()[:400])[:120]


def _short(path: Path) -> str:
    with suppress(ValueError, OSError):
        return str(path.relative_to(Path.cwd()))
    return str(path)
