import pytest

from unhang.collect.system.cgroup import oom_kills

VERSION_1 = "5:cpu,cpuacct:/\n4:memory:/slurm/job_7\n0::/\n"
CONTROL = "oom_kill_disable 0\nunder_oom 0\n"


@pytest.mark.parametrize(
    ("groups", "file", "text", "kills"),
    [
        ("0::/job\n", "job/memory.events", "oom 3\noom_kill 2\n", 2),
        (VERSION_1, "memory/slurm/job_7/memory.oom_control", f"{CONTROL}oom_kill 0\n", 0),
        (VERSION_1, "memory/slurm/job_7/memory.oom_control", f"{CONTROL}oom_kill 2\n", 2),
        (VERSION_1, "memory/memory.oom_control", f"{CONTROL}oom_kill 2\n", 2),
        (VERSION_1, "memory/slurm/job_7/memory.oom_control", CONTROL, 40),
    ],
    ids=["version 2", "only other jobs were struck", "version 1", "in a container", "not counted"],
)
def test_kills_are_counted_in_our_own_group_where_the_kernel_does_so(tmp_path, groups, file, text, kills):
    files = {"proc/self/cgroup": groups, "proc/vmstat": "oom_kill 40\n", f"sys/fs/cgroup/{file}": text}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert oom_kills(str(tmp_path)) == kills
