"""One entry of the catalogue, and the groups that entries fall into."""

from msgspec import Struct

from unhang.model.report import Fix


class NextCheck(Struct, frozen=True):
    """The command that decides a cause which is only possible."""

    text: str
    argv: tuple[str, ...]

    def as_fix(self) -> Fix:
        return Fix(self.text, list(self.argv))


DOCTOR = NextCheck("To decide, check the machine:", ("unhang", "doctor"))
PROBE = NextCheck("To decide, test the copies between the GPUs:", ("unhang", "doctor", "--probe"))
KERNEL_LOG = NextCheck(
    "To decide, give unhang the kernel's log too:", ("sh", "-c", "sudo dmesg | unhang explain -")
)
WATCH = NextCheck(
    "To decide, run the job again under unhang. If it is still stuck now, use unhang attach instead.",
    ("unhang", "run", "--", "YOUR_COMMAND"),
)


class Cause(Struct, frozen=True):
    id: str
    group: str
    title: str
    explanation: str
    fixes: tuple[str, ...]
    messages: tuple[str, ...] = ()  # What people see, and search for.
    explains: tuple[str, ...] = ()  # The causes that it brings about, even where those are printed first.
    comes_first: bool = False  # A rank that waits for a lock or a peer is often only next in line after it.
    blames_a_rank: bool = False  # It is one rank's doing. Others strike whichever rank meets them first.
    says_why: bool = True  # Otherwise it says only which rank, and any more specific cause goes before it.
    at_launch: bool = False  # It cannot happen once the ranks have found each other.
    next_check: NextCheck = WATCH


BUILDS = "Builds and locks"
MACHINE = "Machine"
LAUNCH = "Launch"
BETWEEN = "Between ranks"
ONE_RANK = "In one rank"
WHERE = "Where, not why"
