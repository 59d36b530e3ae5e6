import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rowfeed
import torch
from rowfeed import TensorBuilder, UnifiedTensor
from tables import DTYPES, assert_same, before_each_gather, random_table, to_torch


@pytest.mark.parametrize("dtype", [*DTYPES, "complex128"])
@pytest.mark.parametrize("row_shape", [(), (7,), (3, 1, 4)])
def test_every_dtype_and_shape_comes_back_byte_for_byte(dtype, row_shape):
    table = random_table((50, *row_shape), dtype)
    ids = np.random.default_rng(1).integers(0, 50, 90)
    for rows in (table, to_torch(table)):
        tensor = UnifiedTensor([rows[:20], rows[20:]])
        assert (tensor.shape, tensor.dtype, len(tensor)) == (table.shape, table.dtype, 50)
        for asked in (ids, ids.astype(np.int32), ids.tolist(), torch.from_numpy(ids)):
            found = tensor[asked]
            assert isinstance(found, torch.Tensor) == isinstance(asked, torch.Tensor)
            assert_same(found, table[ids])


def test_shards_in_every_place_read_as_one_table(tmp_path):
    table = random_table((100, 9))
    np.save(tmp_path / "middle.npy", table[30:60])
    shared = UnifiedTensor(table[60:], copy=True)
    tensor = UnifiedTensor([table[:30], table[:0], tmp_path / "middle.npy", shared])
    assert_same(tensor[range(100)], table)
    stats = rowfeed.FeatureStore(tensor).stats()
    assert [stats[f"{place}_bytes"] for place in ("borrowed", "file", "shared")] == [
        30 * 36,
        30 * 36,
        40 * 36,
    ]


def read_only(array):
    array = array.view()
    array.flags.writeable = False
    return array


def in_a_record(array):
    records = np.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


VIEWS = {
    "every third row": lambda t: t[::3],
    "reversed": lambda t: t[::-1],
    "some columns": lambda t: t[:, 2:5],
    "every other column": lambda t: t[:, ::2],
    "reversed columns": lambda t: t[:, :, ::-1],
    "transposed": lambda t: t.T,
    "permuted": lambda t: t.transpose(1, 0, 2),
    "fortran": np.asfortranarray,
    "one column": lambda t: t[:, 3, 1],
    "broadcast": lambda t: np.broadcast_to(t[0], t.shape),
    "read-only": read_only,
    "misaligned": lambda t: np.frombuffer(b"\0" + t.tobytes(), t.dtype, offset=1).reshape(t.shape),
    "field of a record": in_a_record,
    "big-endian": lambda t: t.astype(">i4"),
}


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_strided_inputs_give_the_right_rows(view, copy):
    rows = VIEWS[view](random_table((130, 70, 3), "int32"))
    tensor = UnifiedTensor([rows], copy=copy)
    ids = np.arange(2 * len(rows))[::-2] // 2
    for table in (tensor, UnifiedTensor.from_handle(tensor.export())):
        assert_same(table[ids], rows[ids].astype("int32"))


def test_torch_views_with_hidden_flags_give_their_values():
    numbers = torch.randn(6, 4, dtype=torch.complex64)
    for rows in (numbers.conj(), numbers.conj().imag, torch.randn(4, 6).t()):
        assert torch.equal(UnifiedTensor([rows])[torch.arange(6)], rows)


def test_anything_with_dlpack_will_do():
    table, out = random_table((10, 3)), np.empty((2, 3), "float32")
    for rows in (table, read_only(table)):
        UnifiedTensor([OnlyDLPack(rows)]).gather(OnlyDLPack(np.array([4, 2])), OnlyDLPack(out))
        assert_same(out, table[[4, 2]])


def test_the_result_has_the_shape_of_the_ids():
    table = random_table((10, 3))
    tensor = UnifiedTensor([table])
    for ids in (4, np.int32(4), [[1, 2], [3, 4]], np.arange(6).reshape(2, 3).T, []):
        assert_same(tensor[ids], table[np.asarray(ids, int)])
    assert_same(tensor[torch.tensor(4)], table[4])
    assert_same(tensor[torch.empty(0, dtype=torch.int64)].numpy(), table[:0])


