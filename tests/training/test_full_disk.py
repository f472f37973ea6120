"""A write that fails names its path, and the same command works once there is room."""

import re
from contextlib import contextmanager
from unittest import mock

import pytest

from tests.support import assert_same_bits, cli, events, history, train

resource = pytest.importorskip("resource")


@contextmanager
def room_for(size):
    """The kernel lets no file grow past this size."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # Python 3.11 would store half of a .pyc.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_each_write_of_a_run_and_of_what_is_made_from_it_names_its_path(tiny, tmp_path):
    run = ["train", *tiny, f"checkpoint.remote=file://{tmp_path}/far"]
    train(*tiny, "run.dir=calm")
    for size, command, path in (
        (0, ["train", *tiny], "run/config.yaml"),
        (0, run, "far/writer/"),
        (1000, run, "run/config.yaml"),
        (50_000, run, "run/checkpoints/step_000000010"),
        (None, run, None),
        (50_000, [*run, "run.dir=fresh"], "fresh/"),
        (1000, ["report", "run", "--out", "page.html"], "page.html"),
        (50_000, ["export", "run", "exported"], "exported"),
        (0, ["train", *tiny, "run.dir=new", "log.benchmark_csv=rows.csv"], "rows.csv"),
    ):
        with room_for(size if path else -1):
            result = cli(*command)
        assert result.code == (1 if path else 0), result.err
        assert not path or re.search(f"error: [^:]*{path}.*File too large", result.err), result.err
    assert_same_bits("run", "calm")
    assert history("run") == history("calm")
    assert events("run")[-1]["kind"] == "finished"
