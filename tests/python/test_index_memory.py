"""Clustering, building and searching when memory is short: an error or a slower way, no abort."""

import numpy as np
import pytest
import rowfeed
from processes import run_python

UNDER_LIMITS = """
    import os, resource
    os.chdir(sys.argv[1])
    rows = np.random.default_rng(0).random((20_000, 16), "float32")
    outcomes = []
    for mebibytes in 1, 2, 3, 4, 6, 8, 12, 16, 24, 500:
        if (child := os.fork()) == 0:
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, [used + (mebibytes << 20)] * 2)
            try:
                {}
            except MemoryError:
                os._exit(7)
            os._exit(0)
        outcomes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    print(outcomes)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("indexes")
    random = np.random.default_rng(0)
    rowfeed.build_index(random.random((1 << 18, 4), "float32"), "Flat", folder / "flat")
    rows = random.random((4000, 16), "float32")
    rowfeed.build_index(rows, "IVF256,SQ8", folder / "sq8")
    rowfeed.build_index(rows, "IVF256_HNSW8,PQ4x4", folder / "pq")
    return folder


@pytest.mark.parametrize(
    "work",
    [
        "rowfeed.Index.open('flat').search(rows[0, :4], 1 << 18)",
        "rowfeed.Index.open('flat').search(np.ones((64, 4)), 1000)",
        "rowfeed.Index.open('sq8').search(rows[:3000], 10, nprobe=64)",
        "rowfeed.Index.open('pq').search(rows[:2000], 100, nprobe=64)",
        "rowfeed.Index.open('sq8').recall(rows[:4000], rows[:300], 1000)",
        "rowfeed.build_index(rows, 'IVF64_HNSW8,SQ8', 'other')",
        "rowfeed.kmeans(rows.reshape(-1, 1), 2, iterations=1, init=np.zeros((2, 1))).labels",
        "rowfeed.kmeans(rows.reshape(-1, 1), 4, iterations=1, hierarchical=True)",
    ],
)
def test_under_any_limit_on_address_space_a_call_works_or_raises(folder, work):
    outcomes = run_python(UNDER_LIMITS.replace("{}", work), folder, env={"ROWFEED_THREADS": "1"})
    assert set(outcomes.strip("[]").split(", ")) == {"0", "7"}, outcomes


def test_a_fit_without_room_for_its_bounds_says_so_once():
    program = """
        import logging, re
        logging.basicConfig(stream=sys.stdout, level=logging.DEBUG)
        rows = np.random.default_rng(0).random((20_000, 16), "float32")
        rowfeed.kmeans(rows, 256, iterations=3)
        print("with a budget:")
        try:
            rowfeed.kmeans(rows, 256, iterations=3, memory_budget=1)
        except ValueError as error:
            least = int(re.search(r"at least (\\d+)", str(error))[1])
        for _ in range(2):
            rowfeed.kmeans(rows, 256, iterations=3, memory_budget=least)
    """
    unlimited, limited = run_python(program).split("with a budget:")
    assert (unlimited.count("distance bounds"), limited.count("distance bounds")) == (0, 1)


@pytest.mark.parametrize("kind", ["compressed", "column-major", "big-endian"])
def test_a_build_and_recall_hold_no_converted_copy_of_the_table(tmp_path, kind):
    plain = np.random.default_rng(0).random((250_000, 64), "float32")
    ids = None
    if kind == "compressed":
        ids = np.arange(len(plain))[::-1] * 3
        store = rowfeed.FeatureStore(plain, ids=ids, storage="int8")
        store.save(path := tmp_path / "rows.safetensors")
        plain = store[ids]
    else:
        stored = np.asfortranarray(plain) if kind == "column-major" else plain.astype(">f4")
        np.save(path := tmp_path / "rows.npy", stored)
    program = """
        import resource

        def status(key):
            return int(open("/proc/self/status").read().split(key + ":")[1].split()[0]) << 10

        # The limit counts private memory. A copy in shared memory is looked for after each block.
        resource.setrlimit(resource.RLIMIT_DATA, [status("VmData") + int(sys.argv[3])] * 2)
        seen = []
        options = {"block_rows": 4096, "progress": lambda _: seen.append(status("RssShmem"))}
        rowfeed.build_index(sys.argv[1], "IVF8,Flat", sys.argv[2], **options)
        recall = rowfeed.Index.open(sys.argv[2]).recall(sys.argv[1], np.full((2, 64), 0.4))
        print(max(seen), recall)
    """
    spare = plain.nbytes * 3 // 4
    printed = run_python(program, path, tmp_path / "index", spare, env={"ROWFEED_THREADS": "2"})
    shared, recall = printed.split()
    assert int(shared) < plain.nbytes // 2
    rowfeed.build_index(plain, "IVF8,Flat", tmp_path / "plain", ids=ids)
    assert (tmp_path / "index").read_bytes() == (tmp_path / "plain").read_bytes()
    index = rowfeed.Index.open(tmp_path / "plain")
    assert float(recall) == index.recall(plain, np.full((2, 64), 0.4), ids=ids) > 0
