"""The short path for PyTorch's CUDA tensors, which a table takes from its second gather on."""

from unittest import mock

import driver as cuda
import numpy as np
import pytest
import rowfeed
import torch
from compressed import float_table
from rowfeed import FeatureStore
from simulated_torch import simulated_torch
from tables import assert_same

pytestmark = pytest.mark.simulated

TABLE = float_table((100, 6))
IDS = np.arange(100)[::-3].copy()


@pytest.fixture
def simulated():
    with simulated_torch() as simulated:
        yield simulated


@pytest.fixture
def store(simulated):
    store = FeatureStore(TABLE, split_ratio=0.5, device=0)
    for gpu in (1, 0):
        store[simulated.tensor([0], gpu)]
    return store


@pytest.mark.parametrize("dtype", ["int64", "int32"])
def test_results_go_where_the_general_path_puts_them(simulated, store, dtype):
    values = IDS.astype(dtype)
    converted = store.gather(values - 1, dtype="float16", missing=3)
    with mock.patch.object(store, "_integer_ids", side_effect=AssertionError("the general path")):
        for ids, gpu in [(simulated.tensor(values, 1), 1), (torch.from_numpy(values), 0)]:
            rows = store[ids]
            assert (rows.get_device(), rows.shape) == (gpu, (len(IDS), 6))
            assert_same(simulated.read(rows), TABLE[IDS])
            out = simulated.tensor(np.zeros((len(IDS), 6), "float32"), gpu)
            assert store.gather(ids, out) is out and out._version == 1
            assert_same(simulated.read(out), TABLE[IDS])
        rows = store.gather(simulated.tensor(values - 1), dtype="float16", missing=3, max_sms=1)
        assert_same(simulated.read(rows), converted)


def test_the_work_is_on_pytorchs_current_stream(simulated, store):
    stream = cuda.Stream()
    simulated.stream = stream.ptr
    rows = store[simulated.tensor(IDS)]
    assert (simulated.read(rows) == 99).all()
    assert_same(simulated.read(rows, stream), TABLE[IDS])


def test_other_layouts_take_the_general_path(simulated, store):
    layouts = [(IDS, np.s_[::2]), (IDS.reshape(2, -1), ...), (IDS.astype("uint8"), ...)]
    for values, part in [*layouts, (np.array(4), ...)]:
        assert_same(simulated.read(store[simulated.tensor(values, part=part)]), TABLE[values[part]])
    assert store[simulated.tensor(IDS[:0])].shape == (0, 6)
    wide = simulated.tensor(np.zeros((len(IDS), 8), "float32"), part=np.s_[:, :6])
    store.gather(simulated.tensor(IDS), wide)
    assert_same(simulated.read(wide), np.pad(TABLE[IDS], [(0, 0), (0, 2)]))


def test_bad_arguments_are_still_refused(simulated, store):
    ids = simulated.tensor(IDS)
    outs = {
        "shape": simulated.tensor(TABLE[IDS[1:]]),
        "float64": simulated.tensor(TABLE[IDS].astype("float64")),
        "out is on GPU 1": simulated.tensor(TABLE[IDS], 1),
        "require grad": simulated.tensor(TABLE[IDS]).requires_grad_(),
    }
    for message, out in outs.items():
        with pytest.raises(rowfeed.Error, match=message):
            store.gather(ids, out)
    with pytest.raises(IndexError, match=r"ids\[1\] is 100"):
        store[torch.tensor([0, 100])]
    store[simulated.tensor([0, 0, -5], 1)]
    with pytest.raises(IndexError, match=r"ids\[2\] is -5"):
        store.check(stream=0)
