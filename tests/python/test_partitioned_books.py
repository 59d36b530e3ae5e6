"""Books of sparse 64-bit ids, who owns an id, tuple names, and the handles for extensions."""

import ctypes
import json
import multiprocessing
import pickle

import numpy as np
import pytest
import rowfeed
import torch
from commands import report
from partitions import CITES, LOOPBACK
from ranks import on_ranks
from rowfeed import Book, FeatureStore, HashBook, PartitionedStore, RangeBook

LIMITS = np.iinfo(np.int64)
_random = np.random.default_rng(0)
IDS = np.append(_random.integers(LIMITS.min, LIMITS.max, 297), [LIMITS.min, LIMITS.max, 0])
ROWS = _random.normal(size=(len(IDS), 5)).astype(np.float32)
LISTED = _random.integers(4, size=len(IDS))
WANTED = _random.integers(len(IDS), size=(50, 2))


def hashed(ids, partitions):
    """The formula that the manual gives."""
    x = np.asarray(ids).astype(np.uint64)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return ((x ^ x >> 31) % partitions).astype(np.int64)


def books(partitions):
    """Each kind of book, with the owner of each of `IDS`."""
    listed = LISTED % partitions
    return {
        "hash": (HashBook(partitions), hashed(IDS, partitions)),
        "list": (Book(listed[::-1], ids=IDS[::-1]), listed),
    }


def test_every_kind_of_book_tells_its_owners_and_pickles():
    cases = [
        (Book([2, -7, 0]), [0, 1, 2, 3, -1], [2, -1, 0, -1, -1], 3),
        (RangeBook([2, 4, 9]), [1, 2, 4, 9], [-1, 0, 1, -1], 2),
        (Book([1, -1, 300], ids=[-5, 6, 1 << 62]), [1 << 62, -5, 6, 0], [300, 1, -1, -1], 301),
        (HashBook(7), IDS, hashed(IDS, 7), 7),
    ]
    for book, ids, owners, partitions in cases:
        for one in book, pickle.loads(pickle.dumps(book)):
            np.testing.assert_array_equal(one.owner(ids), np.array(owners), strict=True)
            assert one.partitions == partitions
            assert repr(one) == repr(book)
    found = HashBook(7).owner(torch.from_numpy(IDS[WANTED]))
    assert torch.equal(found, torch.from_numpy(hashed(IDS[WANTED], 7)))


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: HashBook(0), ValueError, "partitions is 0"),
        (lambda: HashBook(2.5), TypeError, "partitions"),
        (lambda: Book([0], ids=[4, 5]), ValueError, "2 ids, but 1 owners"),
        (lambda: Book([0, 1], ids=[4, 4]), ValueError, "duplicate"),
        (lambda: Book([0], ids=np.array([0.5])), TypeError, "ids"),
        (lambda: HashBook(2).owner(np.array([1 << 63], np.uint64)), IndexError, "fit int64"),
        (lambda: PartitionedStore({"x": (FeatureStore(ROWS), HashBook(2))}), ValueError, "id map"),
    ],
)
def test_bad_books_are_refused(make, kind, message):
    with pytest.raises(kind, match=message):
        make()


def read_in_worker(parts, results):
    results.put({name: (parts[name, IDS], parts.owner(name, IDS)) for name in parts.names})


def look_up(comm):
    tables = {}
    for name, (book, _) in books(3).items():
        mine = book.owner(IDS) == comm.rank
        tables[name] = FeatureStore(ROWS[mine], ids=IDS[mine]), book
    parts = PartitionedStore(tables, comm, listen=LOOPBACK, map_same_host=comm.rank != 2)
    assert (parts.shape("hash"), parts.shape("list")) == ((-1, 5), (len(IDS), 5))
    for name, (_, owners) in books(3).items():
        np.testing.assert_array_equal(parts.owner(name, IDS[WANTED]), owners[WANTED])
        np.testing.assert_array_equal(parts.exchange({name: IDS[WANTED]})[name], ROWS[WANTED])
        np.testing.assert_array_equal(parts[name, IDS[WANTED]], ROWS[WANTED])
        filled = parts.exchange({name: [1, 2, 3, IDS[0]]}, missing=9)[name]
        np.testing.assert_array_equal(filled, [*np.full((3, 5), 9), ROWS[0]])
    with pytest.raises(
        IndexError, match="is 1, but the book covers only the 300 ids that it lists"
    ):
        parts.exchange({"list": [1]})
    with pytest.raises(IndexError, match="does not hold it"):
        parts.exchange({"hash": [1]})
    in_worker = PartitionedStore.from_handle(parts.export())
    for name, (_, owners) in books(3).items():
        np.testing.assert_array_equal(in_worker[name, IDS], ROWS)
        np.testing.assert_array_equal(in_worker.owner(name, IDS), owners)
    parts.exchange({})


