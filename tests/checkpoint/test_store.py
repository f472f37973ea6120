import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from isotron import InputError, IsotronError
from isotron.checkpoint import Manifest, Store
from isotron.checkpoint.manifest import Checkpoint, DamagedError, current, retained
from isotron.checkpoint.tensors import read_tensors, write_tensors
from tests.support import steps_saved

TENSORS = {"a.weight": torch.arange(12.0).view(4, 3), "a.step": torch.tensor(7.0)}


def save(step, val_loss=None, only_as_best=False, write=None):
    facts = {"tokens_seen": 0, "config": {}, "hardware": "", "cursor": {}, "fingerprints": {}}
    manifest = Manifest(step=step, val_loss=val_loss, only_as_best=only_as_best, **facts)
    return Store(Path()).save(manifest, write or (lambda folder: write_tensors(folder / "model", TENSORS)))


def blank():
    return {name: torch.zeros_like(tensor) for name, tensor in TENSORS.items()}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint_reads_our_files_and_we_read_its():
    write_tensors(Path("ours"), TENSORS)
    dcp.load(loaded := blank(), storage_reader=dcp.HuggingFaceStorageReader("ours"))
    torch.testing.assert_close(loaded, TENSORS)
    dcp.save(TENSORS, storage_writer=dcp.HuggingFaceStorageWriter("theirs", save_distributed=True))
    loaded = blank()
    assert not read_tensors(next(Path("theirs").rglob("*.safetensors")).parent, loaded)
    torch.testing.assert_close(loaded, TENSORS)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_devices_tensors_reach_the_host_a_file_at_a_time(monkeypatch):
    many = {f"w{index}": torch.full((size,), float(index)) for index, size in enumerate([10, 10, 10, 40, 5])}
    with monkeypatch.context() as patched:
        patched.setattr("isotron.checkpoint.tensors._STAGED_BYTES", 100)
        assert len(write_tensors(Path("from the host"), many)) == 1
        patched.setattr(torch.Tensor, "is_cpu", False, raising=False)
        paths = write_tensors(Path("ours"), many, rank=2)
    assert [list(load_file(path)) for path in paths] == [["w0", "w1"], ["w2"], ["w3"], ["w4"]]
    assert paths[1].name == "shard-00003-model-00002-of-00004.safetensors"
    ours, theirs = ({name: torch.empty_like(tensor) for name, tensor in many.items()} for _ in range(2))
    read_tensors(Path("ours"), ours)
    dcp.load(theirs, storage_reader=dcp.HuggingFaceStorageReader("ours"))
    torch.testing.assert_close([ours, theirs], [many, many])


def test_shards_are_joined_and_a_missing_one_is_noticed():
    for row in (0, 2):
        offsets = json.dumps({"a.weight": {"saved_offsets": [row, 0]}})
        save_file(
            {"a.weight": TENSORS["a.weight"][row : row + 2]},
            f"{row}.safetensors",
            {"DCP_SHARDING_INFO": offsets},
        )
    loaded = blank()
    assert read_tensors(Path(), loaded) == {"a.step"}
    assert torch.equal(loaded["a.weight"], TENSORS["a.weight"])
    Path("2.safetensors").unlink()
    with pytest.raises(InputError, match="another shape"):
        read_tensors(Path(), blank())


def test_retention_keeps_the_last_and_the_best_and_nothing_foreign_goes():
    Path("checkpoints/step_notes").mkdir(parents=True)
    for step, loss, only_as_best in [
        (1, 3.0, False),
        (2, 1.0, True),
        (3, None, False),
        (4, 2.0, True),
        (5, 4.0, False),
    ]:
        save(step, loss, only_as_best)
    Store(Path()).prune(keep_last=2, keep_best=1)
    assert steps_saved(".") == [2, 3, 5]
    assert Path("checkpoints/step_notes").exists()


def test_a_failed_save_leaves_the_earlier_checkpoints_alone():
    def full_disk(folder):
        (folder / "half").write_text("x")
        raise OSError(28, "No space left on device")

    save(1)
    with pytest.raises(IsotronError, match="No space left"):
        save(2, write=full_disk)
    assert [path.name for path in Path("checkpoints").iterdir()] == ["step_000000001"]


@pytest.mark.parametrize("damage", ["cut", "no manifest", "bad manifest", "no folder"])
def test_a_damaged_checkpoint_is_passed_over_and_never_deleted(damage, caplog):
    first, second = save(1), save(2)
    {
        "cut": lambda: next(second.rglob("*.safetensors")).write_bytes(b"x"),
        "no manifest": (second / "manifest.json").unlink,
        "bad manifest": lambda: (second / "manifest.json").write_text("{"),
        "no folder": lambda: shutil.rmtree(second / "model"),
    }[damage]()
    assert Store(Path()).latest().folder == first
    assert "step_000000002 is damaged" in caplog.text
    (first / "manifest.json").unlink()
    with pytest.raises(InputError, match="No checkpoint is whole"):
        Store(Path()).latest()
    save(2)
    assert len(list(Path("checkpoints").glob("step_000000002*"))) == 2


def test_a_newer_format_is_refused_and_not_passed_over():
    save(1)
    (save(2) / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade isotron"):
        Store(Path()).latest()


def manifest_of(step, **facts):
    empty = {"tokens_seen": 0, "config": {}, "hardware": "", "cursor": {}, "fingerprints": {}}
    return Manifest(step=step, val_loss=None, only_as_best=False, **empty | facts)


def test_a_changed_byte_in_a_tensor_or_in_the_manifest_is_noticed():
    for folder, pattern, old, new in (
        (save(1), "*.safetensors", torch.tensor(11.0).numpy().tobytes(), bytes(4)),
        (save(2), "manifest.json", b'"tokens_seen": 0', b'"tokens_seen": 1'),
    ):
        path = next(folder.rglob(pattern))
        path.write_bytes(path.read_bytes().replace(old, new))
        with pytest.raises(DamagedError, match="does not match its checksum"):
            Checkpoint.read(folder)


@pytest.mark.parametrize("name", ["../a", "model/../../a", "/a"])
def test_a_manifest_names_no_file_outside_its_folder(name):
    with pytest.raises(DamagedError, match="cannot be read"):
        Manifest.parse(manifest_of(1, files={name: 1}).sealed().encode(), "here")


def test_retention_keeps_what_is_permanent_and_the_last_step_that_is_known_to_be_good():
    manifests = [manifest_of(1, permanent=True), *map(manifest_of, range(2, 6))]
    assert retained(manifests, keep_last=1, keep_best=0, last_good_step=3) == {1, 3, 5}


def test_a_rollback_undoes_the_later_steps_and_not_the_one_that_it_goes_back_to():
    later = manifest_of(5, detours=[{"number": 1, "cursor": {"step": 2}}])
    assert [one.step for one in current([*map(manifest_of, (1, 2, 3)), later])] == [1, 2, 5]
