import logging
import os
import signal
import time

import pytest
from hypothesis import settings

from isotron.process import tune_process

# Two workers and their ranks share the cores, so a thread that spins takes time from one that works.
os.environ.setdefault("GOMP_SPINCOUNT", "300")
tune_process()

import torch  # noqa: E402

from isotron import plugins  # noqa: E402
from isotron.training import loop  # noqa: E402
from tests.support import TINY, write_stories  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, tmp_path_factory, monkeypatch, caplog):
    monkeypatch.setenv("ISOTRON_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "isotron")


@pytest.fixture
def own_registry(monkeypatch):
    """Parts that the test registers are forgotten after it."""
    monkeypatch.setattr(plugins, "_registry", {kind: dict(one) for kind, one in plugins._registry.items()})
    monkeypatch.setattr(plugins, "_loaded", {})


@pytest.fixture(scope="session")
def stories(tmp_path_factory):
    return write_stories(tmp_path_factory.mktemp("text") / "stories.txt")


@pytest.fixture
def tiny(stories):
    """Overrides for a run that takes a second."""
    return [*TINY, f"data.train={stories}"]


@pytest.fixture
def at_step(monkeypatch):
    """Calls an action before each of some steps, the first time that a run comes to it."""

    def arrange(steps, action, with_state=False):
        due, step = set(steps), loop.train_step

        def hooked(state, step_input, config):
            if step_input.cursor.step in due:
                due.remove(step_input.cursor.step)
                action(*[state] * with_state)
            return step(state, step_input, config)

        monkeypatch.setattr(loop, "train_step", hooked)

    return arrange


@pytest.fixture
def stop_at(at_step):
    return lambda *steps: at_step(steps, lambda: signal.raise_signal(signal.SIGTERM))


@pytest.fixture
def poison(at_step):
    """Multiplies one weight's gradient in those steps."""

    def arrange(steps, factor=torch.nan, wait=lambda: True):
        def once(state):
            def scaled(grad):
                hook.remove()
                return grad * factor

            while not wait():
                time.sleep(0.01)
            hook = state.model.norm.weight.register_hook(scaled)

        at_step(steps, once, with_state=True)

    return arrange
