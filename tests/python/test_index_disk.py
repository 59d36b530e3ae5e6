"""Searching an index file that is not in memory: what it reads, and how."""

import resource

import numpy as np
import pytest
import rowfeed
from cold import PAGE, folder_on_disk, make_cold, read_by
from indexes import blobs, filled, saved

NPROBE = 3


def major_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


@pytest.mark.parametrize("spec", ["IVF100,Flat", "IVF100,SQ8", "IVF100,PQ64x4np"])
def test_a_search_reads_only_its_lists_and_waits_for_no_single_page(spec):
    theirs = filled(spec, blobs(100_000, 64))
    # Opening reads ahead from the start of the file, so the queries keep to the later lists.
    queries = theirs.quantizer.reconstruct_n()
    probed = theirs.quantizer.search(queries, NPROBE)[1]
    chosen = np.flatnonzero(probed.min(axis=1) >= 30)[:5]
    lists = np.unique(probed[chosen])
    sizes = [theirs.invlists.list_size(int(one)) * (theirs.code_size + 8) for one in lists]
    with folder_on_disk() as folder:
        path = saved(theirs, folder)
        expected = rowfeed.Index.open(path).search(queries[chosen], 5, nprobe=NPROBE)
        index = rowfeed.Index.open(path)
        make_cold(path)

        def search():
            first = index.search(queries[chosen[:1]], 5, nprobe=NPROBE)
            rest = index.search(queries[chosen[1:]], 5, nprobe=NPROBE)
            return [np.concatenate(parts) for parts in zip(first, rest, strict=True)]

        faults = major_faults()
        found, read = read_by(search)
        faults = major_faults() - faults
        assert read_by(search)[1] == 0
    np.testing.assert_array_equal(found, expected)
    assert 0 < read <= sum(sizes) + 2 * PAGE * len(lists)
    # Waiting for a read that is under way counts too, but left to faults every page would.
    assert faults < read // PAGE // 2
