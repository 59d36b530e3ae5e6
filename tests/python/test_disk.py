"""Lookups in files that are not in memory: what they read, and the cache of `host_bytes`."""

import resource
import threading

import numpy as np
import pytest
import rowfeed
import torch.distributed as dist
from cold import PAGE, bytes_read, folder_on_disk, make_cold, read_by
from partitions import LOOPBACK
from processes import in_child
from ranks import on_ranks
from rowfeed import FeatureStore, UnifiedTensor

ROWS = 1 << 16
TABLE = np.random.default_rng(0).random((ROWS, 250), "float32")
IDS = np.random.default_rng(1).integers(ROWS, size=600)
HOTNESS = np.random.default_rng(2).permutation(ROWS)
ROW_BYTES = TABLE[0].nbytes
SPREAD = 200  # between the ids of a store whose id2index is about as large as its rows


@pytest.fixture(scope="module")
def folder():
    with folder_on_disk() as path:
        np.save(path / "table.npy", TABLE)
        FeatureStore(TABLE, storage="int8").save(path / "int8.safetensors")
        FeatureStore(TABLE, ids=np.arange(ROWS)).save(path / "ids.safetensors")
        id2index = np.full(ROWS * SPREAD, -1, "int32")
        id2index[::SPREAD] = np.arange(ROWS)
        FeatureStore(TABLE, id2index=id2index).save(path / "id2index.safetensors")
        (path / "shards").mkdir()
        for i, shard in enumerate(np.split(TABLE, 16)):
            np.save(path / f"shards/part{i}.npy", shard)
        # The library's own code comes from the disk too, the first time that it runs.
        for name in ["table.npy", "int8.safetensors"]:
            FeatureStore.open(path / name)[np.arange(ROWS)]
        yield path


def opened_cold(path, **options):
    store = FeatureStore.open(path, **options)
    make_cold(*(path.iterdir() if path.is_dir() else [path]))
    return store


def pages_at_most(ids, row_bytes):
    """The bytes of the pages that hold those rows, if they lie anywhere in a file."""
    return len(set(ids.tolist())) * (PAGE + row_bytes)


def major_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


@pytest.mark.parametrize("name", ["table.npy", "int8.safetensors", "ids.safetensors", "shards"])
def test_a_cold_gather_reads_just_its_pages(folder, name):
    store = opened_cold(folder / name)
    rows, read = read_by(lambda: store[IDS])
    assert np.abs(rows - TABLE[IDS]).max() <= (1 / 250 if store.storage else 0)
    assert len(IDS) * PAGE / 2 < read < 1.3 * pages_at_most(IDS, store.stats()["file_bytes"] / ROWS)
    assert store.stats()["disk_hits"] == len(IDS)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_so_does_a_workers(folder, method):
    store = opened_cold(folder / "table.npy")
    rows, read = in_child(gather_and_count, store, method=method)
    assert np.array_equal(rows, TABLE[IDS])
    assert len(IDS) * PAGE / 2 < read < 1.3 * pages_at_most(IDS, ROW_BYTES)


def gather_and_count(store):
    FeatureStore(TABLE[:9])[np.arange(9)]
    return read_by(lambda: store[IDS])


def test_so_does_one_that_follows_many_warm_ones(folder):
    store = opened_cold(folder / "table.npy")
    for _ in range(100):
        store[[0]]
    rows, read = read_by(lambda: store[IDS])
    assert np.array_equal(rows, TABLE[IDS])
    assert read < 1.3 * pages_at_most(IDS, ROW_BYTES)


def test_a_saved_id2index_is_read_by_pages_too(folder):
    store = opened_cold(folder / "id2index.safetensors")
    rows, read = read_by(lambda: store[IDS * SPREAD])
    assert np.array_equal(rows, TABLE[IDS])
    assert read < 1.3 * (pages_at_most(IDS, ROW_BYTES) + pages_at_most(IDS, 4))


def test_single_wide_rows_are_soon_read_whole_again_after_many_warm_gathers(folder):
    images = TABLE.reshape(128, -1)
    np.save(folder / "images.npy", images)
    store = opened_cold(folder / "images.npy")
    for _ in range(100):
        store[[0]]
    before = major_faults()
    assert all(np.array_equal(store[[i]][0], images[i]) for i in range(128))
    assert major_faults() - before < images.nbytes / PAGE / 4


def test_a_cold_gather_starts_its_reads_before_it_waits(folder):
    """A read that only starts at its page fault is a major fault. Few others are still on."""
    store = opened_cold(folder / "table.npy")
    ids = np.random.default_rng(3).integers(ROWS, size=4000)
    before = major_faults()
    assert np.array_equal(store[ids], TABLE[ids])
    assert major_faults() - before < len(ids) / 4


