"""One run under seeded faults, which must end with the weights of an undisturbed one, bit for bit.

python -m tests.soak [--faults 1000] [--seed 0]

Its first half trains on one process, and its second on two. A fault ends each start. Others may strike while
it runs and after it has ended. Each start must resume from the newest checkpoint that is whole anywhere.
The seed fixes the draws. The moment at which a fault lands also depends on the machine.
"""

import argparse
import hashlib
import json
import os
import random
import re
import resource
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest import mock

from tests.forked import fork_server
from tests.store import s3_store
from tests.support import TINY, assert_same_bits, documents, history, snapshot, steps_saved, write_stories

REMOTE = "bucket/soak"
ENDINGS = (
    *("kill in a step", "kill in a save", "kill in an upload", "kill at the start", "kill the launcher"),
    *("signal", "signal at the start", "stop file", "full disk", "full disk at the start"),
)
MEANWHILE = ("outage", "lasting outage", "outage at the start", "rate limit", "second writer")
AFTERWARDS = (
    *("damaged checkpoint", "missing checkpoint", "damaged upload", "missing upload", "damaged cache"),
    *("missing cache", "lost run folder", "moved run folder", "copied run folder"),
)
_STEPS_A_FAULT = 4
_SPARE_STEPS = 120
"""A start that gets ahead of its share of the steps is slowed, and never needs this many more."""


class Impossible(Exception):
    """A fault has nothing to strike now, or would destroy the last copy of the run."""


class Deck:
    """Deals its cards in a seeded order, each once before any comes again."""

    def __init__(self, cards, draw):
        self.cards, self.draw, self.left = cards, draw, []

    def deal(self):
        self.left = self.left or self.draw.sample(self.cards, len(self.cards))
        return self.left.pop()


