"""The tests that every pose of the simulated device passes. Each pose's file inherits `EveryPose`.

A pose lasts as long as its process, so one worker process holds it and runs the functions that it is sent.
"""

import io
import json
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

from isotron.training import loop
from rehearsal import simulated
from rehearsal.simulated_trace import Trace, tracing
from tests import support
from tests.support import cli, metrics, relative_error, weights

STEPS, EVERY = 6, 3
RUN = [
    *("tokenizer.name=bytes", "data.sequence_length=32", "train.batch_size=3", f"train.steps={STEPS}"),
    *(f"{section}.every={EVERY}" for section in ("log", "eval", "sample", "checkpoint")),
    *("eval.sequences=5", "sample.tokens=4", "sample.prompts=[the, a fox]", "log.grad_norms=true"),
    *("system.precision=fp32", "system.threads=1", "system.kernels=false"),
]
SHAPE = ["model.hidden_size=32", "model.num_attention_heads=2", "model.num_hidden_layers=1"]
PRETRAINING = [*RUN, *SHAPE, "data.train=INPUTS/stories.txt", "model.max_position_embeddings=320"]
DENSE = [*PRETRAINING, "model.num_key_value_heads=1", "guard.skip_spikes=true", "system.micro_batch_size=2"]
EXPERTS = [*PRETRAINING, "model.family=qwen3_moe", "model.num_experts=4", "model.moe_intermediate_size=16"]
CASES = {
    "dense": DENSE,
    # Rows of over two of FlexAttention's blocks, in which a document may span a whole block.
    "documents": [
        *(
            *PRETRAINING,
            "model.family=gpt2",
            "model.num_hidden_layers=2",
            "optimizer.name=adamw",
            "system.recompute=selective",
        ),
        *("data.train=INPUTS/long.txt", "data.mask_documents=true", "data.sequence_length=300"),
        "system.compile=true",  # Nothing is compiled, but the warm-up runs and the back end is checked.
    ],
    "lora": [
        *(
            *RUN,
            "tokenizer.name=auto",
            "model.init_from=INPUTS/dense",
            "lora.rank=2",
            "lora.quantize=nf4",
            "lora.tokens=[97, 101]",
        ),
        *(
            "data.train=INPUTS/chats.jsonl",
            "data.sequence_length=160",
            "eval.answers=2",
            "eval.answer_tokens=3",
        ),
    ],
    "experts": EXPERTS,
    "recurrent": [*PRETRAINING, *support.LOOPED, "model.max_loop_iters=2", "system.recompute=block"],
    "dense in bf16": [*DENSE, "system.precision=bf16"],
    "experts in bf16": [*EXPERTS, "system.precision=bf16"],
}
BY_FAMILY = {
    case: [*PRETRAINING, "model.num_hidden_layers=2", *support.family(case), "data.mask_documents=true"]
    for case in support.FAMILIES
    if case not in ("qwen3", "qwen3_moe", "gpt2", "recurrent")
}
"""These families have no case above. One pose runs them."""
TUNED = [*RUN, "tokenizer.name=auto", "model.init_from=INPUTS/dense", "data.sequence_length=80"]
SAMPLING = [*TUNED, "data.train=INPUTS/pairs.jsonl", "objective.max_new_tokens=5"]
POST_TRAINING = {
    "dpo": [*TUNED, "data.train=INPUTS/pairs.jsonl", "objective.name=dpo", "optimizer.lr=0.001"],
    "distill": [*DENSE, "objective.teacher=INPUTS/dense", "objective.cross_entropy=0.2"],
    "on-policy": [*SAMPLING, "objective.teacher=INPUTS/experts", "objective.on_policy=1"],
    "grpo": [
        *SAMPLING,
        "objective.rewards={name: regex, pattern: '[a-z]'}",
        "objective.beta=0.1",
        "lora.rank=2",
    ],
}
FP32 = [name for name in CASES if "bf16" not in name]
GENERATE = ["--prompt", "the", "--prompt", "a quiet", "--tokens", 10, "--precision", "fp32", "--json"]


