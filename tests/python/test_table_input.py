"""Arrays, ids and outputs in the forms in which people hold them."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import rowfeed
import torch
from processes import run_python
from rowfeed import FeatureStore, TensorBuilder, UnifiedTensor
from tables import assert_same

ROWS = np.random.default_rng(0).normal(size=(64, 8)).astype("float32")
IDS = np.arange(64)[::-1].copy()
INTEGERS = ["int8", "uint8", "int16", "uint16", "uint32", "uint64"]

TAKE_ROWS = {
    "store": FeatureStore,
    "tensor": UnifiedTensor,
    "a shard": lambda rows: FeatureStore([ROWS, rows]),
    "builder": lambda rows: TensorBuilder(ROWS.shape, "float32").write(0, rows),
    "kmeans": lambda rows: rowfeed.kmeans(rows, 2),
}
MEAN_MORE = {
    "masked values": np.ma.masked_greater(ROWS, 2),
    "requires grad.*detach": torch.nn.Embedding(64, 8).weight,
    "row 0 of .* has the label 63": pd.DataFrame(ROWS, index=IDS),
    "not a dense tensor": torch.from_numpy(ROWS).to_sparse(),
}


# No gradient could flow through k-means, so it takes a tensor that requires one.
REFUSED = [(m, t) for m in MEAN_MORE for t in TAKE_ROWS if not (t == "kmeans" and "grad" in m)]


@pytest.mark.parametrize(("message", "take"), REFUSED)
def test_rows_that_mean_more_than_their_bytes_are_refused(message, take):
    with pytest.raises(rowfeed.Error, match=message):
        TAKE_ROWS[take](MEAN_MORE[message])


@pytest.mark.filterwarnings("ignore:.*prototype")
def test_a_tensor_subclass_with_values_of_its_own_is_refused():
    rows = torch.from_numpy(ROWS)
    with pytest.raises(TypeError, match="rows is a MaskedTensor"):
        FeatureStore(torch.masked.masked_tensor(rows, rows > 0))


def test_the_same_kinds_are_read_where_they_mean_no_more():
    frame = pd.DataFrame(ROWS, index=IDS)
    words = pd.DataFrame(ROWS, index=[f"word {i}" for i in IDS])
    for rows in (np.ma.masked_greater(ROWS, 99), frame.reset_index(drop=True), words):
        assert_same(FeatureStore(rows)[IDS], ROWS[IDS])
    assert_same(FeatureStore(frame, ids=frame.index)[pd.Series(IDS, index=IDS)], ROWS)
    with torch.no_grad():
        assert_same(FeatureStore(torch.nn.Parameter(torch.from_numpy(ROWS)))[IDS], ROWS[IDS])


@pytest.mark.filterwarnings("ignore:Exporting an unversioned DLPack")
def test_ids_maps_and_outputs_that_mean_more_are_refused():
    store, masked = FeatureStore(ROWS), np.ma.masked_equal(IDS, 5)
    for call, message in [
        (lambda: store[masked], "ids has 1 masked values"),
        (lambda: store[[masked, masked]], "ids has 1 masked values"),
        (lambda: store[pa.array([1, None])], "ids cannot be read"),
        (lambda: store.gather(IDS, np.ma.masked_all(ROWS.shape, "float32")), "out has 512 masked"),
        (lambda: FeatureStore(ROWS, ids=masked), "ids has 1 masked values"),
        (lambda: FeatureStore(ROWS, id2index=pd.Series(IDS, index=IDS)), "id2index has the label"),
        (
            lambda: FeatureStore(ROWS, hotness=pd.Series(IDS).value_counts()),
            "hotness has the label",
        ),
    ]:
        with pytest.raises(rowfeed.Error, match=message):
            call()


def test_ids_with_a_sign_bit_are_read_with_it():
    store = FeatureStore(np.arange(2), ids=[3, -3])
    assert store[torch._neg_view(torch.tensor([3]))].tolist() == [1]


@pytest.mark.parametrize("first", ["array", "torch", "path", "tensor", "store", "list"])
def test_a_list_is_a_list_of_shards_everywhere(first, tmp_path):
    np.save(path := tmp_path / "part0.npy", ROWS[:40])
    shard = {
        "array": ROWS[:40],
        "torch": torch.from_numpy(ROWS[:40]),
        "path": path,
        "tensor": UnifiedTensor(path),
        "store": FeatureStore(path),
        "list": [ROWS[:20], ROWS[20:40]],
    }[first]
    shards = [shard, ROWS[40:]]
    builder = TensorBuilder(ROWS.shape, "float32")
    builder.write(0, shards)
    for table in (FeatureStore(shards), UnifiedTensor(shards), builder.finish()):
        assert_same(table[IDS], ROWS[IDS])
    assert_same(rowfeed.kmeans(shards, 4).centroids, rowfeed.kmeans(ROWS, 4).centroids)


def test_a_list_of_numbers_is_one_array():
    assert FeatureStore([[1, 2], [3, 4]])[[1]].tolist() == [[3, 4]]
    assert FeatureStore([np.float32(1), np.float32(2)]).shape == (2,)


def test_ids_and_id_maps_may_be_paths_tables_or_shards(tmp_path):
    np.save(tmp_path / "ids.npy", IDS)
    np.save(tmp_path / "column.npy", IDS[:, None].astype("uint32"))
    whole = [tmp_path / "ids.npy", str(tmp_path / "ids.npy"), UnifiedTensor(IDS), FeatureStore(IDS)]
    for ids in whole:
        assert_same(FeatureStore(ROWS)[ids], ROWS[IDS])
    shards = [IDS[:9].astype("uint64"), torch.from_numpy(IDS[9:])]
    for ids in (*whole, tmp_path / "column.npy", shards):
        assert_same(FeatureStore(ROWS, ids=ids)[IDS], ROWS)
        assert_same(FeatureStore(ROWS, id2index=ids)[IDS], ROWS)
    with pytest.raises(FileNotFoundError, match=r"ids, taken as a path: .*doc-7"):
        FeatureStore(ROWS)["doc-7"]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_ids_and_id_maps_of_any_integer_dtype(dtype):
    for ids in (IDS.astype(dtype), torch.from_numpy(IDS.astype(dtype))):
        assert_same(FeatureStore(ROWS)[ids], ROWS[IDS])
        assert_same(FeatureStore(ROWS, ids=ids)[IDS], ROWS)
        assert_same(FeatureStore(ROWS, id2index=ids)[IDS], ROWS)


def test_large_ids_keep_every_digit_and_none_wraps_around():
    store = FeatureStore(np.arange(2), ids=[2**62 + 1, -1])
    assert store[[np.uint64(2**62 + 1), np.int64(-1)]].tolist() == [0, 1]
    with pytest.raises(IndexError, match=f"is {2**64 - 1}, which does not fit int64"):
        store[np.array([2**64 - 1], "uint64")]


@pytest.mark.parametrize("options", [{}, {"ids": IDS}, {"id2index": IDS}])
def test_a_bad_id_in_a_batch_is_named_by_its_place(options):
    batch = np.zeros((8, 5, 3), "int64")
    batch[6, 2, 1] = 99
    store = FeatureStore(ROWS, **options)
    for ids, named in [
        (batch, "ids[6, 2, 1] is 99"),
        (batch.T, "ids[1, 2, 6] is 99"),
        ([[0, 0], [2**63, 0]], f"ids[1, 0] is {2**63}"),
    ]:
        with pytest.raises(IndexError, match=re.escape(named)):
            store[ids]


def test_an_output_in_a_read_only_mapping_is_refused_and_the_process_lives(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(4, "float32"))
    program = """
        import pyarrow as pa, torch
        mapped = np.load(sys.argv[1], mmap_mode="r")
        arrow = pa.Array.from_buffers(pa.float32(), 4, [None, pa.py_buffer(mapped)])
        for out in (arrow, torch.from_dlpack(mapped)):
            try:
                rowfeed.UnifiedTensor(np.ones(4, "float32")).gather(range(4), out=out)
            except rowfeed.Error as error:
                print(error)
    """
    printed = run_python(program, tmp_path / "a.npy")
    assert re.fullmatch("out is read-only.*\nout is in read-only memory", printed)


class Producer:
    """An array of some other library."""

    def __init__(self, export, array):
        self.__dlpack__, self.__dlpack_device__ = export, array.__dlpack_device__


def test_an_output_that_is_handed_over_as_a_copy_is_refused():
    out = np.zeros((1, 8), "float32")
    copying = Producer(lambda **options: out.__dlpack__(max_version=(1, 0), copy=True), out)
    with pytest.raises(ValueError, match="hands over a copy"):
        FeatureStore(ROWS).gather([3], copying)


def test_a_producer_from_before_versioned_dlpack_will_do():
    def old(array):
        return Producer(lambda stream=None: array.__dlpack__(), array)

    out = np.zeros_like(ROWS)
    FeatureStore([old(ROWS[:9]), old(ROWS[9:])]).gather(old(IDS), old(out))
    assert_same(out, ROWS[IDS])
