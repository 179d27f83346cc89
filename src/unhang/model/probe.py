"""The results of active tests."""

from typing import Literal

from msgspec import Struct, field

Result = Literal["passed", "wrong", "hung", "error"]


class ProbeStep(Struct, kw_only=True, omit_defaults=True):
    """One check within a trial: a GPU, a pair, a call or a size."""

    name: str
    result: Result
    devices: list[int] = []  # CUDA's numbers.
    size: int = 0  # Bytes.
    rate: float | None = None  # Bytes a second.
    detail: str = ""


class ProbeTrial(Struct, kw_only=True, omit_defaults=True):
    """One stage of the probe, run once."""

    stage: str = field(name="rung")  # "compute", "copy", "comm", "all_reduce" or "ddp".
    setting: dict[str, str] = {}  # Variables that were added to try to make it pass.
    result: Result
    steps: list[ProbeStep] = []
    detail: str = ""
    deadline_s: float = 0.0
    survivors: list[int] = []  # Processes that outlived SIGKILL.


class Probe(Struct, kw_only=True, omit_defaults=True):
    backend: str = ""  # "nccl" or "gloo"; empty where it never got that far.
    devices: list[str] = []  # Names, in CUDA's order.
    ranks: int = 0
    trials: list[ProbeTrial] = []
    not_run: str = ""  # Why it did not start or did not finish, with the remedy.
