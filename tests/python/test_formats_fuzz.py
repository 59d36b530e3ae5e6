"""A short run of each fuzz target of the readers that are written in Python."""

import pytest
from fuzz_formats import TARGETS, fuzz


@pytest.mark.parametrize("target", TARGETS)
def test_a_damaged_file_is_read_or_refused(target):
    inputs, refused = fuzz(target, lambda inputs: inputs < 200)
    assert 0 < refused < inputs
