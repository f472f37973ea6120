"""The command with several processes: its own launcher, torchrun, srun's variables, signals and deaths."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch.distributed import HashStore

import isotron
from isotron import IsotronError
from isotron.config import load_config
from isotron.config.layout import ParallelDims, choose_layout
from isotron.kernels import build
from isotron.parallel.world import World, _attempt, find_world, first_host
from isotron.tools import verify
from isotron.tools.verify import compare_runs
from tests.support import cli, events, metrics, steps_saved, train

ISOTRON = [sys.executable, "-m", "isotron", "train"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def started(tiny):
    """An endless run on two processes that is past its first steps, and the ids of its ranks."""
    process = subprocess.Popen(
        [*ISOTRON, *tiny, "system.dp=2", "train.steps=100000", "sample.every=0"], **PIPES
    )
    assert any(line.startswith("step      3/") for line in process.stdout), process.stderr.read()
    return process, children(process)


def children(process):
    return list(map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()))


def are_gone(ranks):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        states = [Path(f"/proc/{rank}/stat") for rank in ranks]
        if all(not state.exists() or " Z " in state.read_text() for state in states):
            return True
        time.sleep(0.05)
    return False


linux = pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")


@linux
def test_a_signal_to_one_rank_saves_and_stops_them_all(tiny):
    process, ranks = started(tiny)
    os.kill(ranks[1], signal.SIGTERM)
    out, _ = process.communicate(timeout=60)
    assert process.returncode == 75
    assert out.count("Stopped after step") == 1
    assert steps_saved("run") == [metrics("run")[-1]["step"]]
    assert len(list(Path("run/checkpoints").glob("*/model/*"))) == 2


@linux
def test_a_rank_that_dies_ends_the_job_and_is_named(tiny):
    process, ranks = started(tiny)
    os.kill(ranks[1], signal.SIGKILL)
    _, err = process.communicate(timeout=60)
    assert (process.returncode, "Rank 1 was killed by SIGKILL" in err) == (1, True)
    assert are_gone(ranks)


@linux
def test_a_stalled_rank_ends_the_job_with_the_stack_of_those_that_wait(tiny):
    process, ranks = started(
        [*tiny, "system.timeout_minutes=0.1", "log.other_ranks=warning", "optimizer.momentum=0.5"]
    )
    os.kill(ranks[1], signal.SIGSTOP)
    _, err = process.communicate(timeout=60)
    assert (process.returncode, "rank 0 on" in err, "[rank 1] optimizer.momentum has no" in err) == (
        1,
        True,
        True,
    )
    assert "isotron/training/loop.py" in Path("run/stall-rank-0.txt").read_text()
    assert are_gone(ranks)


@linux
def test_a_signal_to_the_launcher_stops_all_before_the_first_step_and_after_it(tiny):
    process = subprocess.Popen([*ISOTRON, *tiny, "system.dp=2"], **PIPES)
    while len(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()) < 2:
        time.sleep(0.01)
    process.send_signal(signal.SIGUSR1)
    assert (process.communicate(timeout=60)[0].startswith("Stopped by a signal"), process.returncode) == (
        True,
        75,
    )
    process, _ = started(tiny)
    assert "another process is training" in cli("train", *tiny).err
    process.send_signal(signal.SIGUSR1)
    assert ("by SIGUSR1" in process.communicate(timeout=60)[0], process.returncode) == (True, 75)
    assert steps_saved("run") == [metrics("run")[-1]["step"]]


@linux
def test_the_ranks_of_a_launcher_that_is_killed_save_and_exit(tiny):
    process, ranks = started(tiny)
    process.kill()
    assert are_gone(ranks)
    process.communicate()
    assert steps_saved("run")[-1] == metrics("run")[-1]["step"]


@linux
def test_the_ranks_of_a_torchrun_that_dies_save_and_the_job_resumes_with_a_new_node(tiny):
    """The first agent has counted a restart by then, and the new one has not."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    command = ["-m", "isotron", "train", *tiny, "train.steps=100000", "sample.every=0"]
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    agents = []

    def join(is_host):
        meeting = f"--rdzv-conf=is_host={is_host},keep_alive_interval=1,keep_alive_max_attempt=5"
        with Path("output").open("a") as output:
            agents.append(
                subprocess.Popen([*torchrun, meeting, *command], env=env, stdout=output, stderr=output)
            )

    def wait_for(words):
        deadline = time.monotonic() + 180
        while words not in (output := Path("output").read_text()):
            assert agents[0].poll() is None and time.monotonic() < deadline, output
            time.sleep(0.05)

    try:
        join(1), join(0)
        wait_for("step      3/")
        ranks = children(agents[1])
        agents[1].send_signal(signal.SIGUSR1)
        join(0)
        assert are_gone(ranks)
        wait_for("Resuming after step")
        ranks = children(agents[0]) + children(agents[2])
        wait_for(f"step {events('run')[-1]['step'] + 2:>6}/")
        agents[0].kill(), agents[2].kill()  # Now the store goes too.
        assert are_gone(ranks)
    finally:
        for agent in agents:
            agent.terminate(), agent.wait()
    stops = [event for event in events("run") if event["kind"] != "note"]
    assert [event["kind"] for event in stops] == ["started", "stopped", "resumed", "stopped"]
    assert {stops[1]["reason"], stops[3]["reason"]} == {"the end of its launcher"}
    assert stops[1]["step"] == stops[2]["step"] < stops[3]["step"] == steps_saved("run")[-1]
    assert "isotron/parallel/world.py" not in Path("output").read_text()


