"""Plain pickles of tensors and stores, which hold rows or paths and outlive the process."""

import multiprocessing.reduction
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import rowfeed
import torch
from processes import run_python
from rowfeed import FeatureStore, UnifiedTensor, compat
from tables import assert_same, random_table

TABLE = np.random.default_rng(0).normal(size=(3000, 40)).astype("float32")
ALL = np.arange(3000)


def again(table, protocol=None):
    return pickle.loads(pickle.dumps(table, protocol))


def test_a_checkpoint_loads_after_its_writer_has_ended(tmp_path):
    write = """
        import pickle
        store = rowfeed.FeatureStore(np.eye(3), ids=[7, 8, 9])
        with open(sys.argv[1], "wb") as file:
            pickle.dump(store, file)
    """
    run_python(write, tmp_path / "store.pickle")
    torch.save({"store": pickle.loads((tmp_path / "store.pickle").read_bytes())}, tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt", weights_only=False)["store"][[8]].tolist() == [[0, 1, 0]]


def test_a_pickle_of_the_first_format_loads():
    store = pickle.loads((Path(__file__).parents[1] / "data/store_v1.pickle").read_bytes())
    assert store.storage == "f16" and store[[-5, 10**12]].tolist() == [[2, 3], [0, 1]]


@pytest.mark.parametrize("storage", [None, "int8"])
@pytest.mark.parametrize(
    "options", [{}, {"ids": ALL * -7}, {"id2index": np.array([5, -1, 5, 0], "int32")}]
)
def test_a_store_keeps_its_ids_and_storage(options, storage, tmp_path):
    store = FeatureStore(TABLE, storage=storage, **options)
    store.save(tmp_path / "store.safetensors")
    for source in (store, FeatureStore.open(tmp_path / "store.safetensors")):
        copy = again(source)
        assert (copy.storage, copy.shape) == (storage, TABLE.shape)
        assert_same(copy.ids, store.ids)
        assert_same(copy[store.ids], store[store.ids])


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((0, 3), "int8"), ((4, 0), "bool"), ((5,), "complex128"), ((3001, 1500), "bfloat16")],
)
def test_any_table_comes_back_byte_for_byte(shape, dtype, protocol):
    rows = random_table(shape, dtype)[::-1]
    assert_same(again(UnifiedTensor(rows), protocol)[range(len(rows))], rows)


