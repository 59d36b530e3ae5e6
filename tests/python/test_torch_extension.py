"""rowfeed_torch.hpp, and examples/torch_extension on the installed PyTorch's stable ABI."""

import functools
import gc
import pickle
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import rowfeed
import torch
from native import INCLUDE, ROOT, build_and_run
from partitions import LOOPBACK
from ranks import on_ranks, raised
from tables import DTYPES, assert_same, random_table, to_torch

sys.path.insert(0, str(ROOT / "examples/torch_extension"))
from rowfeed_gather import Gather

TABLE = torch.arange(600.0).view(100, 2, 3)
IDS = torch.tensor([[5, 99, 5], [0, 1, 42]])


@pytest.fixture(scope="module", autouse=True)
def extension(tmp_path_factory):
    """Built and loaded by the manual's command, which runs here so that one build serves all."""
    page = (ROOT / "docs/topics/cpp.md").read_text()
    (script,) = re.findall(r"^```sh\npython (\S+) *(?:#.*)?\n```", page, re.MULTILINE)
    folder, load = tmp_path_factory.mktemp("an extension"), torch.ops.load_library
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(folder))
        # The script deletes its build, and Inductor would compile C++ for a long time.
        patch.setattr(torch.ops, "load_library", lambda path: load(shutil.copy(path, folder)))
        patch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
        runpy.run_path(str(ROOT / script), run_name="__main__")
    return folder / "rowfeed_gather.so"


def test_it_needs_neither_rowfeed_nor_pytorchs_cpp_abi_to_link(extension):
    dynamic = subprocess.check_output(["readelf", "-d", extension], text=True)
    assert "libtorch_cpu.so" in dynamic and "librowfeed" not in dynamic
    needed = subprocess.check_output(["nm", "-DCu", extension], text=True)
    assert "aoti_torch_" in needed
    assert not [name for name in ["rowfeed_", "c10::", "at::", "torch::"] if name in needed]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    table = random_table((100, 3), dtype)
    assert_same(Gather(rowfeed.FeatureStore(table))(IDS), to_torch(table[IDS.numpy()]))


def test_it_reads_the_store_that_python_made():
    store = rowfeed.FeatureStore(TABLE.numpy(), ids=range(0, 700, 7))
    cases = [IDS, IDS.t(), IDS.int()[:, ::2], IDS[1, 2], IDS[:0]]
    for ids in cases:
        assert torch.equal(Gather(store)(7 * ids), TABLE[ids])
    assert store.stats()["host_hits"] == sum(ids.numel() for ids in cases)


def test_errors_are_pythons():
    store = rowfeed.FeatureStore(TABLE)
    with pytest.raises(IndexError, match=r"ids\[1\] is 100, but the store has 100 rows"):
        Gather(store)(torch.tensor([0, 100]))
    for pointer, ids, row_shape, dtype, message in [
        (store.c_pointer, IDS.float(), [2, 3], torch.float32, "ids has dtype float32"),
        (store.c_pointer, IDS, [6], torch.float32, "out has shape"),
        (store.c_pointer, IDS, [2, 3], torch.int32, "out has dtype int32"),
        (store.c_pointer, IDS, [2, 3], torch.float4_e2m1fn_x2, "no dtype for Float4"),
        (0, IDS, [2, 3], torch.float32, "store is NULL"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            torch.ops.rowfeed_example.gather(pointer, ids, row_shape, dtype)


def test_the_pointer_outlasts_a_move_of_the_borrowed_tensor():
    table = torch.arange(2.0**24).view(-1, 4)  # so large that freeing it unmaps it
    gather = Gather(rowfeed.FeatureStore(table))
    table.share_memory_()
    gc.collect()
    assert gather.store.c_pointer == gather.pointer
    assert torch.equal(gather(IDS), table[IDS])
    copied = pickle.loads(pickle.dumps(gather))
    assert copied.pointer != gather.pointer and torch.equal(copied(IDS), table[IDS])


def test_torch_compile_traces_it_as_one_graph():
    gather = Gather(rowfeed.FeatureStore(TABLE))
    arguments = gather.pointer, IDS, gather.row_shape, gather.dtype
    torch.library.opcheck(torch.ops.rowfeed_example.gather.default, arguments)
    weight = torch.ones(3, requires_grad=True)

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def loss(gather, ids):
        return (gather(ids) * weight).sum()

    other = Gather(rowfeed.FeatureStore(TABLE[:, 0].double() + 1))
    for module, table in [(gather, TABLE), (other, TABLE[:, 0].double() + 1)]:
        for ids in [IDS[0], IDS.flatten()]:
            (gradient,) = torch.autograd.grad(loss(module, ids), weight)
            assert torch.equal(gradient, table[ids].view(-1, 3).sum(0).float())


def test_it_reads_the_sampler_that_python_made():
    sampler = rowfeed.GroupSampler(torch.arange(50) % 3, batch_size=4, seed=5)
    sampler.set_epoch(2)
    samples = functools.partial(torch.ops.rowfeed_example.samples, sampler.c_pointer, 2)
    assert samples(8, 12).tolist() == list(sampler)[8:20]
    with pytest.raises(RuntimeError, match="1000"):
        samples(1000, 4)


def test_it_exchanges_rows_and_a_rank_that_cannot_strands_no_other():
    def work(comm):
        mine = torch.arange(comm.rank, 100, 2)
        store = rowfeed.FeatureStore(TABLE[mine].double(), ids=mine)
        tables = {"x": (store, torch.arange(100) % 2)}
        parts = rowfeed.PartitionedStore(tables, comm, listen=LOOPBACK, map_same_host=False)
        exchange = functools.partial(torch.ops.rowfeed_example.exchange, parts.c_pointer)
        assert "'y'" in str(raised(exchange, "y" if comm.rank else "x", IDS))
        assert isinstance(raised(exchange, "x", IDS + 100), IndexError)
        ids = IDS.t() if comm.rank else IDS[0]
        rows = exchange("x", ids)
        assert rows.dtype == torch.float64 and torch.equal(rows, TABLE[ids].double())

    on_ranks(2, work)


def test_the_header_takes_aten_tensors_too(tmp_path):
    pytorch = Path(torch.__file__).parent
    flags = ["-std=c++20", f"-I{INCLUDE}", "-isystem", pytorch / "include", f"-L{pytorch}/lib"]
    flags += [f"-Wl,-rpath,{pytorch}/lib", "-Wl,--no-as-needed", "-ltorch_cpu", "-lc10"]
    source = Path(__file__).with_name("aten_program.cpp")
    assert build_and_run(source, tmp_path, *flags) == "all is well\n"
