import json
import os
import shutil
import subprocess
import sys

import click
import pytest

from tests.support import reports
from tests.support.command import environment, run, unhang
from unhang.cli import main
from unhang.cli.output import Outputs
from unhang.model.errors import InputError

LOG = (
    "dgx7:8:9 [0] init.cc:7 NCCL WARN Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 3b000\n"
)


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "job.log").write_text(LOG)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_one_verdict_goes_out_in_every_format(here):
    result = unhang("explain", "job.log", "--json", "r.json", "--html", "r.html", "--markdown", "-")
    assert result.returncode == 1
    assert json.loads((here / "r.json").read_text())["findings"][0]["cause"] == "duplicate-gpu"
    assert "<code>duplicate-gpu</code>" in (here / "r.html").read_text()
    assert result.stdout.startswith("## unhang: failed") and "dgx7" not in result.stdout
    assert result.stderr.startswith("unhang: failed.")


@pytest.mark.parametrize("name", ["run", "attach", "explain", "doctor"])
def test_every_diagnosing_command_has_every_format(name):
    options = {param.name for param in main.unhang.get_command(click.Context(main.unhang), name).params}
    assert {"json", "html", "markdown"} <= options


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"json": "-", "html": "-"}, "only one report"),
        ({"json": "r", "html": "./r"}, "is also given to --json"),
        ({"html": "input"}, "is also an input"),
        ({"json": "job.log"}, "would be overwritten"),
        ({"json": "--html"}, "needs the name of a file"),
        ({"json": ""}, "needs the name of a file"),
        ({"markdown": "."}, "is a folder"),
        ({"html": "missing/r.html"}, "cannot be written: No such file"),
    ],
)
def test_a_bad_destination_is_refused_and_nothing_is_touched(here, files, complaint):
    with pytest.raises(InputError, match=complaint):
        Outputs(files, ["input"]).check()
    assert [(path.name, path.read_text()) for path in here.iterdir()] == [("job.log", LOG)]


@pytest.mark.parametrize("kind", ["json", "html", "markdown"])
def test_an_earlier_report_may_be_replaced_whatever_its_name(here, kind):
    outputs = Outputs({kind: "report.out"})
    for world in (2, 16):
        outputs.check()
        assert outputs.write(reports.mismatch(world, world - 1))
    assert "Rank 15" in (here / "report.out").read_text()


def test_a_file_that_fails_costs_only_itself(here, capsys):
    assert Outputs({"html": "gone/r.html", "json": "r.json"}).finish(reports.mismatch()) == 125
    printed = capsys.readouterr()
    assert "--html gone/r.html: not written" in printed.err
    assert printed.out.startswith("unhang: hung") and (here / "r.json").exists()


def test_a_variable_sets_an_option_and_the_command_line_wins(here):
    unhang("explain", "job.log", "--json", "flag.json", UNHANG_JSON="var.json", UNHANG_HTML="var.html")
    assert sorted(path.name for path in here.iterdir()) == ["flag.json", "job.log", "var.html"]


def test_the_variables_of_run_reach_its_options(monkeypatch):
    settings = {"STALL_AFTER": "120", "ON_HANG": "stop", "NOTIFY": "http://127.0.0.1/x", "FORCE": "1"}
    for name, value in settings.items():
        monkeypatch.setenv(f"UNHANG_{name}", value)
    command = main.unhang.get_command(click.Context(main.unhang), "run")
    values = command.make_context("run", ["--", "true"]).params
    by_flag = {param.opts[0]: values.get(param.name) for param in command.params}
    flags = ("--stall-after", "--on-hang", "--notify", "--force")
    assert [by_flag[flag] for flag in flags] == [120, "stop", "http://127.0.0.1/x", True]


def test_a_bad_variable_is_named_and_the_job_does_not_start(here):
    result = unhang("run", "--", sys.executable, "-c", "print('started')", UNHANG_ON_HANG="panic")
    assert (result.returncode, result.stdout) == (125, "")
    assert result.stderr.startswith("unhang: UNHANG_ON_HANG: 'panic'") and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [(["explian", "a"], "did you mean explain?"), (["torchrun", "a.py"], "unhang run -- COMMAND")],
)
def test_a_wrong_command_gets_one_line(arguments, hint):
    result = unhang(*arguments)
    assert result.returncode == 2
    assert result.stderr.endswith(f"{hint}\n") and result.stderr.count("\n") == 1


def test_a_reader_that_has_gone_changes_no_exit_code(here):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        argv = [sys.executable, "-m", "unhang", "explain", "job.log"]
        result = subprocess.run(argv, stdout=pipe, stderr=subprocess.PIPE, env=environment())
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["-c", "import unhang"], {"click", "msgspec", "psutil"}),
        (["-m", "unhang", "--version"], {"msgspec", "psutil", "rich", "jinja2"}),
        (["-m", "unhang", "explain", "job.log"], {"jinja2", "torch", "pynvml", "urllib.request"}),
    ],
)
def test_start_up_loads_only_what_is_used(here, arguments, unwanted):
    lines = run(sys.executable, "-X", "importtime", *arguments).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "unhang" in loaded and not loaded & unwanted


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("unhang ex", "plain,explain"),
        ("unhang explain --mark", "plain,--markdown"),
        ("unhang explain jo", "file,jo"),
        ("unhang explain --html re", "file,re"),
        ("unhang run --on-hang s", "plain,stop"),
        ("unhang run -- python tr", "file,tr"),
        ("unhang causes stale-b", "plain,stale-build-lock"),
    ],
)
def test_completion_offers_commands_options_paths_and_causes(typed, offered):
    words = {"COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    assert unhang(_UNHANG_COMPLETE="bash_complete", **words).stdout.split() == [offered]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shell", "script", "expected"),
    [
        (
            "bash",
            'eval "$(unhang --completion bash)"; COMP_WORDS=(unhang ex); COMP_CWORD=1\n'
            '_unhang_completion unhang; echo "${COMPREPLY[@]}"',
            "explain",
        ),
        (
            "zsh",
            'autoload -U compinit; compinit -u -D; eval "$(unhang --completion zsh)"; echo $_comps[unhang]',
            "_unhang_completion",
        ),
        ("fish", "unhang --completion fish | source; complete -C 'unhang explain jo'", "job.log"),
    ],
)
def test_real_shells_take_the_completion_script(here, shell, script, expected):
    assert shutil.which(shell), f"{shell} is missing: run make tools"
    result = run(shell, "-c", script, HOME=str(here))
    assert result.stdout.split()[:1] == [expected], result.stderr
