"""Scores the verdicts on generated programs.

python -m tests.generated.score --programs 10000
python -m tests.generated.score --show SEED [--route dumps]
"""

import argparse
import gc
import sys
from collections import Counter, defaultdict

from tests.generated.cases import make_case
from tests.generated.programs import CALL_FAULTS
from tests.generated.show import show
from tests.support.dumps import judge

TARGET = 0.95
FAILURES = ("crash", "false alarm", "wrong proven", "missed")
# rank-stalled says only who is awaited, which can be true whatever the fault.
TRUE_CAUSES = {
    **dict.fromkeys(CALL_FAULTS, ("collective-mismatch", "send-recv-deadlock", "rank-stalled")),
    "stalls": ("rank-stalled", "slow-rank"),
    "dies": ("rank-crashed", "rank-stalled"),
}


def grade(case, view, report):
    """The words under which this report is counted."""
    confident = [finding for finding in report.findings if finding.confident]
    proven = [finding for finding in confident if finding.confidence == "proven"]
    if not case.hangs:
        # Dumps are mostly written at a timeout, so those of a healthy moment may look like a hang.
        alarm = proven if view.route == "dumps" else confident or report.status in ("hung", "failed")
        return ["healthy", "false alarm"] if alarm or report.certain else ["healthy"]
    fault, words = case.program.fault, ["hangs"]
    if any(set(f.ranks) - {fault.rank} or f.cause not in TRUE_CAUSES[fault.kind] for f in proven):
        words.append("wrong proven")
    named = confident[0].ranks if confident else []
    if set(named) - {fault.rank}:
        words.append("wrong rank")
    if view.singled_out is not None:
        words += ["singled out", "right" if named == [fault.rank] else "missed"]
    return words


class Score:
    def __init__(self, seeds):
        self.counts = defaultdict(Counter)  # By view.
        self.failures = defaultdict(list)  # Seeds, by kind of failure and view.
        for seed in seeds:
            case = make_case(seed)
            for view in case.views:
                try:
                    words = grade(case, view, judge(view.bundle))
                except AssertionError:
                    words = ["crash"]
                self.counts[view.name].update(words)
                for word in words:
                    self.failures[word, view.name].append(seed)
        self.total = sum(self.counts.values(), Counter())

    @property
    def passed(self):
        harm = sum(self.total[word] for word in ("crash", "false alarm", "wrong proven"))
        return not harm and share(self.total) >= TARGET

    def __str__(self):
        columns = ("healthy", "false alarm", "hangs", "wrong proven", "wrong rank", "singled out")
        lines = [f"{'':20}{''.join(f'{column:>14}' for column in columns)}{'right':>8}"]
        for name, counts in [*sorted(self.counts.items()), ("all", self.total)]:
            lines.append(f"{name:20}{''.join(f'{counts[c]:14}' for c in columns)}{share(counts):8.1%}")
        for word in FAILURES:
            for name in sorted(self.counts):
                if seeds := self.failures[word, name]:
                    lines.append(f"{word} ({name}): {len(seeds)}, seeds {' '.join(map(str, seeds[:8]))}")
        return "\n".join(lines)


def share(counts):
    return counts["right"] / counts["singled out"] if counts["singled out"] else 1.0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one program, its state and reports")
    parser.add_argument("--route", help="with --show: also print this route's evidence, and its log")
    options = parser.parse_args()
    if options.show is not None:
        print("\n".join(show(make_case(options.show), grade, options.route)))
        return 0
    gc.set_threshold(50_000)  # Cases hold few cycles, and looking for them takes much of the time.
    score = Score(range(options.first, options.first + options.programs))
    print(score)
    return 0 if score.passed else 1


if __name__ == "__main__":
    sys.exit(main())