@dataclass
class Run:
    folder: Path
    output: str
    steps: list[Trace]
    """Each trace lasts from the beginning of a step to that of the next."""


def move_into(folder):
    os.chdir(folder)
    os.environ["ISOTRON_CACHE"] = str(folder / "cache")
    sys.modules["transformers"] = None  # An export would spend seconds on importing it, to check on the CPU.


def succeeded(*arguments):
    result = cli(*arguments)
    assert result.code == 0, result.err
    return result


def traced_training(folder, overrides, after_step=lambda: None):
    steps, train_step = [], loop.train_step

    def traced_step(*arguments):
        current.close()
        steps.append(current.enter_context(tracing()))
        output = train_step(*arguments)
        after_step()
        return output

    with ExitStack() as current, patch.object(loop, "train_step", traced_step):
        result = succeeded("train", *overrides, f"run.dir={folder}")
    return Run(folder, result.out + result.err, steps)


def training_with_a_planted_read(folder, overrides):
    return traced_training(
        folder, overrides, torch.ones((), device=torch.accelerator.current_accelerator()).item
    )


def training_with_a_planted_cpu_tensor(folder, overrides):
    def add_zeros(module, inputs, output):
        return output + torch.zeros(output.shape[-1]) if isinstance(output, torch.Tensor) else None

    with torch.nn.modules.module.register_module_forward_hook(add_zeros):
        return traced_training(folder, overrides)


def traced_command(*arguments):
    with tracing() as trace:
        result = succeeded(*arguments)
    assert trace.operations, "The command did not use the device."
    return result


def chat(folder, device):
    with patch("sys.stdin", io.StringIO("the fox?\nand the owl?\n")):
        return succeeded("chat", folder, "--tokens", 4, "--precision", "fp32", "--device", device).out


def evaluated(expression):
    """The value of an expression in which `x` is a vector on the device, and the kinds of waits it caused."""
    device = torch.accelerator.current_accelerator()
    names = {"torch": torch, "device": device, "x": torch.arange(4.0, device=device)}
    with tracing() as trace:
        value = eval(expression, names)
    return value.tolist() if isinstance(value, torch.Tensor) else value, [wait.kind for wait in trace.waits]


def assert_quiet_steps_never_wait(run):
    """The first step may copy constants to the device, which later ones reuse."""
    assert len(run.steps) == STEPS and all(trace.operations for trace in run.steps)
    waits = {
        f"{wait.kind} ({wait.operation}) at {wait.site}"
        for step, trace in enumerate(run.steps, 1)
        for wait in trace.waits
        if step % EVERY and (step > 1 or wait.kind != "blocking copy")
    }
    assert not waits, "A step with nothing due waits for the device:\n" + "\n".join(sorted(waits))


def assert_same_training(found, expected, of_figures, of_weights):
    """The limits are on relative errors: of the logged losses and norms, and of each saved tensor."""
    for kind, key in (("train", "loss"), ("train", "grad_norm"), ("eval", "val_loss")):
        ours, theirs = ({line["step"]: line[key] for line in metrics(run, kind)} for run in (found, expected))
        assert theirs.keys() - {0} == set(range(EVERY, STEPS + 1, EVERY))  # Tuning also validates at step 0.
        assert ours == pytest.approx(theirs, rel=of_figures), key
    for step in range(EVERY, STEPS + 1, EVERY):
        ours, theirs = (weights(run, step=step) for run in (found, expected))
        assert ours.keys() == theirs.keys()
        errors = {name: relative_error(ours[name], theirs[name]) for name in theirs if theirs[name].any()}
        assert all(error < of_weights for error in errors.values()), errors


