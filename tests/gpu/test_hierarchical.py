"""Hierarchical k-means and checkpoints on GPUs give the bytes of the CPU."""

import driver as cuda
import numpy as np
import pytest
import rowfeed

RANDOM = np.random.default_rng(0)
# Far rows start clusters light enough to be evened out.
ROWS = RANDOM.standard_t(2, (700, 5)).astype(np.float32)
WEIGHTS = RANDOM.uniform(-0.2, 1, 700).clip(0).astype(np.float32)


def fit(rows, **options):
    result = rowfeed.kmeans(rows, 30, iterations=4, hierarchical=True, **options)
    stats = [(s.objective, s.imbalance, s.splits) for s in result.stats]
    return result.centroids.tobytes(), stats, result.ending


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"spherical": True},
        {"init": "kmeans++", "weights": WEIGHTS, "max_rows_per_centroid": 15},
    ],
)
def test_rows_on_either_side(options):
    expected = fit(ROWS, **options)
    assert fit(cuda.Array(ROWS), **options) == expected
    assert fit(ROWS, device=list(range(min(cuda.gpu_count(), 2))), **options) == expected


@pytest.mark.parametrize("kind", ["int8 store", "column-major", "big-endian"])
@pytest.mark.parametrize("room", [None, 4096], ids=["copied once", "streamed"])
def test_rows_that_need_decoding_reach_a_gpu_in_blocks(tmp_path, monkeypatch, kind, room):
    if kind == "int8 store":
        rows = rowfeed.FeatureStore(ROWS, storage="int8")
        plain = rows[np.arange(len(ROWS))]
    else:
        rows = tmp_path / "rows.npy"
        plain = ROWS
        np.save(rows, np.asfortranarray(ROWS) if kind == "column-major" else ROWS.astype(">f4"))
    if room:
        monkeypatch.setenv("ROWFEED_CLUSTER_GPU_BYTES", str(room))
    assert fit(rows, device=0) == fit(plain)
    found = rowfeed.kmeans(rows, 8, iterations=2, device=0)
    expected = rowfeed.kmeans(plain, 8, iterations=2)
    assert found.centroids.tobytes() == expected.centroids.tobytes()
    assert found.labels.tobytes() == expected.labels.tobytes()


@pytest.mark.parametrize("first_on_gpu", [False, True])
def test_a_checkpoint_moves_between_devices(tmp_path, first_on_gpu):
    first, second = (cuda.Array(ROWS), ROWS) if first_on_gpu else (ROWS, cuda.Array(ROWS))
    with pytest.raises(rowfeed.Error, match="cancelled"):
        fit(first, checkpoint=tmp_path / "fit", progress=lambda _: False)
    heard = []
    assert fit(second, checkpoint=tmp_path / "fit", progress=heard.append) == fit(ROWS)
    assert len(heard) == 1 and heard[0].splits > 0
