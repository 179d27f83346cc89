"""Hypotheses from errors that say little, but were raised in a telling place."""

import re
from collections.abc import Iterator

from unhang.facts.job.model import Job
from unhang.facts.sources.logs.citing import cite_line, cite_stack
from unhang.facts.sources.logs.parsed import ParsedLogs
from unhang.facts.sources.logs.stacks import PrintedStack
from unhang.rules.hypothesis import Hypothesis, Strength

MOST_STACKS = 2000
_STORE_TIMEOUT = r"Socket Timeout|[wW]ait timeout"
# The error, the place (an innermost frame's file or function, or the source line), and what the two say.
PLACES = (
    (
        r"JSONDecodeError|Stale file handle|resource busy|FileNotFoundError",
        r"triton/(?:runtime/(?:cache|build)|compiler/compiler)|_inductor/codecache",
        "extension-build-race stale-extension-cache",
        Strength.SECONDARY,
        "A kernel cache was read while another process wrote to it",
    ),
    (
        r"Errno (?:37|38|95|524)\]",
        r"(?<![bB])[lL]ock",
        "file-lock-unsupported",
        Strength.STATED,
        "The filesystem that holds a cache cannot lock files",
    ),
    (
        r"PermissionError|Timeout",
        r"filelock",
        "file-lock-held file-lock-unsupported",
        Strength.HINT,
        "A lock file could not be taken",
    ),
    (
        r"IndexError",
        r"parallel/_functions\.py _get_stream|cuda/random\.py cb"
        r"|(?i:gpu|device)(?:s|_ids|_list)\[[\w.]{0,30}rank",
        "invalid-device",
        Strength.STATED,
        "A rank asked for a GPU that it cannot see",
    ),
    (
        r"No space left on device",
        r"multiprocessing/(?:synchronize|heap|shared_memory|reductions)|_share_f",
        "shm-too-small",
        Strength.STATED,
        "/dev/shm is full",
    ),
    (
        r"Unpickling|Ran out of input|EOFError|negative dimension|UnicodeDecodeError|MemoryError",
        r"_tensor_to_object|all_gather_object|broadcast_object_list",
        "collective-mismatch p2p-broken rank-crashed",
        Strength.HINT,
        "A collective delivered garbage, as it does when the ranks are in different calls",
    ),
    (
        _STORE_TIMEOUT,
        r"_exit_barrier",
        "slow-rank uneven-inputs exit-hang collective-mismatch",
        Strength.HINT,
        "This node's ranks ended, and another node's did not",
    ),
    (
        _STORE_TIMEOUT,
        r"_assign_worker_ranks|_share_and_gather|next_rendezvous",
        "missing-ranks rendezvous-unreachable",
        Strength.SECONDARY,
        "The launcher reached the rendezvous, but not every node joined it",
    ),
    (
        r"Connection refused|Network is unreachable|Name or service not known|Connection timed out",
        r"rendezvous",
        "rendezvous-unreachable wrong-interface",
        Strength.SECONDARY,
        "Nothing answered at the rendezvous address",
    ),
    (
        r"Connection reset by peer|Broken pipe",
        r"rendezvous|init_process_group",
        "rendezvous-unreachable rank-crashed port-in-use missing-ranks",
        Strength.HINT,
        "The rendezvous closed the connection: its rank 0 has died, or it belongs to another job",
    ),
    (
        r"EOFError|ConnectionRe|FileNotFoundError|BrokenPipeError",
        r"resource_sharer|rebuild_storage_fd",
        "dataloader-stuck host-out-of-memory shm-too-small resource-limit rank-crashed",
        Strength.HINT,
        "The process that shared a tensor has gone",
    ),
    (
        r"lib(?:cud|c10|torch)\w{0,30}\.so[.\d]{0,12}: cannot open shared",
        r"cpp_extension\.py _import_module_from_library",
        "stale-extension-cache build-tool-missing",
        Strength.SECONDARY,
        "A built extension needs a CUDA or torch library that is not here",
    ),
    (
        r"CalledProcessError|FileNotFoundError",
        r"cpp_extension\.py (?:check_compiler_ok_for_platform|get_compiler_abi_compat)",
        "build-tool-missing",
        Strength.STATED,
        "The extension cannot be built, because the C++ compiler does not run",
    ),
    (
        r"imed out|Timeout",
        r"urllib|http/client",
        "stuck-io rank-crashed",
        Strength.HINT,
        "A download or an upload got no answer",
    ),
    (
        r"",
        r"^\S* (?:_check_bad_cuda_fork|_check_not_importing_main)\b",
        "fork-unsafe",
        Strength.SECONDARY,
        "A check refused to start processes from this one",
    ),
    (
        r"^$",
        r"^\S*nn/parallel/distributed\.py (?:forward|_pre_forward)(?: |$)",
        "unused-parameters collective-mismatch uneven-inputs rank-crashed",
        Strength.VAGUE,
        "DDP failed at the start of a step",
    ),
    (
        r"^$",
        r"^\S*multiprocessing/reduction\.py recvfds",
        "resource-limit dataloader-stuck",
        Strength.HINT,
        "A shared tensor's file descriptor did not arrive",
    ),
    (
        r"^$",
        r"_fixup_main_from|_worker_loop",
        "rank-crashed fork-unsafe",
        Strength.VAGUE,
        "A child process failed",
    ),
    # Whatever the error, and even where it is cut off, the step that failed narrows the candidates.
    (
        r"",
        r"deepspeed/launcher/runner\.py parse_(?:inclusion|resource)",
        "invalid-device missing-ranks",
        Strength.VAGUE,
        "The launcher cannot find the hosts or GPUs that it was asked to use",
    ),
    (r"", r"filelock/", "file-lock-held file-lock-unsupported", Strength.VAGUE, "A lock file gave trouble"),
    (
        r"",
        r"compile_module_from_src|triton/runtime/build",
        "build-tool-missing stale-extension-cache extension-build-race",
        Strength.VAGUE,
        "Triton failed to build or load a module",
    ),
    (
        r"",
        r"torch/cuda/__init__\.py (?:_lazy_init|set_device)",
        "driver-mismatch invalid-device gpu-fault fork-unsafe",
        Strength.VAGUE,
        "CUDA failed to start",
    ),
    (
        r"",
        r"cpp_extension\.py|op_builder/",
        "build-tool-missing stale-extension-cache extension-build-race",
        Strength.VAGUE,
        "An extension failed to build or load",
    ),
    (
        r"",
        r"distributed/rendezvous\.py|elastic/rendezvous/",
        "rendezvous-unreachable missing-ranks port-in-use",
        Strength.VAGUE,
        "The rendezvous failed",
    ),
)


