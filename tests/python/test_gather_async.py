"""`prefetch`, `gather_async` and `__getitems__`. src/fetch/tests.rs has the queue's bounds."""

import concurrent.futures
import os
import queue

import numpy as np
import pytest
import rowfeed
import torch
from cold import PAGE, bytes_read, folder_on_disk, make_cold, read_by
from processes import in_child
from tables import before_each_gather
from torch.utils.data import DataLoader

TABLE = np.arange(4000 * PAGE // 4, dtype=np.float32).reshape(4000, -1)
IDS = np.arange(0, 4000, 20)


@pytest.fixture
def path():
    with folder_on_disk() as folder:
        np.save(folder / "rows.npy", TABLE)
        make_cold(folder / "rows.npy")
        yield folder / "rows.npy"


@pytest.mark.parametrize("kind", [rowfeed.FeatureStore.open, rowfeed.UnifiedTensor])
def test_a_prefetch_makes_the_gather_warm(path, kind):
    table = kind(path)
    before = bytes_read()
    assert table.prefetch(IDS) is None
    while bytes_read() - before < len(IDS) * 2 * PAGE - 64 * PAGE:  # each row is in two pages
        os.sched_yield()
    rows, read = read_by(lambda: table[IDS])
    np.testing.assert_array_equal(rows, TABLE[IDS])
    assert read <= 64 * PAGE


def test_futures_give_rows_fill_outputs_and_call_back(path):
    store = rowfeed.FeatureStore.open(path, ids=np.arange(4000) + 7)
    out = torch.empty(len(IDS), TABLE.shape[1])
    futures = [store.gather_async(IDS.reshape(2, -1) + 7), store.gather_async(IDS + 7, out)]
    called = queue.SimpleQueue()
    futures[0].add_done_callback(called.put)
    assert not concurrent.futures.wait(futures).not_done
    assert called.get() is futures[0] and futures[1].result() is out
    np.testing.assert_array_equal(futures[0].result(), TABLE[IDS.reshape(2, -1)])
    np.testing.assert_array_equal(out, TABLE[IDS])
    assert store.stats()["disk_hits"] == 2 * len(IDS)


def test_the_ids_are_copied_and_the_future_keeps_its_table():
    ids = np.array([3, 1])
    future = rowfeed.FeatureStore(TABLE[:5] + 1).gather_async(ids)
    ids[:] = 0
    np.testing.assert_array_equal(future.result(), TABLE[[3, 1]] + 1)


def test_bad_arguments_fail_at_once(path):
    store = rowfeed.FeatureStore.open(path)
    for start in (store.prefetch, store.gather_async):
        with pytest.raises(IndexError, match=r"ids\[1\] is 4000"):
            start([0, 4000])
    with pytest.raises(ValueError, match="out has shape"):
        store.gather_async([0], np.empty((2, 2), np.float32))


def test_a_future_is_either_cancelled_with_its_output_untouched_or_complete(path):
    store = rowfeed.FeatureStore.open(path)
    outs = np.full((20, len(IDS), TABLE.shape[1]), -1, np.float32)
    cancelled = [store.gather_async(IDS + i, out).cancel() for i, out in enumerate(outs)]
    for i, out in enumerate(outs):
        assert (out == (-1 if cancelled[i] else TABLE[IDS + i])).all()


def _prefetch_and_gather(store):
    store.prefetch(IDS + 1)
    return store.gather_async(IDS).result()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_have_threads_of_their_own(path, method):
    store = rowfeed.FeatureStore.open(path)
    busy = [store.gather_async(IDS + i) for i in range(10)]
    rows = in_child(_prefetch_and_gather, store, method=method)
    np.testing.assert_array_equal(rows, TABLE[IDS])
    np.testing.assert_array_equal(busy[9].result(), TABLE[IDS + 9])


def test_rows_that_pytorch_can_move_are_never_left_to_another_thread():
    rows = torch.from_numpy(TABLE).clone()
    store = rowfeed.FeatureStore(rows)
    future = store.gather_async(IDS)
    assert type(future) is concurrent.futures.Future and future.done()
    rows.share_memory_()
    np.testing.assert_array_equal(store.gather_async(IDS).result(), future.result())
    np.testing.assert_array_equal(future.result(), TABLE[IDS])


class OneByOne:
    """A table as a `DataLoader` sees it without `__getitems__`."""

    def __init__(self, table):
        self.table = table

    def __getitem__(self, index):
        return self.table[index]


def described(samples):
    return [(type(sample), sample.dtype, sample.shape, sample.tolist()) for sample in samples]


class Doubled(rowfeed.FeatureStore):
    def __getitem__(self, ids):
        return np.asarray(2 * super().__getitem__(ids))


@pytest.mark.parametrize("kind", [rowfeed.FeatureStore, rowfeed.UnifiedTensor, Doubled])
@pytest.mark.parametrize("shape", [(24,), (6, 2, 2)])
@pytest.mark.parametrize("batch", [[3, 0, 3], np.array([5, 1]), torch.tensor([2, 4]), [[0], [1]]])
def test_a_data_loader_gets_the_same_batches_as_row_by_row(kind, shape, batch):
    table = kind(np.arange(24, dtype=np.float16).reshape(shape))
    for collate in (None, described):
        ours, plain = (
            next(iter(DataLoader(rows, batch_sampler=[batch], collate_fn=collate)))
            for rows in (table, OneByOne(table))
        )
        assert ours == plain if collate else described([ours]) == described([plain])


def test_a_data_loaders_batch_is_one_gather():
    store = rowfeed.FeatureStore(TABLE)
    calls = []
    before_each_gather(store, lambda: calls.append(1))
    assert len(list(DataLoader(store, batch_size=1000))) == len(calls) == 4
    with pytest.raises(IndexError, match=r"ids\[1\] is 9223372036854775808"):
        store.__getitems__([-1, 2**63])
