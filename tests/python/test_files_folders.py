"""A list of shards may leave some out, where their folder or a shell's pattern may not."""

import commands
import numpy as np
import pytest
from rowfeed import UnifiedTensor


def test_a_gap_in_a_counted_set_is_named_unless_the_shards_are_listed(tmp_path):
    paths = [str(tmp_path / f"part-{i:05}-of-00004.npy") for i in (0, 1, 3)]
    for path in paths:
        np.save(path, np.ones((1, 2), "float32"))
    with pytest.raises(FileNotFoundError, match="shard 2 of the 4 "):
        UnifiedTensor(tmp_path)
    assert len(UnifiedTensor(paths)) == 3
    assert " of the 4 " in commands.refusal("info", *paths)  # as a shell expands *.npy
