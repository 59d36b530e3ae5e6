"""PyTorch's files, memory maps and raw files, which are read where they lie."""

import argparse
import collections
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from processes import run_python
from rowfeed import FeatureStore, UnifiedTensor
from tables import DTYPES, assert_same, random_table, to_torch

ROWS = random_table((50, 6))


def assert_in_file(store, expected):
    ForkingPickler.dumps(store)
    for table in store, FeatureStore.from_handle(store.export()), pickle.loads(pickle.dumps(store)):
        assert_same(np.asarray(table), expected)
        assert (table.stats()["file_bytes"], table.stats()["shared_bytes"]) == (expected.nbytes, 0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_saved_tensor_of_each_dtype(dtype, tmp_path):
    rows = random_table((9, 2, 3), dtype)
    torch.save(to_torch(rows), tmp_path / "t.pt")
    assert_in_file(FeatureStore.open(tmp_path / "t.pt"), rows)


def test_the_tensors_of_a_checkpoint_go_by_their_keys(tmp_path):
    whole = torch.arange(300.0).view(50, 6)
    module = torch.nn.Embedding.from_pretrained(whole)
    saved = {
        "model": module.state_dict(),
        "parameter": module.weight,
        "columns": whole[3::2, 1:4],
        "list": [collections.OrderedDict(id=torch.arange(50) * 3)],
        "turned": whole.T,
        "repeated": whole[0].expand(4, 6),
        "conjugate": (whole * 1j).conj(),
        "none": whole[:0],
        "epoch": 3,
        "loss": torch.tensor(0.5),
    }
    path = tmp_path / "checkpoint.bin"
    torch.save(saved, path)
    assert_in_file(FeatureStore.open(path, name="model.weight", ids="list.0.id"), whole.numpy())
    assert_in_file(FeatureStore.open(path, name="columns"), saved["columns"].numpy())
    for name in "parameter", "turned", "repeated", "conjugate", "none":
        assert_same(np.asarray(UnifiedTensor(path, name=name)), saved[name].resolve_conj().numpy())
    with pytest.raises(ValueError, match=r"'model.weight' \(float32 \[50, 6\]\).*the name of one"):
        UnifiedTensor(path)
    torch.save({"x": whole, "id": torch.arange(50) + 7, "loss": torch.tensor(1)}, path)
    assert_same(FeatureStore(path, ids="id")[8], whole[1].numpy())


def test_pytorch_is_not_imported_and_nothing_else_is(tmp_path):
    torch.save(torch.ones(3), tmp_path / "t.pt")
    code = "print(rowfeed.UnifiedTensor(sys.argv[1])[2], {'torch', 'pyarrow'} & set(sys.modules))"
    assert run_python(code, tmp_path / "t.pt") == "1.0 set()"
    for other, needed in (argparse.Namespace(), "Namespace"), (torch.eye(2).to_sparse(), "sparse"):
        torch.save({"x": torch.ones(3), "other": other}, tmp_path / "t.pt")
        with pytest.raises(ValueError, match=rf"t\.pt: .* needs .*({needed}|layout).*never loaded"):
            UnifiedTensor(tmp_path / "t.pt", name="x")


def test_a_damaged_pytorch_file_is_named(tmp_path):
    path = tmp_path / "t.pt"
    torch.save({"x": torch.zeros(4, 2)}, path)
    whole = path.read_bytes()
    refused = 0
    for at in range(0, len(whole), 3):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            try:
                assert UnifiedTensor(path).shape == (4, 2) and len(damaged) == len(whole)
            except ValueError as error:
                assert "t.pt" in str(error)
                refused += 1
    assert refused > len(whole) // 3


@pytest.mark.parametrize(
    "view", [np.asarray, lambda m: m, lambda m: m[7::3, 2:5], lambda m: m[:, 1]]
)
def test_a_read_only_memmap_is_its_file(view, tmp_path):
    np.save(tmp_path / "t.npy", ROWS)
    (tmp_path / "raw").write_bytes(bytes(5000) + ROWS.tobytes() + b"end")
    raw = np.memmap(tmp_path / "raw", "float32", "r", 5000, ROWS.shape)
    for mapped in np.load(tmp_path / "t.npy", mmap_mode="r"), raw:
        assert_in_file(FeatureStore(view(mapped)), view(ROWS))


def test_any_other_memmap_is_borrowed_and_keeps_its_own_rows(tmp_path):
    np.save(tmp_path / "t.npy", ROWS)
    private = np.load(tmp_path / "t.npy", mmap_mode="c")
    private[0] = 1
    private.flags.writeable = False
    replaced = np.load(tmp_path / "t.npy", mmap_mode="r")
    tables = [(FeatureStore(rows), rows) for rows in (private, replaced[::-1])]
    np.save(tmp_path / "new.npy", -ROWS)
    (tmp_path / "new.npy").rename(tmp_path / "t.npy")
    for store, expected in [*tables, (FeatureStore(replaced), ROWS)]:
        assert_same(np.asarray(store), np.array(expected))
        assert store.stats()["borrowed_bytes"] == ROWS.nbytes


def test_a_raw_file_is_counted_by_its_size(tmp_path):
    path = tmp_path / "dump"
    path.write_bytes(b"head:" + ROWS.tobytes())
    assert_in_file(FeatureStore(UnifiedTensor.open_raw(path, "float32", 6, offset=5)), ROWS)
    assert UnifiedTensor.open_raw(path, torch.bfloat16, (2, 3), 5).shape == (100, 2, 3)
    assert UnifiedTensor.open_raw(path, "uint8", ()).shape == (1205,)
    np.save(tmp_path / "t.npy", np.zeros((4, 32), "float32"))
    refusals = [
        ((path, "float32", 6), "dump: its 1205 bytes .* 5 are left over"),
        ((path, "float32", 6, 9999), "offset is 9999, but the file has 1205 bytes"),
        ((path, "float32", 6, -1), "offset is -1"),
        ((path, "float32", 0), "a row has no bytes"),
        ((path, ">f4", 6, 5), "byte order"),
        ((tmp_path / "t.npy", "float32", 32), "header would be taken for rows"),
    ]
    for arguments, cause in refusals:
        with pytest.raises(ValueError, match=cause):
            UnifiedTensor.open_raw(*arguments)


def test_an_id_array_beside_the_rows(tmp_path):
    np.savez(tmp_path / "t.npz", embedding=ROWS, id=np.arange(50, dtype="uint8")[::-1])
    assert_same(FeatureStore(tmp_path / "t.npz", ids="id")[49], ROWS[0])
