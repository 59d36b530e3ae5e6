"""A folder that was split for one number of ranks, opened on another."""

import shutil

import numpy as np
import pytest
import rowfeed
from partitions import CITES, IDS, LOOPBACK, TABLES, assert_rows, owners, some_ids
from ranks import on_ranks, raised


@pytest.fixture
def folder(tmp_path):
    ranges = rowfeed.RangeBook(np.searchsorted(owners(CITES, 2), range(3)))
    tables = {"x": (TABLES["x"], owners("x", 3)), CITES: (TABLES[CITES], ranges)}
    hotness = {"x": np.arange(IDS)}
    rowfeed.split_tables(tables, tmp_path / "parts", hotness=hotness, cache_rows=100)
    return tmp_path / "parts"


@pytest.mark.parametrize(("ranks", "partitions"), [(1, [0]), (2, [0, 1]), (4, [0, 1, 2, 0])])
def test_every_rank_finds_every_row(ranks, partitions, folder):
    def run(comm):
        for mapped in False, True:
            parts = rowfeed.PartitionedStore.open(
                folder, comm, listen=LOOPBACK, map_same_host=mapped
            )
            ids = {"x": np.arange(IDS), CITES: some_ids(comm.rank, name=CITES)}
            assert_rows(parts["x", ids["x"]], ids["x"])
            for name, rows in parts.exchange(ids).items():
                assert_rows(rows, ids[name], name)
        return parts.partition

    assert on_ranks(ranks, run) == partitions


def test_a_folder_that_a_rank_lacks_is_named(folder):
    shutil.rmtree(folder / "part-2")
    for error in on_ranks(2, lambda comm: raised(rowfeed.PartitionedStore.open, folder, comm)):
        assert "3 partitions, so rank 1 of 2 needs" in str(error) and "part-2" in str(error)
    alone = rowfeed.PartitionedStore.open(folder)
    own = np.flatnonzero(owners("x", 3) == 0)
    assert_rows(alone["x", own], own)
