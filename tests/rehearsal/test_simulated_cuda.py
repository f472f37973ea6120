"""Every command that uses a model, on the simulated device posing as an H100."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

from isotron.kernels import fp8
from rehearsal import guard
from tests.rehearsal.test_simulated_common import (
    BY_FAMILY,
    EveryPose,
    assert_quiet_steps_never_wait,
    assert_same_training,
    evaluated,
    succeeded,
    traced_training,
)
from tests.support import SHAPE, metrics

pytestmark = pytest.mark.skipif(bool(reason := guard.reason_to_skip()), reason=str(reason))


def operators(run):
    return {name for name, _ in run.steps[1].operations}


class TestCuda(EveryPose):
    pose, verified_precision = "cuda", "bf16"

    @pytest.mark.parametrize("expression", ["x[x > 1]", "x.nonzero()", "x.long().bincount()", "x.unique()"])
    def test_a_shape_that_depends_on_values_is_a_host_read(self, machine, expression):
        assert machine.call(evaluated, expression)[1] == ["host read"]

    def test_a_non_blocking_copy_to_the_host_is_whole_only_after_a_wait(self, machine):
        expression = "(y := x.to('cpu', non_blocking=True)).tolist(), torch.cuda.synchronize(), y.tolist()"
        (before, _, after), _ = machine.call(evaluated, expression)
        assert all(map(math.isnan, before)) and after == [0, 1, 2, 3]

    def test_bf16_training_uses_the_h100s_own_kernels(self, machine):
        used = " ".join(operators(machine.on_device("experts in bf16")))
        assert all(name in used for name in ("_grouped_mm", "_fused_adamw_", "addmm.dtype"))

    @pytest.mark.parametrize("case", ["documents", "lora"])
    def test_packed_documents_use_flex_attention(self, machine, case):
        assert "flex_attention" in operators(machine.on_device(case))

    @pytest.mark.parametrize("case", BY_FAMILY)
    def test_every_family_trains_as_on_the_cpu_and_never_waits(self, machine, case):
        run, expected = machine.on_device(case), machine.on_cpu(case)
        assert_same_training(run.folder, expected, of_figures=1e-5, of_weights=1e-3)
        assert metrics(run.folder, "sample") == metrics(expected, "sample") != []
        assert_quiet_steps_never_wait(run)

    def test_fp8_training_is_near_the_cpus_fp32(self, machine, tmp_path):
        wide = [*machine.overrides("dense"), f"model.hidden_size={fp8.SHORTEST_SIDE}"]
        run = machine.call(traced_training, tmp_path / "run", [*wide, "system.precision=fp8"])
        assert "aten._scaled_mm.default" in operators(run)
        assert_quiet_steps_never_wait(run)
        succeeded("train", *wide, "system.device=cpu", f"run.dir={tmp_path / 'cpu'}")
        assert_same_training(run.folder, tmp_path / "cpu", of_figures=0.05, of_weights=0.3)
        resumed = succeeded("train", *wide, "system.device=cpu", "train.steps=7", f"run.dir={run.folder}")
        assert "were in fp8, and are now in fp32" in resumed.out + resumed.err
        eager = (
            "system.precision=fp8",
            "system.compile=false",
            "train.steps=1",
            f"run.dir={tmp_path / 'eager'}",
        )
        assert "fp8 without compiling is slower" in machine.call(succeeded, "train", *wide, *eager).err


def test_a_run_with_no_flag_takes_the_device_in_bf16(stories, tmp_path):
    arguments = ["train", f"data.train={stories}", "train.steps=2", *SHAPE, f"run.dir={tmp_path / 'run'}"]
    command = [sys.executable, "-m", "rehearsal.simulated", "cuda", *arguments]
    result = subprocess.run(command, cwd=Path(guard.__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "H100" in result.stdout and "bf16" in result.stdout
    assert math.isfinite(metrics(tmp_path / "run")[-1]["loss"])