def _place(logs: ParsedLogs, stack: PrintedStack) -> str:
    end = stack.end or stack.start
    before = logs.log.lines[max(end.index - 2, stack.start.index) : end.index]
    source = [line.text for line in before if line.stream == end.stream]
    return " ".join([*(f"{f.file} {f.function}" for f in stack.frames[:8]), *source]).replace("\\", "/")


def hints(job: Job) -> Iterator[Hypothesis]:
    logs = job.logs
    assert logs
    raised = [stack for stack in logs.stacks[-MOST_STACKS:] if stack.frames and not stack.ignored]
    raised = [stack for stack in raised if not stack.is_picture]
    for error, place, ids, strength, says in PLACES:
        for stack in raised:
            end = stack.end or stack.start
            if not re.search(error, stack.message) or logs.progress.steps_after(end) > 2:
                continue
            if re.search(place, _place(logs, stack)):
                yield Hypothesis(
                    causes=ids,
                    strength=Strength.VAGUE if logs.after_timeout(end) else strength,
                    summary=says,
                    line=stack.start,
                    evidence=[*([cite_line(end, stack.message)] if stack.end else []), cite_stack(stack)],
                    location=stack.location,
                    details={"variable": "TRITON_CACHE_DIR"} if "triton" in place else {},
                    is_error=True,
                )
                break
