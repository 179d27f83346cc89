"""Tests the TCP links between the nodes of a Slurm step, at the addresses that Gloo and NCCL would use."""

import hashlib
import hmac
import os
import socket
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from unhang.cluster.folder import Folder, GuardedFolder, shared_dir
from unhang.cluster.member import describe
from unhang.cluster.messages import home_key
from unhang.cluster.slurm import number
from unhang.collect.bounded import within
from unhang.model.cluster import LinkTest, Member
from unhang.model.interfaces import nccl_interface
from unhang.model.live import Record

T = TypeVar("T")
# Many full packets, so that a wrong MTU shows.
PAYLOAD_BYTES = 8 << 20
LINK_TIMEOUT_S = 8
ARRIVAL_S = 45
RESULTS_S = ARRIVAL_S + 5 * LINK_TIMEOUT_S
ALL_PAIRS_UP_TO = 9


class Offer(Record):
    host: str
    port: int
    token: bytes  # Only those who can read the folder get an answer.
    chosen: list[LinkTest]
    interfaces: dict[str, list[str]]


def probe_step(shared: str | None, nccl_version: str = "") -> list[LinkTest]:
    """The results of every node of this Slurm step; none if it has only one."""
    if (number(os.environ.get("SLURM_STEP_NUM_NODES")) or 1) < 2:
        return []
    folder, member = GuardedFolder(shared_dir(shared)), describe(socket.gethostname(), 0, [], os.environ)
    try:
        return within(RESULTS_S + 30, _Probe(folder, member, os.environ, nccl_version).run)
    except OSError as error:
        detail = f"{folder.root} ({error.strerror or error})"
        return [LinkTest(source="", target=member.host, outcome="absent", detail=detail)]
    finally:
        folder.close()


