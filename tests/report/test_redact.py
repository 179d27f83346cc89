import json
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unhang.collect.redact import allowed_env, redact_argv, redact_text

secrets = st.text(string.ascii_letters + string.digits, min_size=40, max_size=50).map("Zq9".__add__)
any_text = st.text(st.characters() | st.characters(categories=["Cs"]))
FORMS = [
    *("HF_TOKEN={}", "export WANDB_API_KEY='{}'", "AWS_SECRET_ACCESS_KEY={}", "OPENAI_KEY={}", "DB_PASS={}"),
    *('{{"api_key": "{}"}}', "password: {}", "password='two words {}'", "os.environ['HF_TOKEN'] = '{}'"),
    *("--hf-token {}", "--hf_token={}", "['--token', '{}']", "--api-key   {}", "wandb login {}"),
    *("--notify http://127.0.0.1/{}", "UNHANG_NOTIFY=http://127.0.0.1/{}", "wandb.login(key='{}')"),
    *("Authorization: Bearer {}", "{{'Authorization': 'Basic {}'}}", "authorization: token {}"),
    *("postgres://ann:{}@db/x", "postgres://ann:p@{}@db/x", "https://{}@host/repo.git"),
    *("https://host/a?X-Amz-Signature={}&b=1", "https://hooks.slack.com/services/T0/B0/{}"),
    *("hf_{}", "ghp_{}", "sk-{}", "xoxb-{}", "eyJ{0}.{0}.{0}"),
    "-----BEGIN RSA PRIVATE KEY-----\n{0}\n{0}\n-----END RSA PRIVATE KEY-----",
]


@given(secrets, any_text, any_text)
def test_a_secret_goes_whatever_surrounds_it(secret, before, after):
    for form in FORMS:
        assert secret not in redact_text(f"{before}\n{form.format(secret)}\n{after}"), form


NAMES = [
    "hub_token",
    "wandb_api_key",
    "secret_key",
    "HF_TOKEN",
    "password",
    "logger.comet.api-key",
    "API_KEY_2",
]
LAYOUTS = [
    *(
        "{0}     : {1}",
        "  {0} ........ {1}",
        "{0} = {1}",
        "{0}\t{1}",
        "{0}      {1}",
        "{0} -> {1}",
        "{0}: str = '{1}'",
    ),
    *("| {0} | {1} |", "│ {0}    │ {1}   │", "│\x1b[36m \x1b[0m\x1b[36m{0}\x1b[0m │ \x1b[35m{1}\x1b[0m │"),
    *("('{0}', '{1}')", '{{"{0}": "{1}"}}', "Namespace({0}='{1}', lr=0.1)", "{0}:\n  value: {1}"),
]
WRAPPERS = [str, json.dumps, lambda text: json.dumps({"args": json.dumps(text)})]
passwords = st.text(string.ascii_letters + string.digits + "!@#$%^&*+/_", min_size=6, max_size=40)


@given(st.sampled_from(NAMES), passwords.map("Zq{}9".format))
def test_a_secret_goes_in_each_layout_that_training_code_prints(name, secret):
    for layout in LAYOUTS:
        for wrap in WRAPPERS if layout.isprintable() and layout.isascii() else [str]:
            shown = redact_text(f"[rank0]: {wrap(layout.format(name, secret))}\nlr 0.125")
            assert secret[:4] not in shown and secret[-4:] not in shown, shown
            assert name in shown and shown.endswith("\nlr 0.125")


@pytest.mark.parametrize(
    "tell",
    [
        lambda value: allowed_env({"MY_SERVICE_TOKEN": value}),
        lambda value: redact_argv(["a.py", "--api-key", value]),
        lambda value: redact_argv(["a.py", f"logger.password={value}"]),
        lambda value: redact_argv(["sh", "-c", f"HF_TOKEN={value} python a.py"]),
    ],
)
def test_the_jobs_own_secret_goes_without_its_name(tell):
    assert redact_text("401 for Tr0ub4dor") == "401 for Tr0ub4dor"
    tell("Tr0ub4dor")
    assert redact_text("401 for Tr0ub4dor") == "401 for <redacted>"


