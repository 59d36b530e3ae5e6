"""Compressed rows on the host."""

import gc
import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import rowfeed
import safetensors.numpy
import torch
from compressed import FORMS, decoded, every_16_bits, float_table, stored_row_bytes
from partitions import LOOPBACK, assert_error
from processes import in_child, run_python
from ranks import on_ranks, raised
from rowfeed import FeatureStore, PartitionedStore, UnifiedTensor
from tables import assert_same, to_torch

STORAGES = ["f16", "bf16", "int8"]
TABLE = float_table((300, 5, 7))
ALL = np.arange(300)
IDS = ALL[::-1] * 10**12


@pytest.mark.parametrize(("storage", "dtype"), FORMS)
def test_lookups_give_what_numpy_computes_in_the_tables_own_dtype(storage, dtype):
    ids = np.random.default_rng(0).integers(200, size=(9, 40))
    for row_shape in [(), (1,), (3,), (15,), (16,), (17,), (4, 25), (1433,)]:
        table = float_table((200, *row_shape), dtype)
        store, expected = FeatureStore(table, storage=storage), decoded(table, storage)
        assert (store.shape, store.dtype, store.storage) == (table.shape, table.dtype, storage)
        assert_same(store[ids], expected[ids])
        assert_same(store[torch.from_numpy(ids[0])], to_torch(expected[ids[0]]))
        assert_same(store[[]], expected[:0])
        stats = store.stats()
        assert stats["shared_bytes"] == 200 * stored_row_bytes(table, storage)
        assert (stats["borrowed_bytes"], stats["host_hits"]) == (0, 400)


