"""A torchrun job on two nodes, which are network namespaces with a virtual cable. `make test-nodes` runs it.

It must start in a network namespace of its own, so it can reach nothing else.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.parallel.test_launch import are_gone, children
from tests.support import assert_same_bits, events, history, steps_saved

ADDRESSES = "10.0.0.1", "10.0.0.2"
JOB = "system.cp=2 system.zero=3 system.shard_size=node train.steps=80 checkpoint.every=10 sample.every=0"


def inside(holder, *command):
    return ["nsenter", f"--target={holder.pid}", "--net", *command]


@pytest.fixture
def nodes():
    """Each node is a namespace that a sleeping process holds. It has the cable's end `eth0`."""
    assert [name for _, name in socket.if_nameindex() if name.startswith("e")] == [], "Run `make test-nodes`."
    command = ["unshare", "--net", "sh", "-c", "echo; exec sleep 3600"]
    holders = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in ADDRESSES]
    try:
        first, second = (holder.stdout.readline() and holder.pid for holder in holders)
        cable = f"ip link add eth0 netns {first} type veth peer name eth0 netns {second}"
        subprocess.run(cable.split(), check=True)
        for holder, address in zip(holders, ADDRESSES, strict=True):
            for line in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                subprocess.run(inside(holder, "ip", *line.split()), check=True)
        yield holders
    finally:
        for holder in holders:
            holder.kill(), holder.communicate()


def started(nodes, port, *overrides):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += [f"--master-addr={ADDRESSES[0]}", f"--master-port={port}"]
    command = "-m", "isotron", "train", *overrides
    with Path(f"output-{port}").open("a") as output:
        return [
            subprocess.Popen(
                inside(node, *torchrun, f"--node-rank={rank}", f"--local-addr={ADDRESSES[rank]}", *command),
                env=os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "ISOTRON_CACHE": f"cache-{rank}"},
                stdout=output,
                stderr=output,
            )
            for rank, node in enumerate(nodes)
        ]


def test_a_job_that_loses_a_node_ends_and_then_resumes_bit_for_bit(nodes, tiny):
    job = [*tiny, *JOB.split(), "system.timeout_minutes=0.3"]
    agents = started(nodes, 29500, *job, "run.dir=whole")
    assert [agent.wait(300) for agent in agents] == [0, 0], Path("output-29500").read_text()

    agents = started(nodes, 29501, *job)
    while "step 25/" not in (output := Path("output-29501").read_text()):
        assert agents[0].poll() is None, output
        time.sleep(0.01)
    # With the cable pulled first, the other node hears nothing, not even a closed connection.
    subprocess.run(inside(nodes[1], "ip", "link", "set", "eth0", "down"), check=True)
    survivors = children(agents[0])
    for process in (*children(agents[1]), agents[1].pid):
        os.kill(process, signal.SIGKILL)
    assert agents[0].wait(120) and agents[1].wait() and are_gone(survivors)
    assert "has made no progress" in Path("output-29501").read_text() and 10 <= steps_saved("run")[-1] < 80

    subprocess.run(inside(nodes[1], "ip", "link", "set", "eth0", "up"), check=True)
    agents = started(nodes, 29502, *job)
    assert [agent.wait(300) for agent in agents] == [0, 0], Path("output-29502").read_text()
    assert [event["kind"] for event in events("run") if event["kind"] != "note"][-2:] == [
        "resumed",
        "finished",
    ]
    assert_same_bits("run", "whole")
    assert history("run") == history("whole")