class Machine:
    """The worker process that has the device, and the runs that it and the CPU have made so far."""

    def __init__(self, pose, worker, folder, inputs):
        self.pose, self.worker, self.folder, self.inputs, self.runs = pose, worker, folder, inputs, {}

    def call(self, function, *arguments):
        return self.worker.submit(function, *arguments).result()

    def overrides(self, case):
        overrides = (CASES | BY_FAMILY | POST_TRAINING)[case]
        for earlier in ("dense", "experts"):
            if any(override.endswith(f"INPUTS/{earlier}") for override in overrides):
                self.on_cpu(earlier)
        return [override.replace("INPUTS", str(self.inputs)) for override in overrides]

    def on_device(self, case):
        """No setting names the device, so isotron must find it."""
        if case not in self.runs:
            self.runs[case] = self.worker.submit(traced_training, self.folder / case, self.overrides(case))
        return self.runs[case].result()

    def on_cpu(self, case):
        """The poses share these runs, also from two pytest workers. A finished run is not trained again."""
        folder = self.inputs / case
        with FileLock(self.inputs / f"{case}.lock"):
            if not (folder / "results.json").exists():
                plain = "system.device=cpu", "system.compile=false"
                succeeded("train", *self.overrides(case), *plain, f"run.dir={folder}")
        return folder


def write_inputs(folder):
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            texts = support.documents(400)
            support.write_stories(folder / "stories.txt", texts)
            support.write_stories(
                folder / "long.txt", [" ".join(texts[i : i + 1 + i % 7]) for i in range(200)]
            )
            support.write_jsonl(folder / "chats.jsonl", support.instructions(80))
            support.write_jsonl(folder / "pairs.jsonl", support.pairs(80))
            support.write_jsonl(folder / "questions.jsonl", support.questions(6))