@pytest.mark.parametrize(("storage", "dtype"), FORMS)
def test_outputs_too_large_for_the_cache_at_any_alignment(storage, dtype):
    for width, offset in [(8, 0), (104, 0), (104, 1), (101, 0)]:
        table = float_table((500, width), dtype)
        ids = np.arange((9 << 20) // table[0].nbytes) * 7 % 500
        room = np.ones(len(ids) * width + 2, dtype)
        out = room[offset:][: len(ids) * width].reshape(-1, width)
        FeatureStore(table, storage=storage).gather(ids, out=out)
        assert_same(out, decoded(table, storage)[ids])
        assert room[offset - 1] == room[offset + out.size] == 1


def test_every_instruction_set_gives_the_same_bytes():
    code = f"""
        import hashlib
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from compressed import *
        tables = [(s, float_table((99, n), dtype)) for s, dtype in FORMS for n in (5, 100)]
        tables += [(s, every_16_bits(s)) for s in ("f16", "bf16")]
        rows = [rowfeed.FeatureStore(t, storage=s)[np.arange(len(t))] for s, t in tables]
        print(hashlib.sha256(b"".join(part.tobytes() for part in rows)).hexdigest())
    """
    sets = "avx512", "avx2", "portable"
    assert len({run_python(code, env={"ROWFEED_SIMD": name}) for name in sets}) == 1


@pytest.mark.parametrize("storage", STORAGES)
def test_the_documented_error_bound_holds_over_the_whole_range_and_is_tight(storage):
    random = np.random.default_rng(0)
    top = {"f16": 65519.99, "bf16": 3.39e38, "int8": np.finfo(np.float32).max}[storage]
    sizes = np.geomspace(1e-45, float(top), 4000)[:, None]
    table = (sizes * np.c_[np.ones(4000), random.uniform(-1, 1, (4000, 63))]).astype(np.float32)
    exact = np.abs(table.astype(np.float64))
    bound = {
        "f16": np.maximum(exact * 2.0**-11, 2.0**-25),
        "bf16": np.maximum(exact * 2.0**-8, 2.0**-134),
        "int8": exact.max(1, keepdims=True) / 253.9 + 1e-43,
    }[storage]
    found = FeatureStore(table, storage=storage)[np.arange(4000)]
    assert 0.99 < (np.abs(found.astype(np.float64) - table) / bound).max() <= 1
    assert not found[table == 0].any()


@pytest.mark.parametrize("storage", ["f16", "bf16"])
def test_values_that_fit_are_kept_and_so_are_nan_and_infinity(storage):
    table = every_16_bits(storage)
    found, numbers = FeatureStore(table, storage=storage)[np.arange(len(table))], ~np.isnan(table)
    assert_same(found[numbers], table[numbers])
    assert np.isnan(found[~numbers]).all()


@pytest.mark.parametrize(
    ("storage", "dtype", "value", "message"),
    [
        ("f16", "float32", -65520, "-6.552e4, too large for storage f16.* bf16"),
        ("bf16", "float32", 3.4e38, ".*e38, too large for storage bf16"),
        *[(storage, "float64", 1e300, "1e300, too large") for storage in STORAGES],
        ("int8", "float32", np.nan, "NaN, which storage int8 cannot hold"),
        ("int8", "float16", -np.inf, "-inf, which storage int8 cannot hold"),
    ],
)
def test_the_first_value_that_cannot_be_held_is_named(storage, dtype, value, message):
    table = np.ones((100_000, 40), dtype)
    table[[20_000, 99_999], 33] = value
    table[20_000, 0] = 1 if storage == "int8" else np.nan
    with pytest.raises(ValueError, match=f"value 33 of row 20000 is {message}"):
        FeatureStore(table, storage=storage)


def test_storages_that_do_not_suit_the_table():
    for rows, storage, message in [
        (TABLE, "fp16", "storage is 'fp16', but must be 'f16', 'bf16', 'int8' or None"),
        (TABLE, ["f16"], "must be 'f16'"),
        (ALL, "int8", "the table has dtype int64"),
        (TABLE.astype("float16"), "bf16", "no smaller"),
    ]:
        with pytest.raises(ValueError, match=message):
            FeatureStore(rows, storage=storage)


def test_tables_with_nothing_to_compress():
    half = TABLE.astype("float16")
    store = FeatureStore(half.copy(), storage="f16")
    assert store.storage is None and store.stats()["borrowed_bytes"] == half.nbytes
    assert_same(store[ALL], half)
    assert FeatureStore(TABLE[:, :0], storage="int8")[[1]].shape == (1, 0, 7)
    assert UnifiedTensor(FeatureStore(TABLE[:0], storage="int8")).shape == (0, 5, 7)


def test_the_source_may_be_strided_or_sharded_and_is_let_go():
    first = TABLE[:100].copy()
    source = UnifiedTensor([first, to_torch(TABLE[100:200]), np.asfortranarray(TABLE[200:])])
    store, alive = FeatureStore(source, storage="int8"), weakref.ref(first)
    del first, source
    gc.collect()
    assert alive() is None
    assert_same(store[ALL], decoded(TABLE, "int8"))


def look_up(store, ids):
    return store.storage, store[ids]


@pytest.mark.parametrize(("storage", "method"), [("f16", "fork"), ("int8", "spawn")])
def test_id_maps_handles_and_workers(storage, method):
    store, expected = FeatureStore(TABLE, ids=IDS, storage=storage), decoded(TABLE, storage)
    for found in [
        look_up(FeatureStore.from_handle(store.export()), IDS),
        in_child(look_up, store, IDS, method=method),
        look_up(FeatureStore(TABLE, id2index=ALL[::-1], storage=storage), ALL[::-1]),
    ]:
        assert found[0] == storage
        assert_same(found[1], expected)
    out = np.ones((2, 5, 7), "float32")
    with pytest.raises(KeyError, match=r"ids\[1\] is 5"):
        store.gather([0, 5], out=out)
    assert (out == 1).all()
    with pytest.raises(TypeError, match="float32"):
        store.gather([0, 0], out=out.astype("float16"))


@pytest.mark.parametrize(("storage", "dtype"), FORMS)
def test_a_saved_store_is_mapped_as_it_was_compressed(tmp_path, storage, dtype):
    table, path = TABLE.astype(dtype), tmp_path / "store.safetensors"
    FeatureStore(table, ids=IDS, storage=storage).save(path)
    for store in FeatureStore.open(path), FeatureStore.open(path, storage=storage):
        assert_same(FeatureStore.from_handle(store.export())[IDS], decoded(table, storage))
        assert store.stats()["file_bytes"] == 300 * stored_row_bytes(table, storage)
    for source in store, path:
        assert_same(UnifiedTensor(source)[ALL], decoded(table, storage))
    with pytest.raises(ValueError, match=f"holds its rows as {storage}; open it without"):
        FeatureStore.open(path, storage="f16" if storage == "int8" else "int8")


def test_a_plain_file_is_compressed_on_opening(tmp_path):
    FeatureStore(TABLE, ids=IDS).save(tmp_path / "plain")
    store = FeatureStore.open(tmp_path / "plain", storage="bf16")
    assert_same(store[IDS], decoded(TABLE, "bf16"))
    assert store.stats()["file_bytes"] == 0


@pytest.mark.parametrize("storage", STORAGES)
def test_files_of_version_2_open_and_are_still_what_is_written(tmp_path, storage):
    table = np.float32([[[127, -3, 0]], [[0.5, 63.5, -1]]])
    fixture = Path(__file__).parents[1] / "data" / f"store_v2_{storage}.safetensors"
    assert_same(FeatureStore.open(fixture)[[7, -1]], table)
    FeatureStore(table, ids=[7, -1], storage=storage).save(tmp_path / "new")
    assert (tmp_path / "new").read_bytes() == fixture.read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, None),
        ({"storage": "int4"}, 'as "int4", which this rowfeed cannot read'),
        ({"dtype": "int32"}, "cannot read"),
        ({"storage": "f16"}, "damaged"),
        ({"row_shape": [3]}, "damaged"),
        ({"row_shape": [2**63, 2]}, "damaged"),
        ({"row_shape": None}, "damaged"),
    ],
)
def test_the_documented_format_from_another_writer(tmp_path, change, message):
    rows = np.frombuffer(np.float32(0.25).tobytes() + np.int8([-127, 2]).tobytes(), np.uint8)
    codec = json.dumps({"storage": "int8", "dtype": "float32", "row_shape": [2], **change})
    metadata = {"rowfeed.store": "2", "rowfeed.codec": codec}
    safetensors.numpy.save_file({"rows": rows[None]}, tmp_path / "other", metadata)
    if message is None:
        assert_same(FeatureStore.open(tmp_path / "other")[0], np.float32([-31.75, 0.5]))
    else:
        with pytest.raises(OSError, match=message):
            FeatureStore.open(tmp_path / "other")


