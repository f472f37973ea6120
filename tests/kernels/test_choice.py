"""Building the kernels, and what a run does with and without them."""

import subprocess
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import isotron
from isotron import hardware
from isotron.kernels import build, native
from tests.support import assert_same_bits, metrics, train

pytestmark = pytest.mark.skipif(not build.suits_this_cpu(), reason="the kernels need x86 Linux with AVX2")
WIDE = "model.hidden_size=64", "data.sequence_length=64"


def stored(folder="run"):
    return SimpleNamespace(**yaml.safe_load(Path(folder, "config.yaml").read_text())["system"])


@pytest.fixture
def cached():
    return Path(build.library()._name)


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "built"))
    for name in ("library", "obstacle"):
        monkeypatch.setattr(build, name, cache(getattr(build, name).__wrapped__))


@pytest.mark.parametrize(
    ("fastest", "integers", "chosen"),
    [("fp32", True, "int16"), ("fp32", False, "fp32"), ("bf16", True, "bf16")],
)
def test_the_precision_follows_the_cpu(tiny, monkeypatch, fastest, integers, chosen):
    monkeypatch.setattr(hardware, "fastest_precision", lambda _: fastest)
    monkeypatch.setattr(build, "integers_are_faster", lambda: integers)
    train(*tiny, "system.precision=auto", "train.steps=1")
    assert (stored().precision, stored().kernels, stored().compile) == (chosen, True, False)
    assert not native.in_use.kernels


@pytest.mark.parametrize("extra", ["system.recompute=selective", "model.family=qwen3_moe"])
def test_an_int16_run_follows_fp32_and_resumes_to_the_same_bits(tiny, stop_at, extra):
    exact = train(*tiny, *WIDE, extra, "run.dir=exact", "system.kernels=false")
    rounded = train(*tiny, *WIDE, extra, "system.precision=int16", "run.dir=whole")
    assert 0 < abs(rounded.val_loss - exact.val_loss) < 0.005
    assert metrics("whole")[0]["grad_norm"] == pytest.approx(metrics("exact")[0]["grad_norm"], rel=1e-3)
    assert isotron.evaluate("whole")["val_loss"] == rounded.val_loss
    stop_at(4)
    assert [train(*tiny, *WIDE, extra, "system.precision=int16").finished for _ in range(2)] == [False, True]
    assert_same_bits("run", "whole")


def test_a_compiled_int16_run_is_the_eager_one(tiny):
    for compiled in ("false", "true"):
        train(*tiny, *WIDE, "system.precision=int16", f"system.compile={compiled}", f"run.dir={compiled}")
    assert stored("true").compile
    assert metrics("true")[-1]["loss"] == pytest.approx(metrics("false")[-1]["loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-compiler", "is not installed"), ("false", "failed: it gave no reason")]
)
def test_without_a_working_compiler_a_run_says_so_and_goes_on(
    tiny, unbuilt, monkeypatch, caplog, compiler, reason
):
    monkeypatch.setenv("CXX", compiler)
    assert train(*tiny, "system.precision=int16").finished
    assert f"{compiler} {reason}" in caplog.text
    assert "so the matmuls are in fp32" in caplog.text
    assert (stored().precision, stored().kernels) == ("fp32", False)


def test_a_damaged_library_is_built_again(cached, unbuilt, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "g++ -pthread")
    cut = tmp_path / "built" / "isotron" / cached.name
    cut.parent.mkdir(parents=True)
    cut.write_bytes(cached.read_bytes()[:20_000])
    assert build.obstacle() is None
    assert cut.stat().st_size > 20_000


def test_a_resume_says_when_it_could_have_the_kernels_that_its_start_lacked(
    tiny, stop_at, monkeypatch, caplog
):
    stop_at(3)
    with monkeypatch.context() as patch:
        patch.setattr(build, "obstacle", lambda: "the compiler g++ is not installed")
        train(*tiny)
    assert "system.kernels=true" not in caplog.text
    train(*tiny)
    assert "system.kernels=true" in caplog.text
    assert not stored().kernels


def test_a_cache_that_cannot_be_written_is_done_without(unbuilt, tmp_path):
    (tmp_path / "built").write_text("a file where the folder would be")
    assert build.obstacle() is None


@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("skylake-avx512", "vpmaddwd %zmm"),
        ("icelake-server", "vpdpwssd %zmm"),
        ("alderlake", "{vex} vpdpwssd %ymm"),
    ],
)
def test_the_matmul_assembles_for_other_cpus(cpu, instruction):
    command = ["g++", "-O2", "-fopenmp", f"-march={cpu}", Path(build.__file__).with_name("matmul.cc")]
    subprocess.run([*command, "-S", "-o", "matmul.s"], check=True)
    subprocess.run(["g++", "-c", "matmul.s"], check=True)
    assert instruction in Path("matmul.s").read_text()
