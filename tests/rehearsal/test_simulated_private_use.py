"""Every command that uses a model, on a simulated PrivateUse1 back end with only plain torch."""

import subprocess
import sys
from pathlib import Path

import pytest

import isotron
from rehearsal import guard
from rehearsal.simulated_trace import tracing
from tests.rehearsal.test_simulated_common import CASES, EVERY, FP32, EveryPose, evaluated
from tests.support import cli, metrics

pytestmark = pytest.mark.skipif(bool(reason := guard.reason_to_skip()), reason=str(reason))
PROMPTS = ["the", "a quiet"]


def assert_nothing_new(trace, earlier):
    assert trace.operations
    new = {site: key for key, site in trace.operations.items() if key not in earlier.operations}
    assert not new, "New shapes:\n" + "\n".join(f"{site}: {key}" for site, key in new.items())


def traced_generation(folder, one_stops_early):
    """The traces of the prompt with the first tokens, and of the rest."""
    model, sampling = isotron.load_model(folder), {"tokens": 16, "ignore_eos": True, "temperature": 2.0}
    if one_stops_early:
        first, second = (completion.ids for completion in model.complete(PROMPTS, **sampling))
        sampling["stop_tokens"] = next(token for token in first[6:-2] if token not in first[:6] + second)
    pieces = model.pieces(PROMPTS, isotron.Sampling(**sampling))
    with tracing() as opening:
        next(completion for completion, _ in pieces if len(completion.ids) >= 3)
    with tracing() as rest:
        list(pieces)
    return opening, rest


class TestNeuron(EveryPose):
    pose, verified_precision = "neuron", "fp32"

    @pytest.mark.parametrize(
        "expression",
        [
            "x[x > 1]",
            "x.nonzero()",
            "x.long().bincount()",
            "torch.ones(1).pin_memory()",
            "torch.mm(x[None].bfloat16(), x[:, None].bfloat16(), out_dtype=torch.float32)",
        ],
    )
    def test_the_back_end_lacks_optional_operations_and_dynamic_shapes(self, machine, expression):
        with pytest.raises(NotImplementedError):
            machine.call(evaluated, expression)

    @pytest.mark.parametrize("case", CASES)
    def test_one_note_tells_of_the_fallbacks(self, machine, case):
        lines = machine.on_device(case).output.splitlines()
        assert sum(line.startswith("note:") and "plain torch" in line.lower() for line in lines) == 1, lines

    @pytest.mark.parametrize("case", CASES)
    def test_later_steps_have_the_shapes_of_the_first(self, machine, case):
        first, *later = machine.on_device(case).steps
        for step, trace in enumerate(later, 2):
            if step % EVERY:
                assert_nothing_new(trace, first)

    @pytest.mark.parametrize(
        ("case", "one_stops_early"), [*((case, False) for case in FP32), ("dense", True)]
    )
    def test_later_tokens_have_the_shapes_of_the_first(self, machine, case, one_stops_early):
        opening, rest = machine.call(traced_generation, machine.on_cpu(case), one_stops_early)
        assert_nothing_new(rest, opening)

    def test_fp8_is_refused(self, machine):
        result = machine.call(cli, "train", *machine.overrides("dense"), "system.precision=fp8")
        assert result.code == 2 and "fp8" in result.err and "neuron" in result.err

    def test_a_tpu_trains_as_the_cpu_does(self, machine, tmp_path):
        arguments = ["train", *machine.overrides("dense"), "system.device=tpu", f"run.dir={tmp_path / 'run'}"]
        command = [sys.executable, "-m", "rehearsal.simulated", "tpu", *arguments]
        result = subprocess.run(command, cwd=Path(guard.__file__).parents[1], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        found, expected = (metrics(run)[-1]["loss"] for run in (tmp_path / "run", machine.on_cpu("dense")))
        assert found == pytest.approx(expected, rel=1e-5)