def test_sparse_ids_reach_every_rank_and_its_handles():
    on_ranks(3, look_up)


def split(path, **options):
    table = FeatureStore(ROWS, ids=IDS)
    rowfeed.split_tables({n: (table, book) for n, (book, _) in books(4).items()}, path, **options)


def open_split(comm, path):
    parts = PartitionedStore.open(path, comm, map_same_host=False)
    for name, (_, owners) in books(4).items():
        np.testing.assert_array_equal(parts.exchange({name: IDS})[name], ROWS)
        # Three ranks hold the partitions 0, 1, and 2 with 3.
        expected = np.minimum(owners, 2) if comm.world_size == 3 else owners
        np.testing.assert_array_equal(parts.owner(name, IDS), expected)
        mine = expected == parts.partition
        np.testing.assert_array_equal(parts.local(name, IDS[mine]), ROWS[mine])


@pytest.mark.parametrize("ranks", [3, 5])
def test_a_split_of_sparse_ids_opens_on_other_numbers_of_ranks(tmp_path, ranks):
    scores = np.arange(len(IDS))
    split(tmp_path, hotness={"hash": scores, "list": scores}, cache_rows=20)
    on_ranks(ranks, open_split, tmp_path)


def test_a_joined_split_reaches_a_spawned_worker(tmp_path):
    split(tmp_path)
    context = multiprocessing.get_context("spawn")
    results = context.Queue()
    worker = context.Process(target=read_in_worker, args=(PartitionedStore.open(tmp_path), results))
    worker.start()
    found = results.get(timeout=60)
    worker.join()
    assert found.keys() == {"hash", "list"}
    for rows, owners in found.values():
        np.testing.assert_array_equal(rows, ROWS)
        assert not owners.any()


@pytest.mark.parametrize("in_shards", [False, True])
def test_the_hotness_of_sparse_ids_goes_by_row(tmp_path, in_shards):
    scores = np.arange(len(IDS)) // 2
    given = np.split(scores, 2) if in_shards else scores
    split(tmp_path, hotness={"hash": given, "list": given}, cache_rows=9)
    for position, (_, owners) in enumerate(books(4).values()):
        hottest = [row for row in np.lexsort((IDS, -scores)) if owners[row] != 1][:9]
        held = FeatureStore.open(tmp_path / f"part-1/table-{position}.safetensors").ids
        assert held.tolist() == [*np.sort(IDS[owners == 1]), *IDS[hottest]]


def test_a_row_that_a_sparse_book_does_not_list_is_not_dropped_silently(tmp_path):
    tables = {"x": (FeatureStore(ROWS, ids=IDS), Book(LISTED[:-1], ids=IDS[:-1]))}
    with pytest.raises(ValueError, match="row 299 has id 0, but the book covers only the 299"):
        rowfeed.split_tables(tables, tmp_path / "split")


@pytest.mark.parametrize("kind", ["hash", "list"])
def test_the_command_splits_sparse_ids(tmp_path, kind):
    for name, values in {"rows": ROWS, "ids": IDS, "owners": LISTED}.items():
        np.save(tmp_path / name, values)
    ids = tmp_path / "ids.npy"
    flags = {
        "hash": ["--partitions", 4, "--hash"],
        "list": ["--book", tmp_path / "owners.npy", "--book-ids", ids],
    }
    done = report(
        "partition", tmp_path / "rows.npy", "--ids", ids, *flags[kind], "-o", tmp_path / "s"
    )
    owners = books(4)[kind][1]
    assert done["owned_rows"] == np.bincount(owners).tolist()
    parts = PartitionedStore.open(tmp_path / "s", partition=2)
    np.testing.assert_array_equal(parts.owner("rows", IDS), owners)
    np.testing.assert_array_equal(parts.local("rows", IDS[owners == 2]), ROWS[owners == 2])


@pytest.mark.parametrize("name", [CITES, ("auteur", "écrit 📄\x7f", 'a "b",c')])
def test_an_extension_reads_a_tuple_name_in_any_spelling(name):
    book = HashBook(1)
    parts = PartitionedStore({name: (FeatureStore(ROWS, ids=IDS), book)})
    assert parts.names == (name,)
    library = ctypes.CDLL(rowfeed.get_library())
    spellings = [{}, {"separators": (",", ":")}, {"indent": 2, "ensure_ascii": False}]
    for options in spellings:
        found = ctypes.c_void_p()
        spelt = json.dumps(name, **options).encode()
        handle = ctypes.c_void_p(parts.c_pointer)
        assert library.rowfeed_partitioned_get_book(handle, spelt, ctypes.byref(found)) == 0
        library.rowfeed_book_free(found)
    info = (ctypes.c_int64 * 3)(24)
    assert library.rowfeed_book_get_info(ctypes.c_void_p(book.c_pointer), info) == 0
    assert list(info) == [24, -1, 1]
