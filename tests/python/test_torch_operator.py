"""`torch.ops.rowfeed.gather`, and the C handles that Python objects give to extensions."""

import copy
import ctypes
import gc
import pickle

import numpy as np
import pytest
import rowfeed
import rowfeed.torch
import torch
from ranks import on_ranks
from rowfeed.torch import Gather, table_key

ROWS = torch.arange(600.0).reshape(100, 2, 3)
STORE = rowfeed.FeatureStore(ROWS.half(), ids=np.arange(100) * 3)
LIBRARY = ctypes.CDLL(rowfeed.get_library())


def test_the_operator_passes_the_checks_of_pytorch():
    for ids in torch.tensor([[3, 297], [0, -1]]), torch.zeros(9000, dtype=torch.int32):
        arguments = table_key(STORE), ids, [2, 3], torch.float32, 0.5
        torch.library.opcheck(torch.ops.rowfeed.gather.default, arguments)


def test_a_model_compiles_whole_and_trains_with_any_number_of_ids():
    linear = torch.nn.Linear(3, 1)
    model = torch.nn.Sequential(Gather(STORE, dtype=torch.float32, missing=0), linear)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for count in 4, 7, 30:
        rows = torch.arange(count)
        expected = linear(torch.cat([ROWS[rows], torch.zeros(1, 2, 3)]))
        found = compiled(torch.cat([rows * 3, torch.tensor([1])]))
        assert torch.equal(found, expected)
        gradients = [torch.autograd.grad(out.sum(), linear.weight)[0] for out in (found, expected)]
        assert torch.equal(*gradients)


def test_compiled_modules_keep_to_their_own_tables():
    for table in ROWS, -ROWS, ROWS[:, 0].long():
        module = torch.compile(
            Gather(rowfeed.UnifiedTensor(table)), fullgraph=True, backend="aot_eager"
        )
        assert torch.equal(module(torch.tensor([9, 2])), table[[9, 2]])
    with pytest.raises(IndexError, match=r"ids\[0\] is 100"):
        module(torch.tensor([100, 2]))


def test_a_module_refuses_string_ids():
    store = rowfeed.FeatureStore(torch.zeros(2, 4), ids=["a", "b"])
    with pytest.raises(TypeError, match="ids are strings"):
        Gather(store)


def test_a_module_survives_its_original():
    module = Gather(rowfeed.UnifiedTensor(ROWS))
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    del module
    gc.collect()
    for module in copies:
        assert torch.equal(module(torch.tensor([4])), ROWS[[4]])


def test_a_freed_table_or_a_wrong_shape_is_an_error():
    ids = torch.tensor([0])
    key = table_key(rowfeed.UnifiedTensor(ROWS))
    gc.collect()
    with pytest.raises(rowfeed.Error, match="has been freed"):
        torch.ops.rowfeed.gather(key, ids, [2, 3], torch.float32)
    with pytest.raises(ValueError, match=r"the table's is \[2, 3\]"):
        torch.ops.rowfeed.gather(table_key(STORE), ids, [6], torch.float16)
    with pytest.raises(TypeError, match="is a Tensor"):
        Gather(ROWS)


def answer(function, owner, *inputs, kind=ctypes.c_int64):
    """What a C function says of an object's handle."""
    out = kind()
    handle = ctypes.c_void_p(owner.c_pointer)
    assert getattr(LIBRARY, f"rowfeed_{function}")(handle, *inputs, ctypes.byref(out)) == 0
    return out.value


def test_objects_hand_their_handles_to_c(tmp_path):
    rows = np.random.default_rng(0).random((50, 4), "float32")
    assert answer("assigner_get_count", rowfeed.Assigner(rows)) == 50
    with pytest.raises(ValueError, match="could move"):
        answer("assigner_get_count", rowfeed.Assigner(torch.rand(5, 2)))

    builder = rowfeed.IndexBuilder("Flat", 4, tmp_path / "work")
    builder.add(rows)
    assert answer("index_builder_get_count", builder) == 50
    builder.write(tmp_path / "index")
    index = rowfeed.Index.open(tmp_path / "index")
    assert answer("index_checksum", index, kind=ctypes.c_uint64) == index._checksum

    table = rowfeed.UnifiedTensor(rows)
    result = rowfeed.kmeans(rows, 3)
    checksum = answer(
        "kmeans_checksum_rows", result, ctypes.c_void_p(table.c_pointer), kind=ctypes.c_uint64
    )
    assert checksum == result._checksum

    empty = rowfeed.TensorBuilder((3, 2), "float32")
    zero = ctypes.c_int64(0)
    address = answer("tensor_builder_lend", empty, zero, ctypes.c_int64(3), kind=ctypes.c_void_p)
    with empty.fill(0, 3) as block:
        assert block.ctypes.data == address

    def seeds(comm):
        return answer("comm_sync_random_seed", comm, kind=lambda: ctypes.c_uint64(comm.rank + 7))

    assert on_ranks(2, seeds) == [7, 7]
