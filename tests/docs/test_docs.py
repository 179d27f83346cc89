import re
from pathlib import Path

import click
import msgspec
import pytest
from markdown_it import MarkdownIt

from tests.docs.examples import Example, examples, invocations, perform
from unhang.cli.main import COMMANDS, unhang
from unhang.model import report

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE = [page for page in PAGES if any(example.marker for example in examples(page.read_text("utf-8")))]


def unknown_words(arguments):
    """Commands and options that unhang does not have."""
    command, words = unhang, list(arguments)
    if words and not words[0].startswith("-"):
        command = unhang.get_command(click.Context(unhang), words.pop(0))
        if command is None:
            return arguments[:1]
    flags = {"-h", "--help"} | {
        flag for param in command.params for flag in param.opts + param.secondary_opts
    }
    own = words[: words.index("--")] if "--" in words else words
    return [word for word in own if word.startswith("--") and word.partition("=")[0] not in flags]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    for example in examples(page.read_text("utf-8")):
        if example.marker:
            perform(example, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_options_exist(page):
    used = [words for example in examples(page.read_text("utf-8")) for words in invocations(example)]
    assert [words for words in used if unknown_words(words)] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_use_real_options(name):
    text = unhang.get_command(click.Context(unhang), name).help.partition("Example")[2]
    used = list(invocations(Example(0, "sh", text, [])))
    assert name in [words[0] for words in used]
    assert [words for words in used if unknown_words(words)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    inline = [
        token for block in MarkdownIt().parse(page.read_text("utf-8")) for token in block.children or ()
    ]
    for link in filter(None, (token.attrGet("href") or token.attrGet("src") for token in inline)):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_every_field_of_the_report_is_documented():
    page = (ROOT / "docs" / "reports.md").read_text("utf-8")
    structs = [kind for kind in vars(report).values() if getattr(kind, "__module__", "") == report.__name__]
    fields = {field.name for kind in structs for field in msgspec.structs.fields(kind)}
    assert "stalled_s" in fields
    assert {name for name in fields if f"`{name}`" not in page} == set()


@pytest.mark.parametrize(
    "page",
    [
        "<!-- run -->\n```sh\nfalse\ntrue\n```",
        "<!-- run exit=1 -->\n```python\npass\n```",
        "<!-- run -->\n```console\n$ echo one two\none ... three\n```",
        "<!-- from Makefile -->\n```\nno such line\n```",
        "<!-- run -->\n\nText.\n\n```sh\ntrue\n```",
    ],
)
def test_a_wrong_example_fails(page, tmp_path):
    with pytest.raises(AssertionError):
        perform(examples(page)[0], tmp_path)


def test_a_wrong_option_is_noticed():
    [example] = examples("```sh\nsrun unhang explain --jsno a \\\n  --json b # --no\nunhang explian\n```")
    assert [unknown_words(words) for words in invocations(example)] == [["--jsno"], ["explian"]]
