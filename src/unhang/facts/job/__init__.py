"""The model of a job, which every source fills and every rule reads."""

from unhang.facts.job.calls import Call, CallState, ProcessGroup, ProcessGroups, group_by, minority
from unhang.facts.job.departures import Departure
from unhang.facts.job.gpus import GpuState, gpu_state, gpus_of
from unhang.facts.job.model import Job
from unhang.facts.job.processes import JobProcess
from unhang.facts.job.ranks import Presence, Rank, Source
from unhang.facts.job.wait_graph import MatchedCall
from unhang.facts.job.waits import ON_LOCK_FILES, ON_THREADS, Wait, WaitKind, passes, wait_in
from unhang.facts.job.world import World
