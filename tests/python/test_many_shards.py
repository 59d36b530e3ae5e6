"""Work as the shards grow in number, counted in calls.

Making a table of ten times the shards is ten times the work. A small gather or slice is no more.
"""

import gc
import subprocess
import sys

import numpy as np
import pytest
import torch
from processes import run_python
from rowfeed import FeatureStore, UnifiedTensor
from tables import before_each_gather

COUNTER = """
#define _GNU_SOURCE
#include <fcntl.h>
#include <unistd.h>
long links_read;
ssize_t readlink(const char *path, char *target, size_t size) {
  ++links_read;
  return readlinkat(AT_FDCWD, path, target, size);
}
"""


def calls_in(work):
    """How many times the work enters or leaves a function, of Python or of C."""
    events = []
    gc.collect()  # or it might run other tests' finalizers
    sys.setprofile(lambda *_: events.append(None))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(events)


@pytest.mark.parametrize("lend", [np.asarray, torch.from_numpy, FeatureStore])
def test_making_and_exporting(lend):
    def calls(count):
        shards = [lend(np.ones((4, 8))) for _ in range(count)]

        def work():
            store = FeatureStore(shards)
            FeatureStore.from_handle(store.export())

        return calls_in(work)

    assert calls(1000) < 11 * calls(100)


def numbered(count):
    """Arrays of 0 to 3 rows, in which each row is its number, and shards that borrow them."""
    lengths = np.arange(count) % 4
    rows = np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1])
    arrays = [part.copy() for part in rows]
    shards = [array if i % 5 == 0 else torch.from_numpy(array) for i, array in enumerate(arrays)]
    return arrays, shards


def of_slices(shards):
    whole = UnifiedTensor(shards)
    return UnifiedTensor([whole.slice(0, 11), whole.slice(11, 11), whole.slice(11, len(whole))])


def with_ids(shards):
    return FeatureStore(shards, ids=-7 * np.arange(sum(map(len, shards))))


def with_id2index(shards):
    rows = np.arange(sum(map(len, shards)))
    return FeatureStore(shards, id2index=np.concatenate([[-1] * 50, rows]))


def of_stores(shards):
    return FeatureStore([FeatureStore(shards[:9]), *shards[9:]])


# What makes a table of the shards, and what gives the id of each row.
TABLES = {
    "tensor": (UnifiedTensor, lambda rows: rows),
    "slices": (of_slices, lambda rows: rows),
    "store": (FeatureStore, lambda rows: rows),
    "stores": (of_stores, lambda rows: rows),
    "ids": (with_ids, lambda rows: -7 * rows),
    "id2index": (with_id2index, lambda rows: rows + 50),
}
GATHERS = {
    "numpy": lambda table, ids: table[ids],
    "torch": lambda table, ids: table[torch.from_numpy(ids)],
    "list": lambda table, ids: table[ids.tolist()],
    "out": lambda table, ids: table.gather(ids[None], np.empty((1, len(ids)), int))[0],
}
each_table = pytest.mark.parametrize(("make", "ids_of"), TABLES.values(), ids=TABLES)


@each_table
def test_a_small_gather_is_no_more_work_from_more_shards(make, ids_of):
    rows = np.array([1, 8, 30, 31])
    ids = ids_of(rows)

    def calls(count):
        table = make(numbered(count)[1])
        for gather in GATHERS.values():  # the first call sets things up
            assert gather(table, ids).tolist() == rows.tolist()
        return calls_in(lambda: [gather(table, ids) for gather in GATHERS.values()])

    assert calls(1000) == calls(100)


def test_a_small_slice_is_no_more_work_from_more_shards():
    def calls(count):
        tensor = UnifiedTensor(numbered(count)[1])
        return calls_in(lambda: tensor.slice(29, 33)[[0, 3]])

    assert calls(1000) == calls(100)


def move(array, shard):
    """Has PyTorch move the shard, and spoils its old memory."""
    if isinstance(shard, torch.Tensor) and len(shard):
        shard.share_memory_()
        array[:] = -1


@each_table
@pytest.mark.parametrize("gather", GATHERS.values(), ids=GATHERS)
def test_a_small_gather_follows_whichever_shard_moves(make, ids_of, gather):
    arrays, shards = numbered(48)
    table = make(shards)
    for array, shard in zip(arrays, shards, strict=True):
        rows = array.copy()
        move(array, shard)
        for row in rows[:, None]:
            assert gather(table, ids_of(row)).tolist() == row.tolist()


def test_a_slice_follows_the_shards_that_move_before_or_after_it_is_made():
    for start in range(12):
        arrays, shards = numbered(12)
        tensor = UnifiedTensor(shards)
        earlier = tensor.slice(start, start + 7).slice(1, 6)
        for array, shard in zip(arrays, shards, strict=True):
            move(array, shard)
            for part in (earlier, tensor.slice(start + 1, start + 6)):
                assert part[range(5)].tolist() == list(range(start + 1, start + 6))


def test_an_output_may_lie_where_a_shard_was_before_it_moved():
    arrays, shards = numbered(100)
    tensor = UnifiedTensor(shards)
    with pytest.raises(ValueError, match="overlaps"):
        tensor.gather([0, 1, 2], arrays[99])
    move(arrays[99], shards[99])
    assert tensor.gather([0, 1, 2], arrays[99]).tolist() == [0, 1, 2]


@pytest.mark.parametrize("view", [lambda shard: shard, lambda shard: shard.numpy()[:]])
def test_an_output_may_not_lie_where_a_shard_has_moved_to(view):
    _, shards = numbered(100)
    shards[99] = shards[99].clone()
    tensor = UnifiedTensor(shards)
    shards[99].share_memory_()
    with pytest.raises(ValueError, match="overlaps"):
        tensor.gather([0, 1, 2], view(shards[99]))


def test_another_thread_may_move_a_shard_during_a_small_gather():
    arrays, shards = numbered(100)
    tensor = UnifiedTensor(shards)
    before_each_gather(tensor, lambda: move(arrays[2], shards[2]))
    assert tensor[np.array([1, 2])].tolist() == [1, 2]


@each_table
def test_a_bad_id_is_named_as_it_is_with_few_shards(make, ids_of):
    table = make(numbered(100)[1])
    for bad in (-1, 150):
        ids = ids_of(np.array([3, bad]))
        with pytest.raises(IndexError, match=rf"ids\[1\] is {ids[1]}"):
            table[ids]


def test_importing_with_descriptors(tmp_path):
    shim = tmp_path / "counter.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim], input=COUNTER, text=True, check=True
    )
    program = """
        import ctypes
        links_read = ctypes.c_long.in_dll(ctypes.CDLL(None), "links_read")
        for count in (20, 200):
            shards = [rowfeed.UnifiedTensor(np.array([i]), copy=True) for i in range(count)]
            tensor = rowfeed.UnifiedTensor(shards)
            handle, descriptors = tensor.export(), tensor.descriptors()[::-1]
            links_read.value = 0
            imported = rowfeed.UnifiedTensor.from_handle(handle, descriptors=descriptors)
            print(links_read.value)
            assert imported[range(count)].tolist() == list(range(count))
    """
    few, many = map(int, run_python(program, env={"LD_PRELOAD": str(shim)}).split())
    assert 0 < many < 11 * few