def test_two_torchrun_agents_are_two_nodes_with_hybrid_sharding(tiny):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [
        "-m",
        "isotron",
        "train",
        *tiny,
        "run.dir=run-%jobid",
        "system.zero=3",
        "system.shard_size=node",
    ]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    agents = [
        subprocess.Popen([*torchrun, f"--node-rank={node}", *command], env=env, **PIPES) for node in (0, 1)
    ]
    (first, errors), (second, _) = (agent.communicate(timeout=300) for agent in agents)
    assert [agent.returncode for agent in agents] == [0, 0], errors
    assert "4 processes, dp 4 x tp 1 x pp 1; ZeRO 3 among 2" in first
    assert second == ""
    (folder,) = Path().glob("run-*")
    assert all(check.holds for check in compare_runs(folder, train(*tiny).run_dir))


def test_tasks_of_srun_find_each_other_and_share_the_leaders_error(tiny):
    slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_LOCALID": "0"}
    slurm |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": free_port()}
    command = [*ISOTRON, *tiny, "data.train=absent.txt"]
    tasks = [subprocess.Popen(command, env=os.environ | slurm | {"SLURM_PROCID": n}, **PIPES) for n in "01"]
    for task in tasks:
        assert "absent.txt" in task.communicate(timeout=120)[1]
        assert task.returncode == 2


def test_a_rank_that_falls_silent_at_the_start_is_not_waited_for(monkeypatch):
    monkeypatch.setattr("isotron.parallel.world._SILENT_SECONDS", 0.05)
    monkeypatch.setattr(World, "new_store", lambda _: HashStore())
    with pytest.raises(IsotronError, match="Rank 1 has stopped answering"), World(0, 2).together():
        pass


def test_ranks_agree_on_a_new_name_in_a_store_that_earlier_starts_have_used():
    store, names = HashStore(), []
    for worlds in ([0, 1, 2], [2, 1, 0], [0, 1]):
        with ThreadPoolExecutor(3) as pool:
            asked = [pool.submit(_attempt, store, World(rank, len(worlds))) for rank in worlds]
        (name,) = {one.result() for one in asked}
        names.append(name)
    assert len(set(names)) == 3


