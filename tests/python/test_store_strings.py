"""Stores whose ids are strings."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import rowfeed
import safetensors.numpy
from native import ROOT
from processes import in_child
from rowfeed import FeatureStore, Loader, UnifiedTensor
from tables import assert_same

NAMES = ["doc-7", "", "7", "é数据", "a\0b", "a\0", "x" * 5000, "rows.npy"]
ROWS = np.arange(16, dtype="float32").reshape(8, 2)
STORE = FeatureStore(ROWS, ids=NAMES)


def chunked(names):
    return pa.chunked_array([names[:3], names[3:]]).slice(0)


def categories(names):
    return pa.array(names).dictionary_encode()


@pytest.mark.parametrize(
    "form",
    [
        list,
        lambda names: np.array(names, object),
        pd.Series,
        pd.Index,
        pa.array,
        chunked,
        categories,
    ],
)
def test_strings_come_in_any_form(form):
    store = FeatureStore(ROWS, ids=form(NAMES))
    assert store.ids.tolist() == NAMES
    assert_same(store[form(NAMES[::-1])], ROWS[::-1])


def test_lookups_have_the_shape_of_their_ids():
    assert_same(STORE["7"], ROWS[2])
    assert_same(STORE[[["7"], [""]]], ROWS[[[2], [1]]])
    assert_same(STORE[np.array(["7", "doc-7"])], ROWS[[2, 0]])
    assert_same(STORE[[]], ROWS[:0])
    assert_same(STORE.gather_async(["a\0"]).result(), ROWS[[5]])
    assert STORE.gather(["a", "7"], missing=-1).tolist() == [[-1, -1], [4, 5]]
    assert STORE.contains(["a", "7"]).tolist() == [False, True] and "" in STORE and "a" not in STORE


def test_many_ids_agree_with_a_dict():
    numbers = np.random.default_rng(0).permutation(60_000)
    rows = {f"doc-{number}": row for row, number in enumerate(numbers[:30_000])}
    store = FeatureStore(np.arange(len(rows)), ids=list(rows))
    wanted = [f"doc-{number}" for number in range(60_000)]
    assert store.find(wanted).tolist() == [rows.get(one, -1) for one in wanted]


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda: STORE[["7", "doc-8"]], KeyError, r"ids\[1\] is 'doc-8', which is absent"),
        (lambda: STORE[np.array([7])], TypeError, "ids are strings"),
        (lambda: STORE[["7", 7]], TypeError, r"ids\[1\] is 7"),
        (lambda: STORE[pa.array(["7", None])], TypeError, r"ids\[1\] is null"),
        (lambda: FeatureStore(ROWS[:2], ids=["a", "a"]), ValueError, "a duplicate of"),
        (lambda: FeatureStore(ROWS, ids=["a"]), ValueError, "ids has 1 entries"),
        (lambda: FeatureStore([STORE, FeatureStore(ROWS, ids=range(8))]), TypeError, "strings"),
        (lambda: rowfeed.PartitionedStore({"x": (STORE, [0] * 8)}), TypeError, "strings"),
        (lambda: rowfeed.split_tables({"x": (STORE, [0] * 8)}, "unused"), TypeError, "strings"),
    ],
)
def test_a_mistake_is_named(call, kind, cause):
    with pytest.raises(kind, match=cause):
        call()


def rows_by_name(store):
    return store[NAMES]


@pytest.mark.parametrize("storage", [None, "f16"])
def test_the_ids_go_with_the_store(storage, tmp_path):
    store = FeatureStore(ROWS, ids=NAMES, storage=storage)
    assert_same(in_child(rows_by_name, store, method="forkserver"), ROWS)
    assert_same(pickle.loads(pickle.dumps(store))[NAMES], ROWS)
    store.select([2, 0, 1]).save(tmp_path / "0.safetensors")
    store.select(range(3, 8)).save(tmp_path / "1.safetensors")
    joined = FeatureStore.open(tmp_path)
    assert_same(joined[NAMES], ROWS)
    assert joined.storage == storage
    saved = safetensors.numpy.load_file(tmp_path / "0.safetensors")
    assert (saved["id_text"].tobytes(), saved["id_offsets"].tolist()) == (b"7doc-7", [0, 1, 6, 6])


def test_a_store_of_version_3_opens():
    store = FeatureStore.open(ROOT / "tests/data/store_v3_strings.safetensors")
    assert store.ids.tolist() == ["doc-7", "", "é"]
    assert store[["é", "doc-7"]].tolist() == [[4, 5], [0, 1]]


def test_a_loader_takes_strings_and_a_sampler_numbers_the_rows():
    other = FeatureStore(-ROWS[::-1], ids=NAMES[::-1])
    ((ids, rows),) = Loader({"a": STORE, "b": other}, [["7", "nobody"]], missing=9)
    assert ids == ["7", "nobody"]
    assert rows["a"].tolist() == [[4, 5], [9, 9]] and rows["b"].tolist() == [[-4, -5], [9, 9]]
    for ids, rows in Loader(STORE, rowfeed.GroupSampler(8, batch_size=4)):
        assert_same(rows, UnifiedTensor(STORE)[ids])
    with pytest.raises(KeyError, match="'nobody'"):
        list(Loader(STORE, [["nobody"]]))


def test_an_index_of_such_a_store_gives_row_numbers(tmp_path):
    rowfeed.build_index(STORE, "Flat", tmp_path / "index")
    _, found = rowfeed.Index.open(tmp_path / "index").search(ROWS[3:4], 1)
    assert STORE.ids[found].tolist() == [["é数据"]]