def partners(index: int, count: int) -> list[int]:
    """All pairs on a few nodes; on many, enough of them to tell a bad node from its neighbours."""
    steps = range(1, count) if count <= ALL_PAIRS_UP_TO else (1, 2, 4, count // 2)
    return [(index + step) % count for step in steps]


class _Probe:
    def __init__(self, folder: Folder, member: Member, env: Mapping[str, str], nccl_version: str) -> None:
        self.folder, self.member, self.env, self.nccl_version = folder, member, env, nccl_version
        self.key = f"{home_key(member, env, 0)}-probe"
        self.count = number(env.get("SLURM_STEP_NUM_NODES")) or 1
        self.index = number(env.get("SLURM_NODEID")) or 0
        self.began = time.monotonic()

    def run(self) -> list[LinkTest]:
        if number(self.env.get("SLURM_LOCALID")):
            return self._outcome()
        six = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if six else socket.AF_INET
        with socket.create_server(("", 0), family=family, dualstack_ipv6=six) as listener:
            offer = Offer(
                host=self.member.host,
                port=listener.getsockname()[1],
                token=os.urandom(16),
                chosen=chosen_addresses(self.member, self.env, self.nccl_version),
                interfaces=self.member.interfaces,
            )
            threading.Thread(target=_serve, args=(listener, offer.token), daemon=True).start()
            self.folder.write(f"{self.key}/{self.index}.offer", offer)
            with ThreadPoolExecutor(ALL_PAIRS_UP_TO) as pool:
                tests = [t for some in pool.map(self._test, partners(self.index, self.count)) for t in some]
            self.folder.write(f"{self.key}/{self.index}.result", tests)
            if self.index:
                return self._outcome()
            tests = self._gather()
            self.folder.write(f"{self.key}/all", tests)
            self.folder.prune(self.key)
            return tests

    def _outcome(self) -> list[LinkTest]:
        if self._await("0.offer", Offer, ARRIVAL_S):
            return self._await("all", list[LinkTest], RESULTS_S + 10) or self._gather()
        return self._gather()

    def _gather(self) -> list[LinkTest]:
        tests = []
        for index in range(self.count):
            offer = self._await(f"{index}.offer", Offer, ARRIVAL_S)
            found = self._await(f"{index}.result", list[LinkTest], RESULTS_S) if offer else None
            target = offer.host if offer else f"node {index}"
            tests += found or [
                LinkTest(source="", target=target, outcome="absent", detail=str(self.folder.root))
            ]
        return tests

    def _await(self, name: str, kind: type[T], deadline_s: float) -> T | None:
        while (found := self.folder.read(f"{self.key}/{name}", kind)) is None:
            if time.monotonic() - self.began > deadline_s:
                break
            time.sleep(0.2)
        return found

    def _test(self, index: int) -> list[LinkTest]:
        offer = self._await(f"{index}.offer", Offer, ARRIVAL_S)
        if offer is None:
            return []
        tests = [replace(chosen, source=self.member.host) for chosen in offer.chosen]
        tests = [_try(test, offer) if test.address else test for test in tests]
        if any(test.outcome != "ok" for test in tests):
            other = _working_interface(offer, {test.address for test in tests if test.outcome != "ok"})
            tests = [test if test.outcome == "ok" else replace(test, works_over=other) for test in tests]
        return tests


def chosen_addresses(member: Member, env: Mapping[str, str], nccl_version: str = "") -> list[LinkTest]:
    """Where each library would tell its peers to connect."""
    addresses = {name: entries[0].partition("/")[0] for name, entries in member.interfaces.items()}

    def choice(name: str, reason: str, address: str = "") -> LinkTest:
        address = address or addresses.get(name, "")
        outcome = "ok" if address else "no-interface"
        return LinkTest(
            source="", target=member.host, interface=name, address=address, chosen_by=reason, outcome=outcome
        )

    if names := env.get("GLOO_SOCKET_IFNAME"):
        chosen = [choice(name, f"GLOO_SOCKET_IFNAME={names}") for name in names.split(",")[:2]]
    else:
        address = _own_address(member.host)
        owners = (
            n for n, entries in member.interfaces.items() if any(e.startswith(f"{address}/") for e in entries)
        )
        chosen = [choice(next(owners, "lo"), "the host name, which Gloo looks up", address)]
    if setting := env.get("NCCL_SOCKET_IFNAME"):
        chosen.append(choice(nccl_interface(list(addresses), setting), f"NCCL_SOCKET_IFNAME={setting}"))
    elif "driver" in member.versions:
        chosen.append(choice(nccl_interface(list(addresses), "", nccl_version), "NCCL's default order"))
    return chosen


def _own_address(host: str) -> str:
    """As Gloo: the first address of the host name that can be bound, or else loopback."""
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as trial:
                trial.bind(address)
                return str(address[0])
    return "127.0.0.1"


def _working_interface(offer: Offer, failed: set[str]) -> str:
    others = [
        LinkTest(source="", target=offer.host, interface=name, address=address, outcome="ok")
        for name, entries in offer.interfaces.items()
        if (address := entries[0].partition("/")[0]) not in failed and name != "lo"
    ][:16]
    with ThreadPoolExecutor(16) as pool:
        tried = list(pool.map(lambda test: _try(test, offer), others))
    return next((test.interface for test in tried if test.outcome == "ok"), "")


def _try(test: LinkTest, offer: Offer) -> LinkTest:
    payload = os.urandom(PAYLOAD_BYTES)
    outcome = "no-connection"
    try:
        with socket.create_connection((test.address, offer.port), LINK_TIMEOUT_S) as connection:
            outcome, began = "stalled", time.monotonic()
            connection.sendall(offer.token + payload)
            with connection.makefile("rb") as stream:
                digest = stream.read(32)
            seconds = max(time.monotonic() - began, 1e-6)
    except OSError as error:
        return replace(test, outcome=outcome, detail=error.strerror or str(error))
    if len(digest) < 32:
        return replace(test, outcome="no-connection", detail="something else answered at that address")
    if digest != hashlib.sha256(payload).digest():
        return replace(test, outcome="corrupt", detail="the data arrived changed")
    return replace(test, megabytes_per_s=round(PAYLOAD_BYTES / seconds / 1e6, 1))


def _serve(listener: socket.socket, token: bytes) -> None:
    def answer(connection: socket.socket) -> None:
        connection.settimeout(2 * LINK_TIMEOUT_S)
        with suppress(OSError), connection, connection.makefile("rb") as stream:
            if hmac.compare_digest(stream.read(len(token)), token):
                connection.sendall(hashlib.sha256(stream.read(PAYLOAD_BYTES)).digest())

    with suppress(OSError):
        while True:
            threading.Thread(target=answer, args=(listener.accept()[0],), daemon=True).start()