@pytest.mark.parametrize("shape", [(0, 4), (0,), (5, 0)])
def test_an_empty_table_is_valid(shape):
    for rows in (np.zeros(shape, "float32"), torch.zeros(shape)):
        tensor = UnifiedTensor([rows])
        imported = UnifiedTensor.from_handle(tensor.export())
        assert imported[range(shape[0])].shape == shape
        with pytest.raises(IndexError, match=f"has {shape[0]} rows"):
            imported[[5]]


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(("width", "offset"), [(64, 0), (400, 16), (400, 4), (1001, 0), (4096, 0)])
def test_large_gathers_fill_exactly_their_output(threads, width, offset):
    rowfeed.set_threads(threads)
    table = random_table((1000, width), "uint8")
    ids = np.random.default_rng(2).integers(0, 1000, (9 << 20) // width)
    memory = np.full(len(ids) * width + 128, 7, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    out = memory[start : start + len(ids) * width].reshape(-1, width)
    for tensor in (UnifiedTensor([table]), UnifiedTensor([table[:1], table[1:]])):
        out[:] = 0
        assert tensor.gather(ids, out) is out
        assert_same(out, table[ids])
        assert (memory[:start] == 7).all() and (memory[start + out.size :] == 7).all()


def test_a_table_past_4_gib_and_2_to_the_32_rows(tmp_path):
    rows = 2**32 + 4096
    ids = np.array([0, 2**31, 2**32 - 1, 2**32, rows - 1])
    file = np.lib.format.open_memmap(tmp_path / "sparse.npy", "w+", np.uint8, (rows,))
    file[ids] = [1, 2, 3, 4, 5]
    file.flush()
    tensor = UnifiedTensor([tmp_path / "sparse.npy", np.array([6], np.uint8)])
    for table in (tensor, UnifiedTensor.from_handle(tensor.export())):
        assert table[[*ids, rows]].tolist() == [1, 2, 3, 4, 5, 6]
    wide = UnifiedTensor([file.reshape(-1, 4096)])
    assert wide[np.array([2**20], np.int32)][0, [0, -1]].tolist() == [4, 5]


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([1, -1], IndexError, r"ids\[1\] is -1, but a row number cannot be negative"),
        ([0, 1, 10], IndexError, r"ids\[2\] is 10, but the tensor has 10 rows"),
        ([2**32], IndexError, r"ids\[0\] is 4294967296"),
        ([1, 2**63], IndexError, r"ids\[1\] is 9223372036854775808"),
        ([1, 2**70], IndexError, r"ids\[1\] is 1180591620717411303424"),
        ([1.0], TypeError, "ids has dtype float64, but must be integers"),
        ([True], TypeError, "ids has dtype bool"),
        (["a"], TypeError, "ids has dtype str"),
        (None, TypeError, "ids has dtype object"),
        ([[1], [2, 3]], TypeError, "ids cannot be read as an array"),
        ((1, 2), TypeError, "ids is a tuple"),
        (torch.ones(2, dtype=torch.int64).to_sparse(), TypeError, "ids is not a dense tensor"),
    ],
)
def test_bad_ids_are_named_and_the_tensor_goes_on(ids, error, message):
    table = random_table((10, 3))
    tensor = UnifiedTensor([table])
    with pytest.raises(error, match=message) as raised:
        tensor[ids]
    assert isinstance(raised.value, rowfeed.Error)
    assert_same(tensor[[9]], table[[9]])


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.zeros((2, 3), "float64"), "out has dtype float64, but the result is float32"),
        (np.zeros((3, 3), "float32"), r"out has shape \[3, 3\], but the result has shape \[2, 3\]"),
        (np.zeros((3, 2), "float32").T, "contiguous"),
        (torch.zeros(3, 2).t(), "contiguous"),
        (np.zeros((2, 3), ">f4"), "byte order"),
        (read_only(np.zeros((2, 3), "float32")), "read-only"),
        (OnlyDLPack(read_only(np.zeros((2, 3), "float32"))), "cannot be written"),
        (torch.zeros(2, 3, requires_grad=True), "require grad"),
        ([[0.0] * 3] * 2, "out is a list"),
    ],
)
def test_bad_outputs_are_named(out, message):
    with pytest.raises(rowfeed.Error, match=message):
        UnifiedTensor([random_table((10, 3))]).gather([1, 2], out)


def test_an_output_may_overlap_neither_the_ids_nor_the_table():
    table = np.arange(10) * 2
    tensor, ids = UnifiedTensor([table]), np.array([3, 1, 4])
    for asked, out in [(ids, ids), (ids[:2], ids[1:]), (ids.view("int32")[::2], ids)]:
        with pytest.raises(ValueError, match="out overlaps ids"):
            tensor.gather(asked, out)
    assert tensor.gather(ids[:1], ids[1:2]).tolist() == [6]
    with pytest.raises(ValueError, match="overlaps"):
        tensor.gather([1, 0], table[8:])


def test_autograd_notices_an_output_that_is_filled_again():
    tensor, out = UnifiedTensor([torch.ones(4, 2)]), torch.empty(1, 2)
    loss = (tensor.gather([0], out) * torch.ones(2, requires_grad=True)).sum()
    tensor.gather([1], out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ([], "no shards"),
        ([np.float32(1)], "at least one axis"),
        ([np.zeros((1, 2)), np.zeros((1, 3))], r"shards\[1\] has rows of shape \[3\]"),
        ([np.zeros(1), np.zeros(1, "int8")], r"shards\[1\] has dtype int8"),
        ([np.array(["a"])], r"shards\[0\] has dtype str"),
    ],
)
def test_shards_that_make_no_table_are_named(shards, message):
    with pytest.raises(ValueError, match=message):
        UnifiedTensor(shards)