class Soak:
    def __init__(self, store, command, faults, seed):
        self.store, self.command, self.faults, self.draw = store, command, faults, random.Random(seed)
        self.half = _STEPS_A_FAULT * faults // 2 + _SPARE_STEPS
        self.folder, self.struck, self.starts, self.floor = Path("run"), Counter(), 0, 0
        blend = "[{path: a.txt, weight: 1}, {path: b.txt, weight: 2, stream: true}]"
        write_stories("a.txt"), write_stories("b.txt", documents(seed=1))
        self.settings = [
            *(setting for setting in TINY if not setting.startswith(("run.dir", "train.steps", "log."))),
            *("data.train=a.txt", f"data.stages=[{{start_step: {self.half // 20}, train: {blend}}}]"),
            *("model.dropout=0.1", "schedule.warmup_steps=5", f"schedule.decay_steps={2 * self.half}"),
            *("guard.skip_spikes=true", "guard.spike_sigmas=3", "system.threads=1", "log.every=7"),
            *("eval.every=24", "eval.sequences=8", "sample.every=20", "sample.tokens=3"),
            *("checkpoint.keep_last=3", "checkpoint.upload_retry_minutes=0.01"),
        ]

    def run(self):
        endings, meanwhile, afterwards = (
            Deck(cards, self.draw) for cards in (ENDINGS, MEANWHILE, AFTERWARDS)
        )
        for half, layout in enumerate([[], ["system.dp=2", "system.zero=1"]], 1):
            self.given, self.ranks = [*self.settings, *layout, f"train.steps={half * self.half}"], half
            calm = self.command("train", *self.given, "run.dir=calm")
            assert calm.wait(3600) == 0, calm.output
            first = self.struck.total()
            self.most = self.faults * half // 2
            while self.struck.total() < self.most:
                self.slow_after = self.floor + _STEPS_A_FAULT * (self.struck.total() - first + 3)
                ending = endings.deal()
                has_company = "start" not in ending and self.struck.total() + 1 < self.most
                self.one_start(ending, meanwhile.deal() if has_company and self.draw.random() < 0.6 else None)
                if self.struck.total() < self.most:
                    self.strike(afterwards.deal())
            last = self.start("checkpoint.upload_retry_minutes=1")
            assert last.wait(3600) == 0, last.output
            self.floor = half * self.half
            assert self.store.steps("soak")[-1] == self.floor
            assert_same_bits(self.folder, "calm")
            assert history(self.folder) == history("calm")

    def start(self, *overrides, folder=None, **options):
        place = f"run.dir={folder or self.folder}", f"checkpoint.remote=s3://{REMOTE}", "checkpoint.every=4"
        return self.command("train", *self.given, *place, *overrides, **options)

    def count(self, fault):
        self.struck[fault] += 1
        print(f"{self.struck.total():5} {fault}", flush=True)

    def one_start(self, ending, meanwhile):
        offline = meanwhile == "outage at the start"
        here, there = self.whole_here(), self.whole_there()
        self.store.down, self.has_lease = offline, False
        self.process = process = self.start(
            f"checkpoint.remove_after_upload={self.draw.random() < 0.25}",
            slow_after=self.slow_after,
            file_size=self.draw.choice([0, 1000, 3000]) if ending == "full disk at the start" else None,
        )
        self.starts += 1
        try:
            if offline:
                self.count(meanwhile)
                self.until(lambda: not process.is_running or self.is_training())
                self.store.down = False
                if not process.is_running:  # It cannot know whether the remote is ahead of it.
                    assert (process.wait(), "cannot be reached" in process.output) == (75, True)
                    return
            elif "start" not in ending:
                self.until(self.is_training)
                self.has_lease = True
                if meanwhile:
                    self.strike(meanwhile)
            codes = self.end(ending)
            self.count(ending)
            assert process.wait() in codes
            assert "Traceback" not in process.output or (self.ranks > 1 and -signal.SIGKILL in codes)
            resumed = re.search(r"Resuming after step ([\d,]+)", process.output)
            if resumed or "\nstep " in process.output:
                step = int(resumed[1].replace(",", "")) if resumed else 0
                assert step >= max([0, *here, *(() if offline else there)]), (here, there)
        except BaseException as error:
            for pid in [*process.ranks(), process.pid] * process.is_running:
                os.kill(pid, signal.SIGKILL)
            error.add_note(f"{ending}, with {meanwhile}:\n{process.output[-5000:]}")
            raise
        self.store.down, self.store.fail_at, self.store.limited = False, None, 0

    def is_training(self):
        return "\nstep " in self.process.output

    def until(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert (self.process.is_running and time.monotonic() < deadline) or condition()
            time.sleep(0.003)

    def end(self, ending):
        """End the start, and return the exit codes that it may then have."""
        process, draw, store = self.process, self.draw, self.store
        if ending == "full disk at the start":
            self.until(lambda: not process.is_running)
            assert re.search(r"error: .*\w/.*File too large", process.output)
            return {1, 2}
        if "start" in ending:
            self.until(lambda: self.ranks == 1 or process.ranks())
            time.sleep(draw.uniform(0, 0.8))
        elif ending == "kill in a save":
            self.until(lambda: any((self.folder / "checkpoints").glob(".step_*/model")))
        elif ending == "kill in an upload" and not store.down:
            count = len(store.puts)
            self.until(lambda: any("/checkpoints/" in path for path in store.puts[count:]))
            time.sleep(draw.uniform(0, 0.05))
        else:
            time.sleep(draw.uniform(0, 0.3))
        everyone = [process.pid, *process.ranks()]
        target = draw.choice(everyone)
        if ending.startswith("signal"):
            early = "start" in ending
            number = draw.choice([signal.SIGTERM, signal.SIGUSR1, *[signal.SIGINT] * (not early)])
            os.kill(process.pid if early else target, number)
            return {75, -number} if early else {75}  # Python sets no handler in its first moments.
        if ending == "stop file":
            (self.folder / "STOP").touch()
            self.until(lambda: not process.is_running)
            (self.folder / "STOP").unlink()
            return {75}
        if ending == "full disk":
            size = draw.randrange(2000, 30_000)
            resource.prlimit(draw.choice(everyone[-self.ranks :]), resource.RLIMIT_FSIZE, (size, size))
            self.until(lambda: not process.is_running)
            assert re.search(rf"error: .*{self.folder}/.*File too large", process.output)
            return {1}
        victims = [process.pid] if ending == "kill the launcher" else draw.choice([everyone, everyone[-1:]])
        for pid in victims:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return {-signal.SIGKILL} if process.pid in victims else {1}

    def strike(self, fault):
        with suppress(Impossible):
            getattr(self, fault.replace(" ", "_"))()
            self.count(fault)

    def outage(self):
        self.lasting_outage()
        time.sleep(self.draw.uniform(0, 0.5))
        self.store.down = False

    def lasting_outage(self):
        refused, self.store.fail_at = self.store.refused, self.draw.choice(["model/", "optimizer/", ".json"])
        self.until(lambda: self.store.refused > refused)

    def rate_limit(self):
        self.store.limited = self.draw.randint(1, 8)
        self.until(lambda: self.store.limited <= 0)

    def second_writer(self):
        second = self.start(folder=self.draw.choice([self.folder, "second"]))
        assert (second.wait(), Path("second").exists()) == (2, False), second.output
        assert re.search("another process is training|is in use by the run", second.output), second.output

    def copied_run_folder(self):
        if not (self.has_lease and steps_saved(self.folder) and self.whole_there()):
            raise Impossible
        before = snapshot(shutil.copytree(self.folder, "copy", ignore=shutil.ignore_patterns("*.damaged-*")))
        second = self.start(folder="copy")
        assert (second.wait(), "is another copy" in second.output) == (2, True), second.output
        assert snapshot("copy") == before
        shutil.rmtree("copy")

    def lost_run_folder(self):
        if not (self.folder.exists() and max(self.whole_there(), default=-1) >= self.floor):
            raise Impossible
        shutil.rmtree(self.folder)

    def moved_run_folder(self):
        if not self.folder.exists():
            raise Impossible
        self.folder = self.folder.rename(f"run{self.starts}")

    def missing_cache(self):
        shutil.rmtree("cache")

    def damaged_cache(self):
        files = sorted(path for path in Path("cache/v1").glob("*/**/*") if path.is_file())
        if not (files := [path for path in files if path.stat().st_size]):
            raise Impossible
        path = self.draw.choice(files)
        path.write_bytes(self.damaged(path.read_bytes()))

    def damaged_checkpoint(self):
        if (step := self.spare(self.whole_here(), self.whole_there())) is None:
            raise Impossible
        folder = self.folder / "checkpoints" / f"step_{step:09d}"
        path = self.draw.choice(sorted(path for path in folder.rglob("*") if path.is_file()))
        path.write_bytes(self.damaged(path.read_bytes()))

    def missing_checkpoint(self):
        if (step := self.spare(self.whole_here(), self.whole_there())) is None:
            raise Impossible
        folder = self.folder / "checkpoints" / f"step_{step:09d}"
        path = self.draw.choice([folder, *sorted(folder.iterdir())])
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    def damaged_upload(self):
        if not (name := self.spare_upload()):
            raise Impossible
        self.store.files.pipe_file(name, self.damaged(self.store.files.cat_file(name)))

    def missing_upload(self):
        if not (name := self.spare_upload()):
            raise Impossible
        self.store.files.rm_file(name)

    def spare_upload(self):
        if (step := self.spare(self.whole_there(), self.whole_here())) is None:
            return None
        names = self.store.files.find(f"{REMOTE}/checkpoints/step_{step:09d}")
        return self.draw.choice([name for name in names if name.endswith((".json", ".safetensors"))])

    def spare(self, steps, elsewhere):
        """Return the newest of the steps, if the run can do without that copy."""
        return steps[-1] if steps and max([-1, *steps[:-1], *elsewhere]) >= self.floor else None

    def damaged(self, content):
        at = self.draw.randrange(len(content))
        flipped = content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
        return self.draw.choice([flipped, content[:at], content[:at].ljust(len(content), b"\0")])

    def whole_here(self):
        return _last_whole(steps_saved(self.folder), lambda name: (self.folder / name).read_bytes())

    def whole_there(self):
        return _last_whole(
            self.store.steps("soak"), lambda name: self.store.files.cat_file(f"{REMOTE}/{name}")
        )


def _last_whole(steps, read):
    """Return the last two steps whose files have the checksums in their manifest, as it has its own."""
    found = []
    for step in reversed(steps):
        with suppress(OSError, ValueError, KeyError):
            manifest = json.loads(read(f"checkpoints/step_{step:09d}/manifest.json"))
            seal, sums = manifest.pop("manifest_sha256"), manifest["sha256"]
            contents = [json.dumps(manifest, sort_keys=True).encode()]
            contents += [read(f"checkpoints/step_{step:09d}/{name}") for name in sums]
            found += [step] * (
                [hashlib.sha256(one).hexdigest() for one in contents] == [seal, *sums.values()]
            )
        if len(found) == 2:
            break
    return found[::-1]


def soak(faults, seed):
    """Run the soak in the current folder."""
    Path("tmp").mkdir()
    settings = {"ISOTRON_CACHE": str(Path("cache").absolute()), "TMPDIR": str(Path("tmp").absolute())}
    with mock.patch.dict(os.environ, settings, ISOTRON_RETRY_SECONDS="2"), s3_store() as store:
        with fork_server() as command:
            (run := Soak(store, command, faults, seed)).run()
        return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    began, folder = time.monotonic(), tempfile.mkdtemp(prefix="isotron-soak-")
    print(f"Working in {folder}, which stays if the soak fails.")
    os.chdir(folder)
    done = soak(arguments.faults, arguments.seed)
    shutil.rmtree(folder)
    for fault, count in sorted(done.struck.items()):
        print(f"{fault:<24}{count:5}")
    print(
        f"The same bits after {done.struck.total():,} faults, {done.starts:,} starts and {done.floor:,} "
        f"steps, in {(time.monotonic() - began) / 60:.0f} minutes."
    )