@pytest.mark.parametrize("mapped", [False, True])
def test_a_partitioned_store_decodes_rows_from_every_source(tmp_path, mapped):
    tables = dict.fromkeys([*STORAGES, "plain"], (TABLE, ALL % 3))
    rowfeed.split_tables(tables, tmp_path, storage=dict(zip(STORAGES, STORAGES, strict=True)))
    expected = {"plain": TABLE, **{storage: decoded(TABLE, storage) for storage in STORAGES}}

    def run(comm):
        parts = PartitionedStore.open(tmp_path, comm, listen=LOOPBACK, map_same_host=mapped)
        ids = np.random.default_rng(comm.rank).integers(300, size=(50, 3))
        worker = PartitionedStore.from_handle(parts.export())
        for name, rows in parts.exchange(dict.fromkeys(tables, ids)).items():
            assert (parts.shape(name), parts.dtype(name)) == (TABLE.shape, TABLE.dtype)
            for found in rows, parts[name, ids], worker[name, ids]:
                assert_same(found, expected[name][ids])
            assert_same(parts.local(name, comm.rank), expected[name][comm.rank])
        torch.distributed.barrier()
        return parts.stats()["mapped_rows" if mapped else "remote_rows"]

    assert all(on_ranks(3, run))


def test_ranks_must_agree_on_the_storage():
    def run(comm):
        store = FeatureStore(TABLE, storage=STORAGES[comm.rank])
        return raised(PartitionedStore, {"x": (store, ALL % 2)}, comm)

    for error in on_ranks(2, run):
        assert_error(error, ValueError, "storage f16 on rank 0", "storage bf16 on rank 1")


def test_a_split_names_a_bad_value_by_its_id_and_leaves_nothing(tmp_path):
    table = TABLE.copy()
    table[251, 0, 2] = np.nan
    with pytest.raises(ValueError, match="table 'x': value 2 of row 251 is NaN"):
        rowfeed.split_tables({"x": (table, ALL % 2)}, tmp_path / "split", storage={"x": "int8"})
    assert not list(tmp_path.iterdir())


def test_a_handle_past_the_limit_is_refused_by_its_size():
    with pytest.raises(ValueError, match=r"67108865 bytes .* at most 67108864"):
        FeatureStore.from_handle(b"RFH\x01".ljust((64 << 20) + 1))