def test_slurms_variables_give_the_world(monkeypatch):
    for name, value in {
        "STEP_NUM_TASKS": 16,
        "STEP_TASKS_PER_NODE": "8(x2)",
        "PROCID": 9,
        "LOCALID": 1,
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert find_world() == World(9, 16, 1, 8)
    assert [first_host(hosts) for hosts in ("gpu[03-05,9],login", "a,b", "r[1-2]n[07,08]")] == [
        "gpu03",
        "a",
        "r1n07",
    ]


@pytest.mark.parametrize(
    ("overrides", "gpus", "layout"),
    [
        ([], 8, ParallelDims(8)),
        (["system.tp=2", "system.pp=2"], 8, ParallelDims(2, 2, 2)),
        (["system.ep=2"], 0, ParallelDims(2, ep=2)),
    ],
)
def test_with_no_data_parallelism_given_all_gpus_are_used(overrides, gpus, layout):
    assert choose_layout(load_config(None, overrides).system, None, gpus) == layout


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (
            ["system.tp=4"],
            "does not divide model.num_attention_heads (2). On 4 processes, this works: system.dp=2 "
            "system.tp=2",
        ),
        (["system.pp=5"], "cannot fill 5 stages"),
        (["system.ep=2"], "system.dp=2 system.tp=1 system.pp=1 system.ep=1"),
        (["system.dp=3", "system.ep=2"], "Use system.ep=1"),
        (["system.dp=4", "system.zero=1", "system.shard_size=3"], "Use system.shard_size=1"),
        (
            ["system.tp=2", "system.sequence_parallel=true", "data.sequence_length=15"],
            "sequence_parallel=false",
        ),
        (["system.pp=2", "system.pipeline_cuts=[1,2]"], "system.pipeline_cuts=auto"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_any_process_starts(overrides, words, tiny, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    result = cli("train", *tiny, *overrides)
    assert (result.code, words in result.err) == (2, True), result.err
    assert not Path("run").exists()


def test_a_layout_must_match_the_launchers_processes(tiny, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "6")
    result = cli("train", *tiny, "system.tp=4")
    assert (result.code, "are 6 processes. Have 4, or use system.dp=3 system.tp=2" in result.err) == (
        2,
        True,
    )


def test_verify_shrinks_a_large_config_and_tries_its_layout_and_a_kill(stories):
    config = [
        "model.preset=qwen3-0.6b",
        "model.vocab_size=300",
        "tokenizer.name=bytes",
        f"data.train={stories}",
    ]
    system = "system.tp=2", "system.device=cpu", "system.precision=bf16"
    result = cli("verify", *config, "train.steps=1000", *system, "--json")
    assert result.code == 0, result.err
    assert "Shrunk to model.hidden_size=64" in result.err
    told = json.loads(result.out)
    assert (told["device"], told["precision"]) == ("cpu", "bf16")
    checks = {check["name"]: check for check in told["checks"]}
    assert 1e-6 < checks["loss in bf16"]["found"] < 0.02
    assert 0 < checks["weights"]["found"] < 1e-3
    assert checks["numbers changed by a kill"]["found"] == 0
    assert not list(Path().iterdir())


@pytest.mark.skipif(not build.suits_this_cpu(), reason="the kernels need x86 Linux with AVX2")
@pytest.mark.parametrize("shape", ["model.preset=qwen3-0.6b", "model.hidden_size=32"])
def test_verify_in_int16_runs_its_matmuls_in_int16_or_says_that_it_cannot(stories, shape, monkeypatch):
    """Its runs are made in this process. The test above has the real processes and the kill."""

    def in_process(config, folder):
        isotron.train(config.updated({"run.dir": str(folder)}))

    monkeypatch.setattr(verify, "_train", in_process)
    monkeypatch.setattr(verify, "_train_with_a_kill", in_process)
    config = [shape, "model.vocab_size=300", "tokenizer.name=bytes", f"data.train={stories}"]
    config += ["train.steps=1000", "system.device=cpu", "system.precision=int16"]
    config += ["data.sequence_length=16", "train.batch_size=4"] * ("hidden" in shape)
    result = cli("verify", *config)
    assert (result.code, "in int16: it is the same run" in result.out) == (0, True), result.err
    assert "gradient norm across layouts in int16" in result.out
    assert ("so they ran in fp32" in result.err) == ("hidden" in shape)