def test_a_plain_word_that_was_given_as_a_secret_takes_no_text_with_it():
    redact_argv(
        ["a.py", "--token", "timeout", "--sort-key", "Sequence_Length", "--pad-token", "<|endoftext|>"]
    )
    text = "timeout on Sequence_Length with pad_token='<|endoftext|>'"
    assert redact_text(text) == text


@given(any_text, st.sampled_from(FORMS), any_text)
def test_redacting_twice_changes_nothing_more_and_gives_valid_text(before, form, after):
    once = redact_text(f"{before} {form.format('Zq9' * 14)} {after}")
    assert redact_text(once.encode().decode()) == once


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=512 tokenizer=gpt2 tokens: 9 eos_token_id=2 --max-tokens 5",
        "KeyError: 'token'",
        "if token == eos: break",
        "c10::Token::wait() and cv.notify()",
        "store->get('0') key=rank_0, store_based_barrier_key:1 task-abcdefghijklmnopqrstuvwxyz",
        "tcp://10.0.0.1:29500 hf_hub_download(repo) --use-auth-token --epochs 3",
        "[rank0]: WorkNCCL(SeqNum=5, OpType=ALLREDUCE, NumelIn=1, Timeout(ms)=600000)",
    ],
)
def test_evidence_is_kept(text):
    assert redact_text(text) == text


def test_only_the_value_goes():
    assert redact_text("login(token='a b', retries=3)") == "login(token='<redacted>', retries=3)"
    cut_short = "-----BEGIN PRIVATE KEY-----\nAAAAAAAAAAAAAAAAAAAAAAAA\nNotImplementedError: x"
    assert redact_text(cut_short) == "-----BEGIN PRIVATE KEY-----<redacted>\nNotImplementedError: x"


@given(st.sampled_from(["--token", "--hf_token", "--wandb-key", "-password", "--notify"]), any_text)
def test_a_secret_argument_goes_whole(flag, value):
    value = f"-x{value}"
    assert redact_argv(["a.py", flag, value, "b"]) == ["a.py", flag, "<redacted>", "b"]
    assert redact_argv([f"{flag}={value}", "b"]) == [f"{flag}=<redacted>", "b"]


def test_arguments_that_only_look_secret_are_kept():
    argv = ["--use-auth-token", "--epochs", "3", "--mode=token", "data.txt", "--tokenizer", "gpt2"]
    assert redact_argv(argv) == argv
    assert redact_argv(["bash", "-c", "env HF_TOKEN=abc python"])[2] == "env HF_TOKEN=<redacted> python"


@given(st.lists(any_text, max_size=5))
def test_any_arguments_can_be_saved(argv):
    assert len([argument.encode() for argument in redact_argv(argv)]) == len(argv)


def test_variables_pass_by_allow_list():
    env = {"RANK": "1", "NCCL_DEBUG": "INFO", "NCCL_IB_PKEY": "1", "TORCH_HUB_TOKEN": "x", "HOME": "/x"}
    env |= {"UNHANG_NOTIFY": "http://127.0.0.1/x", "TORCH_INDEX": "https://a:b@c/", "CUDA_X": "\udcff"}
    assert allowed_env(env) == {
        "RANK": "1",
        "NCCL_DEBUG": "INFO",
        "NCCL_IB_PKEY": "1",
        "TORCH_INDEX": "https://<redacted>@c/",
        "CUDA_X": "?",
    }


@pytest.mark.timeout(120)
@pytest.mark.parametrize("piece", ["token", "--a", "://a:", "eyJa-", "token='", "--token ", "sk-", "?key"])
def test_a_megabyte_of_near_misses_ends(piece):
    """A quadratic pattern would take hours."""
    assert redact_text(piece * (500_000 // len(piece)) + "\nend").endswith("\nend")
