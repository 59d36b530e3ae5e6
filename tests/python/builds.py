"""What the tests of index builds share."""

import numpy as np
import rowfeed


def clustered(count, dim, seed=0):
    """Rows around 30 centres, in which some directions matter far more than others."""
    shape, random = np.random.default_rng(dim), np.random.default_rng(seed)
    centres = 2 * shape.standard_normal((30, dim))
    mixing = shape.standard_normal((dim, dim)) * 0.8 ** np.arange(dim)[:, None]
    rows = centres[random.integers(30, size=count)] + random.standard_normal((count, dim))
    return (rows @ mixing).astype(np.float32)


def built(folder, rows, spec, **options):
    """The bytes of the file that `build_index` writes."""
    rowfeed.build_index(rows, spec, folder / "built.faiss", **options)
    return (folder / "built.faiss").read_bytes()


def written(builder, path):
    builder.write(path)
    return path.read_bytes()


def load(data):
    """Those bytes as an index of Faiss's."""
    import faiss

    return faiss.deserialize_index(np.frombuffer(data, np.uint8))


class Reader:
    """A `read_block` that notes what it is asked for, and raises at the block from `fail_at`.

    A request for just 8 rows is taken for a rerun's spot check, and noted apart.
    """

    def __init__(self, rows, fail_at=None):
        self.rows, self.fail_at, self.starts = rows, fail_at, []
        self.checked = []

    def __call__(self, start, stop):
        if stop - start == 8:
            self.checked.append(start)
            return self.rows[start:stop]
        if start == self.fail_at:
            raise ZeroDivisionError("the model broke")
        self.starts.append(start)
        return self.rows[start:stop]
