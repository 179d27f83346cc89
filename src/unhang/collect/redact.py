"""Keeps secrets out of bundles: variables by allow-list, text and arguments by pattern."""

from collections.abc import Mapping, Sequence

from unhang.model.secrets import HIDDEN, SECRET_NAME, learn, learn_from, printable, redact_text

__all__ = ["HIDDEN", "allowed_env", "learn_secrets", "printable", "redact_argv", "redact_text"]

ENV_NAMES = frozenset(
    {
        *("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
        *("GROUP_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS", "USE_LIBUV"),
        *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"),
        *("SLURM_NTASKS", "SLURM_NNODES", "SLURM_RESTART_COUNT", "SLURM_STEP_NUM_TASKS"),
        *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMI_SIZE"),
        *("LD_PRELOAD", "LD_LIBRARY_PATH", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"),
    }
)
ENV_PREFIXES = ("NCCL_", "GLOO_", "CUDA_", "TORCH_", "TORCHELASTIC_", "PYTORCH_")


def redact_argv(argv: Sequence[str]) -> list[str]:
    """It also learns the secrets that it finds, so that they are hidden where the job prints them."""
    redacted = []
    for previous, argument in zip(["", *argv], argv, strict=False):
        name, equals, value = argument.partition("=")
        if " " in argument:
            learn_from(argument)
        takes_secret = previous.startswith("-") and "=" not in previous and SECRET_NAME.search(previous)
        if takes_secret and not argument.startswith("--"):
            learn(previous, argument)
            argument = HIDDEN
        elif equals and " " not in name and SECRET_NAME.search(name):
            learn(name, value)
            argument = f"{name}={HIDDEN}"
        redacted.append(argument)
    return [redact_text(argument) for argument in redacted]


def learn_secrets(env: Mapping[str, str]) -> None:
    for name, value in env.items():
        learn(name, value)


def allowed_env(env: Mapping[str, str]) -> dict[str, str]:
    learn_secrets(env)
    return {
        printable(name): redact_text(value)
        for name, value in env.items()
        if (name in ENV_NAMES or name.startswith(ENV_PREFIXES)) and not SECRET_NAME.search(name)
    }