def test_a_scan_reads_ahead_while_the_same_table_serves_gathers(folder):
    store = opened_cold(folder / "table.npy")
    store[IDS]
    found = []
    gathers = threading.Thread(target=lambda: found.extend(store[IDS + 1] for _ in range(20)))
    before = major_faults()
    gathers.start()
    store.save(folder / "copy.npy")
    gathers.join()
    assert major_faults() - before < TABLE.nbytes / PAGE / 8
    assert np.array_equal(np.load(folder / "copy.npy"), TABLE)
    assert len(found) == 20
    assert all(np.array_equal(rows, TABLE[IDS + 1]) for rows in found)


def test_a_table_of_the_most_files_is_read_by_pages_too(folder):
    """All the names lead to one file, of which each shard is a mapping of its own."""
    np.save(folder / "small.npy", TABLE[:600])
    table = UnifiedTensor([folder / "small.npy"] * 32_768)
    make_cold(folder / "small.npy")
    ids = np.arange(20) * 30 + 600 * np.arange(32_748, 32_768)
    rows, read = read_by(lambda: table[ids])
    assert np.array_equal(rows, TABLE[:600:30])
    assert read < 1.3 * pages_at_most(ids, ROW_BYTES)


@pytest.mark.parametrize("hotness", [None, HOTNESS], ids=["first", "hottest"])
@pytest.mark.parametrize("name", ["table.npy", "shards"])
def test_host_bytes_holds_the_hottest_rows_and_counts_each_tier(folder, name, hotness):
    count = ROWS // 3
    cached = np.arange(count) if hotness is None else np.argsort(-hotness)[:count]
    store = FeatureStore.open(folder / name, host_bytes=count * ROW_BYTES + 5, hotness=hotness)
    assert np.array_equal(store[IDS], TABLE[IDS])
    hits = np.isin(IDS, cached).sum()
    expected = {
        "cache_bytes": count * ROW_BYTES,
        "cache_hits": hits,
        "disk_hits": len(IDS) - hits,
        "host_hits": len(IDS),
    }
    assert {field: store.stats()[field] for field in expected} == expected


def test_a_worker_shares_the_cache_and_reads_none_of_its_rows_from_the_disk(folder):
    hotness = np.isin(np.arange(ROWS), IDS).astype("int8")
    path = folder / "table.npy"
    store = FeatureStore.open(path, host_bytes=len(IDS) * ROW_BYTES, hotness=hotness)
    imported = FeatureStore.from_handle(store.export())
    del store
    make_cold(path)
    rows, read = in_child(gather_and_count, imported, method="spawn")
    assert np.array_equal(rows, TABLE[IDS])
    assert read < len(IDS) * PAGE / 8


@pytest.mark.parametrize("mapped", [False, True], ids=["server", "mapped"])
def test_another_ranks_lookup_goes_through_the_cache_and_reads_just_its_pages(folder, mapped):
    def work(comm):
        """Rank 1 owns every row."""
        store = FeatureStore(TABLE[:0], ids=IDS[:0])
        if comm.rank == 1:
            store = FeatureStore.open(folder / "ids.safetensors", host_bytes=TABLE.nbytes // 2)
        tables = {"x": (store, rowfeed.RangeBook([0, 0, ROWS]))}
        parts = rowfeed.PartitionedStore(tables, comm, listen=LOOPBACK, map_same_host=mapped)
        # The code's own pages may have to be read too, so it runs once first, on cached rows.
        parts.fetch("x", IDS // 2).result()
        dist.barrier()
        make_cold(folder / "ids.safetensors")
        before = bytes_read()
        dist.barrier()
        if comm.rank == 0:
            assert np.array_equal(parts.fetch("x", IDS).result(), TABLE[IDS])
        dist.barrier()
        return bytes_read() - before

    uncached = IDS[IDS >= ROWS // 2]
    read = sum(on_ranks(2, work))
    assert len(uncached) * PAGE / 2 < read < 1.3 * pages_at_most(uncached, ROW_BYTES)


def test_the_cache_holds_compressed_rows_as_they_are_stored(folder):
    plain = FeatureStore.open(folder / "int8.safetensors")
    store = FeatureStore.open(folder / "int8.safetensors", host_bytes=254_000, hotness=HOTNESS)
    assert np.array_equal(store[np.arange(ROWS)], plain[np.arange(ROWS)])
    assert store.stats()["cache_hits"] == 1000


def test_the_cache_spends_nothing_on_rows_that_are_in_memory_already(folder):
    store = FeatureStore([TABLE[:100], folder / "table.npy"], host_bytes=50 * ROW_BYTES)
    assert np.array_equal(store[np.arange(200)], np.concatenate([TABLE[:100]] * 2))
    assert (store.stats()["cache_hits"], store.stats()["disk_hits"]) == (50, 50)
    assert FeatureStore(TABLE, host_bytes=1 << 40).stats()["cache_bytes"] == 0


def test_host_bytes_that_cannot_be_kept_is_refused(folder):
    np.save(folder / "columns.npy", np.asfortranarray(TABLE[:50]))
    with pytest.raises(ValueError, match="Fortran order"):
        FeatureStore.open(folder / "columns.npy", host_bytes=5000)
    with pytest.raises(rowfeed.Error, match="host_bytes is -1"):
        FeatureStore.open(folder / "table.npy", host_bytes=-1)