def test_files_go_by_path_and_other_rows_by_value(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", TABLE)
    file = UnifiedTensor("rows.npy")
    pickled = pickle.dumps(UnifiedTensor([TABLE[:2], file.slice(2, 2990), TABLE[2990:]]))
    assert len(pickled) < 12 * 160 + 1000
    monkeypatch.chdir("/")
    assert_same(pickle.loads(pickled)[ALL], TABLE)


def test_equal_tables_give_equal_pickles(tmp_path):
    np.save(tmp_path / "rows.npy", TABLE)
    makers = [
        lambda: UnifiedTensor(TABLE),
        lambda: UnifiedTensor(TABLE + 1),
        lambda: UnifiedTensor(tmp_path / "rows.npy"),
        lambda: FeatureStore(TABLE, ids=ALL * 3),
        lambda: FeatureStore(TABLE, ids=ALL * 4),
    ]
    pickles = [pickle.dumps(make()) for make in makers]
    assert len(set(pickles)) == len(makers)
    for make, pickled in zip(makers, pickles, strict=True):
        used = make()
        used[np.array([0])], used.export(), used.c_pointer
        assert pickle.dumps(used) == pickle.dumps(again(used)) == pickled
    assert pickle.dumps(UnifiedTensor([TABLE[:7], torch.from_numpy(TABLE[7:])])) == pickles[0]


@pytest.mark.parametrize("change", ["rewritten", "same time", "same time and samples", "deleted"])
def test_a_pickle_of_a_path_never_gives_another_files_rows(change, tmp_path):
    path = tmp_path / "rows.npy"
    np.save(path, TABLE)
    time = 10**9 if change == "same time and samples" else 10**9 + 5 * 10**8
    os.utime(path, ns=(time, time))
    pickled = pickle.dumps(UnifiedTensor(path))
    other = TABLE.copy()
    other[100 if change == "same time and samples" else 0] = 0
    np.save(path if change == "rewritten" else tmp_path / "new.npy", other)
    if change == "deleted":
        path.unlink()
    elif change != "rewritten":
        os.utime(tmp_path / "new.npy", ns=(time, time))
        os.replace(tmp_path / "new.npy", path)
    with pytest.raises(OSError, match=r"rows\.npy") as raised:
        pickle.loads(pickled)
    assert isinstance(raised.value, rowfeed.Error)


def test_a_copy_of_the_file_that_keeps_its_time_will_do(tmp_path):
    path = tmp_path / "rows.npy"
    np.save(path, TABLE)
    os.utime(path, (1.5, 1.5))
    pickled = pickle.dumps(UnifiedTensor(path))
    os.replace(shutil.copy2(path, tmp_path / "copy.npy"), path)
    assert_same(pickle.loads(pickled)[ALL], TABLE)


def test_the_rows_of_a_file_that_has_been_replaced_go_by_value(tmp_path):
    path = tmp_path / "store.safetensors"
    FeatureStore(TABLE).save(path)
    old = FeatureStore.open(path)
    FeatureStore(-TABLE).save(path)
    assert_same(again(UnifiedTensor([path, old]))[range(6000)], np.concatenate([-TABLE, TABLE]))


def test_a_damaged_or_short_pickle_is_refused():
    rebuild, (kind, [head, rows]), _ = FeatureStore(TABLE[:2]).__reduce__()
    for i in range(len(head)):
        flipped = head[:i] + bytes([head[i] ^ 1 << i % 8]) + head[i + 1 :]
        for pieces in ([flipped, rows], [head[:i]], [head, rows[:i]]):
            with pytest.raises(ValueError, match=r"damaged|cut short|not a serialized|version"):
                rebuild(kind, pieces)
    with pytest.raises(ValueError, match="a serialized store, not a tensor"):
        rebuild(UnifiedTensor, [head, rows])


class Labelled(FeatureStore):
    __slots__ = ("unit",)

    def __init__(self, rows, label):
        super().__init__(rows, ids=ALL + 1)
        self.label = label
        self.unit = "mm"


class OwnPickle(UnifiedTensor):
    def __reduce__(self):
        return str, ("its own",)


def test_a_subclass_keeps_its_attributes_and_still_goes_to_workers_by_handle():
    store = Labelled(TABLE, "papers")
    for copy in (again(store), sent(store)):
        assert (type(copy), copy.label, copy.unit, copy.device) == (Labelled, "papers", "mm", None)
        assert_same(copy[ALL + 1], TABLE)
    assert sent(OwnPickle(TABLE)) == "its own"


def test_unpickling_runs_no_constructor(tmp_path, monkeypatch):
    rowfeed.build_index(np.eye(4, dtype="float32"), "Flat", tmp_path / "rows.index")
    originals = [
        UnifiedTensor(TABLE),
        FeatureStore(TABLE),
        compat.Feature(TABLE, with_gpu=False),
        rowfeed.kmeans(np.eye(4), 2),
        rowfeed.Index.open(tmp_path / "rows.index"),
        rowfeed.RangeBook([0, 3]),
        rowfeed.GroupSampler([0, 0]),
        rowfeed.GroupSampler([0, 0]).batches(),
        rowfeed.SequenceSampler([0, 0]),
    ]
    for original in originals:
        monkeypatch.setattr(type(original), "__init__", lambda *_: pytest.fail("it has run"))
    for original in originals:
        assert type(again(original)) is type(original)


def sent(table):
    pickled = multiprocessing.reduction.ForkingPickler.dumps(table)
    assert len(pickled) < 2000
    return pickle.loads(pickled)


def test_datasets_finds_its_cache_for_the_same_file_and_not_for_a_new_one(tmp_path):
    from datasets.fingerprint import Hasher

    def fingerprints():
        table = rowfeed.UnifiedTensor(tmp_path / "rows.npy")
        return Hasher.hash(table), Hasher.hash(rowfeed.Index.open(tmp_path / "rows.index"))

    seen = []
    for rows in np.eye(4, dtype="float32"), -np.eye(4, dtype="float32"):
        np.save(tmp_path / "rows.npy", rows)
        rowfeed.build_index(rows, "Flat", tmp_path / "rows.index")
        assert fingerprints() == fingerprints()
        seen += fingerprints()
    assert len(set(seen)) == 4
