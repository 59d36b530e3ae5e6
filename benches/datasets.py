"""The data sets of rows, built from their sources at first use and then read from a cache.

The cache is target/bench-data, or the folder that ROWFEED_BENCH_DATA names.
`python -m benches.datasets` fills it ahead of time.
"""

import gzip
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benches.harness import BenchmarkError

Rows = NDArray[np.float32]

SIFT_ROWS = 185_000
PHOTOGRAPHS = (
    "astronaut.png brick.png camera.png cell.png chelsea.png clock_motion.png coffee.png coins.png "
    "grass.png gravel.png hubble_deep_field.jpg ihc.png microaneurysms.png moon.png "
    "motorcycle_left.png motorcycle_right.png page.png retina.jpg rocket.jpg text.png"
)
TOKEN_ROWS = 100_000
TOKEN_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SENTENCE_ROWS = 80_000
SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE_PACKAGES = "transformers torch numpy scipy pandas sklearn matplotlib sympy networkx"
# Longer sentences would only take longer to embed.
SENTENCE_TOKENS = range(6, 17)
FASHION_IMAGES = Path("/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz")


def _sample(rows: Rows, count: int) -> Rows:
    """`count` of the rows, in their order. The legacy generator's stream never changes."""
    if len(rows) < count:
        raise BenchmarkError(f"the source gave {len(rows)} rows, but the data set needs {count}")
    return rows[np.sort(np.random.RandomState(0).permutation(len(rows))[:count])]


def _synthetic() -> Rows:
    """20,000 x 32: Faiss's own test data."""
    datasets = importlib.import_module("faiss.contrib.datasets")  # which has no type hints
    return np.asarray(datasets.SyntheticDataset(32, 20_000, 0, 0).get_train(), np.float32)


def _sift() -> Rows:
    """185,000 x 128: descriptors of scikit-image's photographs, also mirrored and stretched."""
    import cv2
    import skimage.data

    detector = cv2.SIFT.create(contrastThreshold=0.01)
    descriptors = []
    for name in PHOTOGRAPHS.split():
        path = Path(skimage.data.data_dir, name)
        image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        if image is None:
            raise BenchmarkError(f"cannot read {path}, which scikit-image should have installed")
        for view in (image, cv2.flip(image, 1), cv2.resize(image, None, fx=1.5, fy=1.0)):
            keypoints, found = detector.detectAndCompute(view, None)
            if keypoints:
                descriptors.append(found)
    return _sample(np.concatenate(descriptors, dtype=np.float32), SIFT_ROWS)


def _tokens() -> Rows:
    """100,000 x 384: word embeddings of a multilingual model, which is a 470 MB download."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(TOKEN_MODEL, "model.safetensors"), "numpy") as weights:
        return _sample(weights.get_tensor("embeddings.word_embeddings.weight"), TOKEN_ROWS)


def _fashion() -> Rows:
    """60,000 x 784: the training images of Zalando Research's Fashion-MNIST."""
    if not FASHION_IMAGES.exists():
        raise BenchmarkError(
            f"{FASHION_IMAGES} is missing; install the Debian package dataset-fashion-mnist"
        )
    pixels = np.frombuffer(gzip.decompress(FASHION_IMAGES.read_bytes()), np.uint8, offset=16)
    return pixels.reshape(60_000, 784).astype(np.float32)


def _prose(package: str) -> Iterator[str]:
    """The sentences in an installed package's docstrings and comments, file after file."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise BenchmarkError(f"the sentences come from {package}; install it with pip")
    for path in sorted(Path(spec.origin).parent.rglob("*.py")):
        source = path.read_text(errors="replace")
        for docstring, comment in re.findall(r'"""(.*?)"""|# ([^\n]*)', source, re.DOTALL):
            for sentence in re.split(r"(?<=[.:])\s|\n\n", docstring or comment):
                words = sentence.split()
                if 4 <= len(words) <= 14 and words[0].isalpha():
                    yield " ".join(words)


def _sentence_tokens() -> list[list[int]]:
    """The tokens of the first distinct sentences. No two are the same to the model."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SENTENCE_MODEL)
    distinct: dict[tuple[int, ...], None] = {}
    for package in SENTENCE_PACKAGES.split():
        for tokens in tokenizer(list(dict.fromkeys(_prose(package))))["input_ids"]:
            if len(tokens) in SENTENCE_TOKENS:
                distinct[tuple(tokens)] = None
        if len(distinct) >= SENTENCE_ROWS:
            return [list(tokens) for tokens in distinct][:SENTENCE_ROWS]
    raise BenchmarkError(f"found {len(distinct)} sentences, but the data set needs {SENTENCE_ROWS}")


def _embed(sentences: list[list[int]]) -> Rows:
    """The mean of each sentence's token vectors. A batch has one length, so nothing is padded."""
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(SENTENCE_MODEL).eval()
    rows = np.empty((len(sentences), model.config.hidden_size), np.float32)
    lengths = np.array([len(tokens) for tokens in sentences])
    with torch.inference_mode():
        for length in np.unique(lengths):
            chosen = np.flatnonzero(lengths == length)
            for batch in np.array_split(chosen, len(chosen) // 64 + 1):
                tokens = torch.tensor([sentences[i] for i in batch])
                rows[batch] = model(tokens).last_hidden_state.mean(dim=1).numpy()
    return rows


def _sentences() -> Rows:
    """80,000 x 384: embeddings of distinct sentences from Python packages, which take minutes."""
    return _embed(_sentence_tokens())


BUILDERS: dict[str, Callable[[], Rows]] = {
    "synthetic": _synthetic,
    "sift": _sift,
    "tokens": _tokens,
    "fashion": _fashion,
    "sentences": _sentences,
}


def load(name: str) -> Rows:
    """The named data set, in memory."""
    folder = os.environ.get("ROWFEED_BENCH_DATA") or Path(__file__).parents[1] / "target/bench-data"
    path = Path(folder, f"{name}.npy")
    if not path.exists():
        print(f"building {path}", file=sys.stderr)
        rows = BUILDERS[name]()
        path.parent.mkdir(parents=True, exist_ok=True)
        # An interrupted build must not leave a file that passes for a whole one.
        partial = path.with_name(f"{name}.{os.getpid()}.partial.npy")
        np.save(partial, rows)
        partial.replace(path)
    return np.asarray(np.load(path), np.float32)


if __name__ == "__main__":
    try:
        for name in BUILDERS:
            print(name, load(name).shape)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