def test_of_a_mapping_one_array_must_be_picked(tmp_path):
    np.savez(tmp_path / "m.npz", x=np.ones((4, 2)), y=np.ones(4))
    with np.load(tmp_path / "m.npz") as archive:
        for take in (rowfeed.FeatureStore, UnifiedTensor, lambda rows: rowfeed.kmeans(rows, 1)):
            for mapping in (archive, dict(archive)):
                with pytest.raises(TypeError, match=r"mapping .*\['x', 'y'\].*pick one array"):
                    take(mapping)


def test_a_borrowed_array_lives_exactly_as_long_as_its_readers():
    table = random_table((10, 3)).copy()
    alive, expected = weakref.ref(table), table[[5]]
    store = rowfeed.FeatureStore(UnifiedTensor([table]))
    del table
    gc.collect()
    assert alive() is not None
    assert_same(store[[5]], expected)
    del store
    assert alive() is None


def test_a_borrowed_torch_tensor_may_move_to_shared_memory():
    table = torch.randn(20_000, 512)  # large enough to be unmapped when it is freed
    store = rowfeed.FeatureStore(UnifiedTensor([table[:9], table[9:]]), ids=np.arange(20_000) + 5)
    handle = store.export()
    table.share_memory_()
    for reader in (store, rowfeed.FeatureStore.from_handle(handle)):
        assert_same(reader[[5, 20_004]], table[[0, 19_999]])


def test_a_borrowed_torch_tensor_whose_storage_is_freed_is_an_error():
    table = torch.ones(4, 2)
    tensor = UnifiedTensor(table[1:])
    table.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="resized from 32 bytes to 0"):
        tensor[[0]]


@pytest.mark.parametrize("count", [3, 50_000])
@pytest.mark.parametrize("moved", ["rows", "ids"])
def test_memory_that_another_thread_moves_during_a_gather_gives_no_wrong_row(moved, count):
    """The move comes just before the C call. The old memory is ours, so that it can be spoilt."""
    old = {"rows": np.arange(10), "ids": np.arange(count) % 10}
    tensors = {name: torch.from_numpy(array) for name, array in old.items()}
    tensor = UnifiedTensor(tensors["rows"])

    def move():
        tensors[moved].share_memory_()
        old[moved][:] = 1

    before_each_gather(tensor, move)
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(int).result()
        assert torch.equal(tensor[tensors["ids"]], torch.arange(count) % 10)
    assert tensors[moved].is_shared()


def test_a_builder_takes_blocks_in_any_order_from_any_thread():
    table = random_table((1000, 5), "bfloat16")
    builder = TensorBuilder(table.shape, torch.bfloat16)
    blocks = [(first, to_torch(table[first : first + 130])) for first in range(900, -1, -100)]
    threads = [threading.Thread(target=builder.write, args=block) for block in blocks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(builder.finish()[range(1000)], table)


def test_a_builder_refuses_what_does_not_fit_and_goes_on():
    builder, block = TensorBuilder((10, 2), "int16"), np.ones((4, 2), "int16")
    for first_row, rows, message in [
        (7, block, "first_row is 7, so 4 rows do not fit the table's 10"),
        (-1, block, "first_row is -1"),
        (0, block.astype("int8"), "rows has dtype int8"),
        (0, block.T, r"rows has shape \[2, 4\]"),
        (0, np.int16(1), r"rows has shape \[\]"),
    ]:
        with pytest.raises(rowfeed.Error, match=message):
            builder.write(first_row, rows)
    builder.write(0, block)
    builder.write(6, block)
    with pytest.raises(ValueError, match="rows 4 to 5 have not been written"):
        builder.finish()
    builder.write(3, 2 * block)
    assert builder.finish()[range(10)][:, 0].tolist() == [1, 1, 1, 2, 2, 2, 2, 1, 1, 1]
    with pytest.raises(ValueError, match="already finished"):
        builder.write(0, block)


def test_an_array_that_had_to_be_copied_is_not_kept_alive():
    table = np.asfortranarray(random_table((10, 3)))
    alive, expected, tensor = weakref.ref(table), table[[5]], UnifiedTensor(table)
    del table
    assert alive() is None
    assert_same(tensor[[5]], expected)


def test_every_slice_of_every_kind_of_shard(tmp_path):
    table = random_table((12, 3))
    np.save(tmp_path / "t.npy", table[:4])
    backwards = table[8:][::-1].copy()[::-1]
    whole = UnifiedTensor([tmp_path / "t.npy", UnifiedTensor(table[4:8], copy=True), backwards])
    for start in range(13):
        for stop in range(start, 13):
            part, ids = whole.slice(start, stop), range(stop - start)
            assert_same(part[ids], table[start:stop])
            assert_same(UnifiedTensor.from_handle(part.export())[ids], table[start:stop])
    for ends in [(-1, 2), (3, 2), (0, 13)]:
        with pytest.raises(IndexError, match="from 0 to 12"):
            whole.slice(*ends)
