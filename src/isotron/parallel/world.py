"""Finds the processes that a launcher started, and lets them coordinate through a store, without a group."""

import json
import math
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import torch.distributed as dist

from isotron.errors import InputError, IsotronError, in_words, with_exit_code
from isotron.process import wait_for_parent, watch_launcher

STORE_FILE = "ISOTRON_STORE"
"""isotron's launcher sets this variable to a FileStore's path, so that its ranks need no port."""
_SILENT_SECONDS = 60
_START = timedelta(minutes=30)  # All processes must appear within this time.
_meetings = count()


@dataclass(frozen=True)
class World:
    """This process's rank and the number of ranks, overall and on its node."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def new_store(self) -> dist.Store:
        """Return a store with a fresh key prefix. All ranks must call this in the same order."""
        return dist.PrefixStore(str(next(_meetings)), _store(self))

    def share(self, value: Any) -> Any:
        """Broadcast the main rank's value, which must be serialisable as JSON."""
        if self.size == 1:
            return value
        store = self.new_store()
        if self.is_main:
            store.set("value", json.dumps(value))
        _wait(store, "value", _START.total_seconds())
        return json.loads(store.get("value"))

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for every rank to end the block. If it fails on one rank, raise that error on all."""
        if self.size == 1:
            yield
            return
        store, mine, ended = self.new_store(), None, threading.Event()

        def send_heartbeats() -> None:
            with suppress(RuntimeError):  # The waiting thread will report a store that has gone.
                while not ended.wait(1):
                    store.add(f"alive {self.rank}", 1)

        threading.Thread(target=send_heartbeats, daemon=True).start()
        try:
            yield
        except (IsotronError, OSError, MemoryError) as error:
            mine = error
        finally:
            ended.set()
        store.set(str(self.rank), json.dumps(mine and [in_words(mine), getattr(mine, "exit_code", 1)]))
        if self.is_main:
            outcomes = (_outcome(store, rank) for rank in range(self.size))
            store.set("first", json.dumps(next(filter(None, outcomes), None)))
        _wait(store, "first", math.inf)  # The main rank's death ends the store, or else the launcher ends us.
        first = json.loads(store.get("first"))
        if store.add("told", 1) == self.size:
            store.set("all told", "")
        if self.is_main and first:  # It may hold the store, so it leaves last.
            _wait(store, "all told", _SILENT_SECONDS / 10)
        if first:
            message, code = first
            raise with_exit_code(code, message) from mine


def _wait(store: dist.Store, key: str, seconds: float) -> bool:
    """Poll for a key and return whether it came in time. The store's own wait would ignore Ctrl-C."""
    started = time.monotonic()
    while not store.check([key]):
        if (waited := time.monotonic() - started) > seconds:
            return False
        time.sleep(min(1, 0.002 + waited / 20))
    return True


def _outcome(store: dist.Store, rank: int) -> list[Any] | None:
    """Return a rank's error and exit code, or None. It may take any time while it sends heartbeats."""
    signs = 0
    while not _wait(store, str(rank), _SILENT_SECONDS):
        before, signs = signs, store.add(f"alive {rank}", 0)
        if signs == before:
            return [f"Rank {rank} has stopped answering while the run was starting. See its own output.", 1]
    return json.loads(store.get(str(rank)))


def find_world() -> World | None:
    """Read the world from torchrun's or srun's variables. Return None if neither started this process."""
    env = os.environ
    try:
        if "RANK" in env and "WORLD_SIZE" in env:
            rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
            return World(rank, size, int(env.get("LOCAL_RANK", rank)), int(env.get("LOCAL_WORLD_SIZE", size)))
        if (size := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
            on_first_node = re.split(r"\D", env["SLURM_STEP_TASKS_PER_NODE"])[0]
            return World(int(env["SLURM_PROCID"]), size, int(env["SLURM_LOCALID"]), int(on_first_node))
    except (KeyError, ValueError) as error:
        raise InputError(f"The launcher's environment variables are incomplete: {error}.") from None
    return None


@cache
def watch_torchrun() -> None:
    """Notice the death of the torchrun that started this process, which a signal such as SIGUSR1 causes."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        watch_launcher(wait_for_parent)


def first_host(hosts: str) -> str:
    """Return the first host of a Slurm node list such as `gpu[03-05,9],login`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).split(",")[0]


@cache
def _store(world: World) -> dist.Store:
    env = os.environ
    if STORE_FILE in env:
        store: dist.Store = dist.FileStore(env[STORE_FILE], -1)
    else:
        if "SLURM_STEP_NODELIST" in env:
            env.setdefault("MASTER_ADDR", first_host(env["SLURM_STEP_NODELIST"]))
            job = int(env.get("SLURM_JOB_ID", 0)) + 97 * int(env.get("SLURM_STEP_ID", 0))
            env.setdefault("MASTER_PORT", str(20_000 + job % 10_000))
        try:
            store, _, _ = next(dist.rendezvous("env://", world.rank, world.size, timeout=_START))
        except ValueError as error:
            raise InputError(f"The launcher's environment variables are incomplete: {error}.") from None
    store.set_timeout(_START)
    return dist.PrefixStore(f"isotron/{_attempt(dist.PrefixStore('isotron', store), world)}", store)


def _attempt(store: dist.Store, world: World) -> str:
    """Agree on a new name for this start of the ranks.

    torchrun's store keeps the keys of earlier starts, and each node counts its restarts alone. So each rank
    asks under a random key, which no earlier start can have answered.
    """
    ours, deadline = uuid.uuid4().hex, time.monotonic() + _START.total_seconds()
    if not world.is_main:
        store.set(f"asks/{world.rank}", ours)
        if not _wait(store, f"answer/{ours}", _START.total_seconds()):
            raise IsotronError(f"Rank 0 has not appeared within {_START}. See its own output.")
        name = store.get(f"answer/{ours}").decode()
        store.set(f"{name}/has/{world.rank}", "")
        return name
    missing = set(range(1, world.size))
    while missing := {rank for rank in missing if not store.check([f"{ours}/has/{rank}"])}:
        if time.monotonic() > deadline:
            raise IsotronError(f"Rank {min(missing)} has not appeared within {_START}. See its own output.")
        for rank in missing:
            if store.check([f"asks/{rank}"]):
                store.set(f"answer/{store.get(f'asks/{rank}').decode()}", ours)
        time.sleep(0.01)
    return ours
