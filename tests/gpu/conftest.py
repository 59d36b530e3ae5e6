import gc
import itertools
import os

import driver as cuda
import pytest

# Small, so that small tables have rows across the edges.
os.environ["ROWFEED_PIN_CHUNK_BYTES"] = str(64 << 10)


def pytest_collection_modifyitems(items):
    for item in items:
        if not cuda.SIMULATED and item.get_closest_marker("simulated"):
            item.add_marker(pytest.mark.skip("it needs the simulated driver's controls"))


@pytest.fixture(autouse=True)
def no_rule_is_broken(request):
    cuda.gpu_count()
    if not cuda.SIMULATED:
        cuda.synchronize()  # so that GPU 0 is among those that are checked
    yield
    if cuda.SIMULATED:
        gc.collect(1)
        cuda.driver.cudasim_drain()
        violation = cuda.violation()
        cuda.driver.cudasim_reset()
        assert violation == ""
    elif status := cuda.sticky_error():
        request.session.shouldstop = "CUDA is unusable in this process"
        pytest.fail(
            f"CUDA error {status} is left after this test, so the rest of its file is not run"
        )


def two_gpus(peers):
    for pair in itertools.combinations(range(cuda.gpu_count()), 2):
        if cuda.are_peers(*pair) == peers:
            return pair
    pytest.skip(f"it needs two GPUs that {'can' if peers else 'cannot'} read each other")


@pytest.fixture
def peers():
    """Two GPUs that can read each other."""
    return two_gpus(peers=True)


@pytest.fixture
def strangers():
    """Two GPUs that cannot."""
    return two_gpus(peers=False)
