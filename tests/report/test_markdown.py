import getpass
import platform

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.support import reports
from unhang.model.report import Evidence, Report
from unhang.report.markdown import render
from unhang.report.scrub import Scrubber

TOKEN = "hf_" + "Ab3" * 11


def scrubbed(text):
    return Scrubber(Report(status="ok", notes=[text]))(text)


def tokens(page):
    for block in MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(page):
        yield block
        yield from block.children or ()


def test_it_has_the_verdict_the_line_the_fix_and_the_versions():
    page = render(reports.mismatch(16, 9))
    assert page.startswith("## unhang: hung for 6 s\n\nRank 9 calls all_reduce")
    for part in (
        "`collective-mismatch` (proven)",
        "| rank 9 on HOST2 **(to blame)** | `train.py:19 in log_loss` | `dist.all_reduce(loss)` |",
        "`DEBUG=1 python 'my train.py'`",
        "- torch: 2.7.1+cu128\n- cudnn: 9.1.0.70\n- gpus: 8 x NVIDIA H100\n",
        "~/proj/train.py:48 in main\n",
        "torch/distributed/distributed_c10d.py:104 in wait\n",
        "| 7 (differs) |",
        "| GPU0 | X | NV18 |",
    ):
        assert part in page


def test_no_field_lets_a_name_or_a_token_through(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "bobby")
    monkeypatch.setattr(platform, "node", lambda: "login7.hpc.example")
    monkeypatch.setenv("HOME", "/vol/secretlab/b")
    report = reports.with_text(
        reports.full(), f" alice bobby gpunode000 login7 /vol/secretlab/b {TOKEN} 10.1.2.3"
    )
    report.processes[0].host = "gpunode000"
    page = render(report)
    assert page.count("USER USER") > 30
    for private in ("alice", "bobby", "gpunode", "login7", "secretlab", TOKEN[3:], "10.1.2"):
        assert private not in page


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/ann/x/train.py:3, run by ann", "~/x/train.py:3, run by USER"),
        ("rm /nfs/home2/a/ann/runs/ann_exp/lock", "rm ~/runs/USER_exp/lock"),
        ('File "/Users/ann/a.py"', 'File "~/a.py"'),
        (r"C:\Users\Ann Lee\AppData\x.pyd of Ann", r"~\AppData\x.pyd of USER"),
        (r"'C:\\Users\\ann\\x.pyd'", r"'~\\x.pyd'"),
        (r"D:\work\annlee\train.py", ".../train.py"),
        ("/root/.cache/x", "~/.cache/x"),
        ("/lustre/bio/ann/.cache/torch_extensions/a/lock", ".../.cache/torch_extensions/a/lock"),
        ("HF_HOME=/scratch/ann", "HF_HOME=.../FOLDER"),
        ("HF_HOME=/data/ann.lee", "HF_HOME=.../FOLDER"),
        ("PATH=/usr/bin:/home/ann/bin", "PATH=/usr/bin:~/bin"),
        ("file:///home/ann/store", "file://~/store"),
        ("/dev/shm/torchinductor_ann/a", "/dev/shm/torchinductor_USER/a"),
        ("ann@dgx-3:~$ mail ann.lee@uni.edu", "USER@HOST1:~$ mail USER@HOST2"),
        ("dgx7:812:900 [0] NCCL WARN dgx7 failed", "HOST1:812:900 [0] NCCL WARN HOST1 failed"),
        ("  host      : dgx7.lab.example", "  host      : HOST1"),
        ("srun: error: cn12: task 3 of cn[10-14]", "srun: error: HOST1: task 3 of HOSTS"),
        ("*** JOB 5 ON cn12 CANCELLED", "*** JOB 5 ON HOST1 CANCELLED"),
        ("Mar  3 10:00:01 dgx7 kernel: NVRM", "Mar  3 10:00:01 HOST1 kernel: NVRM"),
        ("trying to connect to (head-0, 29500)", "trying to connect to (HOST1, 29500)"),
        ("Nothing listens at head-0:29500.", "Nothing listens at HOST1:29500."),
        ("Nothing listens at head-0:1234.", "Nothing listens at HOST1:1234."),
        ("MASTER_ADDR=head-0", "MASTER_ADDR=HOST1"),
        ("peer [10.0.0.7]:412, eth0:10.0.0.8<0>.", "peer [ADDRESS1]:412, eth0:ADDRESS2<0>."),
        ("[fe80::1ff:fe23:4567]:80 and 10.0.0.7.", "[ADDRESS2]:80 and ADDRESS1."),
        ("https://ann:pw@mlflow.corp.example/x", "https://<redacted>@HOST1/x"),
        ("GPU-8f6c1c2e-1b1a-4c3d-9e8f-0123456789ab", "GPU-UUID"),
    ],
)
def test_what_identifies_is_replaced(text, expected):
    assert scrubbed(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "/dev/shm has 64 MB; see /proc/sys/kernel/yama/ptrace_scope and /usr/lib/libnccl.so.2",
        "driver 570.86.15, CUDA 12.8, nvidia-cublas-cu12==12.4.5.8, kernel 5.15.0-91, 5.15.153.1-microsoft",
        "127.0.0.1:29500, 0.0.0.0, [::1]:80, localhost:29500",
        "PCI 0000:3b:00.0 at 12:30:45, c10d::Work::wait, ProcessGroupNCCL.cpp:1616, train.py:12345",
        "all_reduce(float32[4,8]) at 11.5 GB/s, send/recv, 3/4 ranks, torch/nn/module.py, x[::2]",
        "Root cause: needs root. https://pytorch.org/docs, self.net and scipy.io, y = x@W",
    ],
)
def test_what_a_maintainer_needs_is_kept(text):
    assert scrubbed(text) == text


def test_a_name_is_not_cut_in_half_before_it_is_replaced():
    report = reports.mismatch()
    report.findings[0].evidence = [
        Evidence("log", "x" * n + " gpunode000 " + "y" * 900) for n in range(388, 399)
    ]
    assert "gpun" not in render(report)


@settings(max_examples=40)
@example("<img src=x onerror=alert(1)> [a](b) ![c](d) **e** _f_ ~~g~~ | `h` ``` </details> &amp;")
@example(" a@b|c \\| `x\\")
@given(st.text("`*_[]()<>!#|~\\&@:/-+=1. a\n", max_size=16))
def test_text_adds_no_markup(text):
    def shape(report):
        return [token.type for token in tokens(render(report)) if token.type not in ("text", "code_inline")]

    report = reports.mismatch()
    report.notes = ["x"]
    plain = shape(report)
    report = reports.with_text(report, text)
    report.notes = [text + "x"]
    assert shape(report) == plain


def test_text_mentions_nobody_and_links_nothing():
    report = Report(
        status="ok", summary="@torch.no_grad() fails in call #12, see https://pytorch.org/a_b *now*"
    )
    inline = list(tokens(render(report)))
    assert [t.content for t in inline if t.type == "code_inline"] == [
        "@torch.no_grad()",
        "#12,",
        "https://pytorch.org/a_b",
    ]
    assert " *now*" in [t.content for t in inline if t.type == "text"]


@pytest.mark.parametrize(
    "report", [reports.scattered(1024), reports.with_text(reports.full(), " word" * 400)]
)
def test_it_fits_an_issue(report):
    page = render(report)
    assert len(page) < 65_536
    assert "Versions and hardware" in page