class EveryPose:
    pose: str
    verified_precision: str

    @pytest.fixture(scope="class")
    @classmethod
    def machine(cls, tmp_path_factory):
        base, folder = tmp_path_factory.getbasetemp(), tmp_path_factory.mktemp(cls.pose)
        inputs = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "simulated"
        write_inputs(inputs)
        with ProcessPoolExecutor(1, get_context("spawn"), simulated.install, (cls.pose,)) as worker:
            worker.submit(move_into, folder).result()
            yield Machine(cls.pose, worker, folder, inputs)

    @pytest.mark.parametrize(
        ("expression", "message"),
        [
            ("x + torch.ones(4)", "same device"),
            ("torch.stack([x.sum(), torch.tensor(1.0)])", "same device"),
            ("torch.ones(()).add_(x.sum())", "same device"),
            ("torch.ones(4)[x.long()]", "same device"),
            ("x.index_select(0, torch.tensor([1]))", "same device"),
            ("x.numpy()", "numpy"),
            ("x.normal_(generator=torch.Generator())", "generator"),
        ],
    )
    def test_the_device_refuses_what_a_real_one_does(self, machine, expression, message):
        with pytest.raises((RuntimeError, TypeError), match=message):
            machine.call(evaluated, expression)

    @pytest.mark.parametrize(
        ("expression", "value", "waits"),
        [
            ("x * torch.tensor(2.0)", [0, 2, 4, 6], []),
            ("torch.ones(1).to(device, non_blocking=True)", [1], []),
            ("torch.tensor([1], device=device)", [1], ["blocking copy"]),
            ("x[torch.tensor([1])]", [1], ["blocking copy"]),
            ("x[1].item()", 1, ["host read"]),
            ("bool(x[1])", True, ["host read"]),
            ("x.tolist()", [0, 1, 2, 3], ["host read"]),
            ("torch.empty(4).copy_(x)", [0, 1, 2, 3], ["host read"]),
            ("torch.accelerator.synchronize()", None, ["synchronize"]),
        ],
    )
    def test_the_device_records_each_wait(self, machine, expression, value, waits):
        assert machine.call(evaluated, expression) == (value, waits)

    @pytest.mark.parametrize("case", FP32)
    def test_training_gives_the_cpus_losses_weights_and_samples(self, machine, case):
        found, expected = machine.on_device(case).folder, machine.on_cpu(case)
        assert_same_training(found, expected, of_figures=1e-5, of_weights=1e-4)
        assert metrics(found, "sample") == metrics(expected, "sample") != []

    @pytest.mark.parametrize("case", ["dense in bf16", "experts in bf16"])
    def test_bf16_training_is_near_the_cpus(self, machine, case):
        assert_same_training(
            machine.on_device(case).folder, machine.on_cpu(case), of_figures=5e-3, of_weights=0.15
        )

    @pytest.mark.parametrize("case", CASES)
    def test_a_step_with_nothing_due_never_waits_for_the_device(self, machine, case):
        assert_quiet_steps_never_wait(machine.on_device(case))

    @pytest.mark.parametrize("case", POST_TRAINING)
    def test_post_training_is_the_cpus_and_only_sampling_waits(self, machine, case):
        found, expected = machine.on_device(case), machine.on_cpu(case)
        assert_same_training(found.folder, expected, of_figures=1e-4, of_weights=1e-3)
        assert metrics(found.folder, "completion") == metrics(expected, "completion")
        if case in ("dpo", "distill"):
            assert_quiet_steps_never_wait(found)

    def test_a_planted_host_read_is_caught_with_its_call_site(self, machine, tmp_path):
        run = machine.call(training_with_a_planted_read, tmp_path / "run", machine.overrides("dense"))
        with pytest.raises(AssertionError, match=rf"host read .* at {__file__}:\d+"):
            assert_quiet_steps_never_wait(run)

    def test_a_planted_cpu_tensor_is_caught(self, machine, tmp_path):
        with pytest.raises(RuntimeError, match="same device"):
            machine.call(training_with_a_planted_cpu_tensor, tmp_path / "run", machine.overrides("dense"))

    def test_a_resume_from_a_background_save_changes_no_bit(self, machine, tmp_path):
        overrides = [*machine.overrides("dense"), "model.dropout=0.1", "data.mask_documents=true"]
        whole = machine.call(traced_training, tmp_path / "whole", overrides)
        assert_quiet_steps_never_wait(whole)
        cut = shutil.copytree(whole.folder, tmp_path / "cut")
        shutil.rmtree(max((cut / "checkpoints").glob("step_*")))
        assert len(machine.call(traced_training, cut, overrides).steps) == STEPS - EVERY
        support.assert_same_bits(cut, whole.folder)

    @pytest.mark.parametrize("case", FP32)
    def test_generate_gives_the_cpus_text(self, machine, case):
        command = "generate", machine.on_cpu(case), *GENERATE
        assert machine.call(traced_command, *command).out == succeeded(*command, "--device", "cpu").out

    def test_chat_gives_the_cpus_answers(self, machine):
        expected = chat(machine.on_cpu("lora"), "cpu")
        assert machine.call(chat, machine.on_cpu("lora"), self.pose) == expected and expected.strip()

    @pytest.mark.parametrize("case", ["dense", "lora", "recurrent"])
    def test_eval_gives_the_cpus_scores(self, machine, case):
        tasks = f"eval.tasks={machine.inputs / 'questions.jsonl'}"
        command = "eval", machine.on_cpu(case), tasks, "eval.answers=0", "system.precision=fp32", "--json"
        found = json.loads(machine.call(traced_command, *command, f"system.device={self.pose}").out)
        expected = json.loads(succeeded(*command, "system.device=cpu", "system.kernels=false").out)
        assert found["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-5)
        assert found["tasks"] == {
            name: pytest.approx(task, rel=1e-5) for name, task in expected["tasks"].items()
        }

    @pytest.mark.parametrize("case", ["dense", "lora"])
    def test_the_export_of_a_devices_run_is_the_cpus(self, machine, case, tmp_path):
        machine.call(succeeded, "export", machine.on_device(case).folder, tmp_path / "found")
        machine.call(succeeded, "export", machine.on_cpu(case), tmp_path / "expected")
        found, expected = (load_file(tmp_path / name / "model.safetensors") for name in ("found", "expected"))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)

    def test_verify_checks_the_runs_own_device_and_precision(self, machine):
        overrides = "train.batch_size=2", f"system.precision={self.verified_precision}"
        report = json.loads(
            machine.call(succeeded, "verify", *machine.overrides("dense"), *overrides, "--json").out
        )
        assert report["holds"]
        assert (report["device"], report["precision"]) == (self.pose, self.verified_precision)
