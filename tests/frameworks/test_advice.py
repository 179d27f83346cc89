"""Which framework's advice a finding gets, and which frame is the user's."""

import pytest

from unhang.facts.merge import build_job
from unhang.model.bundle import Bundle
from unhang.model.causes import CAUSES
from unhang.model.causes.frameworks import FRAMEWORKS
from unhang.model.frames import locate
from unhang.model.live import Agent, Frame, Node, Process, Snapshot, Thread, Watch
from unhang.model.report import Finding, Fix
from unhang.model.texts import Text
from unhang.rules.frameworks import tailor

SITE = "/env/lib/python3.11/site-packages/"
BACKWARD = ["torch/autograd/graph.py:backward"]
GATHER = ["accelerate/utils/operations.py:gather", "accelerate/accelerator.py:gather"]


def stack(places, site=SITE):
    """Paths that are not absolute are a library's."""
    pairs = (place.split(":") for place in places)
    return [
        Frame(file=file if file[0] == "/" else site + file, line=1, function=name) for file, name in pairs
    ]


def job(*stacks, site=SITE):
    processes = [
        Process(
            pid=rank,
            agent=Agent(pid=rank, rank=rank, libraries={"accelerate": "1", "transformers": "5"}),
            threads=[Thread(is_main=True, frames=stack([*places, "/me/train.py:main"], site))],
        )
        for rank, places in enumerate(stacks)
    ]
    node = Node(host="a", after=Snapshot(clock=0, processes=processes))
    return Bundle(command="run", watch=Watch(nodes=[node]))


def advice(cause, bundle, *fixes):
    finding = Finding(cause=cause, confidence="likely", ranks=[0], summary="", fixes=list(map(Fix, fixes)))
    tailor(finding, build_job(bundle), bundle.texts)
    once = list(finding.fixes)
    tailor(finding, build_job(bundle), bundle.texts)
    assert finding.fixes == once
    return [fix.text for fix in once]


def test_all_advice_is_for_a_cause_in_the_catalogue():
    assert {cause for framework in FRAMEWORKS for cause in framework.fixes} <= CAUSES.keys()


def test_importing_a_framework_is_not_using_it():
    bundle = job(BACKWARD, ["transformers/models/gpt2/modeling_gpt2.py:forward"])
    assert advice("unused-parameters", bundle) == []


@pytest.mark.parametrize("site", [SITE, "C:\\env\\Lib\\site-packages\\"])
def test_the_trainer_hides_the_accelerator_under_it(site):
    bundle = job([], ["accelerate/accelerator.py:backward", "transformers/trainer.py:train"], site=site)
    first, general = advice("unused-parameters", bundle)
    assert "ddp_find_unused_parameters=True" in first
    assert general == CAUSES["unused-parameters"].fixes[0]


def test_the_call_at_fault_comes_before_the_rules_advice_and_that_before_the_frameworks():
    fixes = advice("collective-mismatch", job(GATHER, BACKWARD), "Use the groups in order.")
    assert "pad_across_processes" in fixes[0]
    assert fixes[1] == "Use the groups in order."
    assert "unwrap_model" in fixes[2]


def test_a_call_that_only_led_to_the_users_hook_is_not_at_fault():
    hook = ["/me/train.py:compute_metrics", "transformers/trainer.py:evaluate"]
    assert not any("should_evaluate" in fix for fix in advice("collective-mismatch", job(hook, BACKWARD)))


@pytest.mark.parametrize(
    ("text", "tailored"),
    [
        (f'  File "{SITE}lightning/pytorch/trainer/call.py", line 4, in fit', True),
        ('  File "C:\\env\\Lib\\site-packages\\pytorch_lightning\\trainer\\call.py", line 4', True),
        ("I also tried pytorch_lightning/ and it was the same", False),
    ],
)
def test_a_log_names_its_framework_in_tracebacks(text, tailored):
    fixes = advice("unused-parameters", Bundle(command="explain", texts=[Text(name="log", text=text)]))
    assert any("ddp_find_unused_parameters_true" in fix for fix in fixes) == tailored


@pytest.mark.parametrize(
    ("places", "function"),
    [
        (["lightning/pytorch/core/module.py:log", "/me/model.py:hook", "/me/train.py:main"], "hook"),
        (["/me/transformers/src/transformers/trainer.py:train", "/me/train.py:main"], "main"),
        (["/me/project/src/lightning/module.py:step", "/me/train.py:main"], "step"),
        ([*BACKWARD, "transformers/trainer.py:training_step", "/env/bin/trl:<module>"], "training_step"),
        ([*BACKWARD, "/me/bin/train:main"], "main"),
    ],
)
def test_the_location_is_the_users_frame_or_else_the_frameworks_call(places, function):
    assert locate(stack(places)).function == function
