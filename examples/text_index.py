"""Embeds text on every rank, indexes it by cosine similarity, and answers a query.

    pip install transformers
    torchrun --standalone --nproc-per-node 2 examples/text_index.py /tmp/text-index \
        "How do I catch an exception?"

The text is Python's own help topics, or the .txt, .md and .rst files under --text. Kill it at any
moment and run it again, on any number of ranks: of the finished blocks, only a few passages are
embedded again, to check that the model is the same.
"""

import argparse
import hashlib
import os
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import rowfeed
import torch
import torch.distributed as dist
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DIM = 384
PASSAGE_WORDS = 80
BATCH = 32
BLOCK_ROWS = 256
ROWS_PER_LIST = 40


def read_passages(folder: Path | None) -> dict[str, str]:
    """Each distinct passage and where it is from, in the same order on every rank."""
    texts = topics
    if folder is not None:
        paths = (path for path in folder.rglob("*") if path.suffix in {".txt", ".md", ".rst"})
        texts = {
            str(path.relative_to(folder)): path.read_text("utf-8", errors="replace")
            for path in paths
            if path.is_file()
        }
    passages: dict[str, str] = {}
    for name, text in sorted(texts.items()):
        words: list[str] = []
        for paragraph in text.split("\n\n"):
            words += paragraph.split()
            while len(words) >= PASSAGE_WORDS // 2:
                passages.setdefault(" ".join(words[:PASSAGE_WORDS]), name)
                del words[:PASSAGE_WORDS]
        if words:
            passages.setdefault(" ".join(words), name)
    return passages


class Embedder:
    def __init__(self, device: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModel.from_pretrained(MODEL).to(device).eval()

    @torch.inference_mode()
    def __call__(self, texts: list[str]) -> torch.Tensor:
        """The mean of each text's tokens."""
        means = []
        for start in range(0, len(texts), BATCH):
            batch = texts[start : start + BATCH]
            tokens = self.tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
            states = self.model(**tokens.to(self.model.device)).last_hidden_state
            mask = tokens["attention_mask"][..., None]
            means.append((states * mask).sum(dim=1) / mask.sum(dim=1))
        return torch.cat(means)


def build(texts: list[str], embed: Embedder, folder: Path, comm: rowfeed.Communicator) -> None:
    lists = max(1, round(len(texts) ** 0.5 / 4))
    builder = rowfeed.IndexBuilder(
        f"IVF{lists},SQfp16", DIM, folder, metric="cosine", comm=comm, block_rows=BLOCK_ROWS
    )
    # Every rank, in every run, must train on the same rows, and a model need not give the same
    # bits twice. So the sample is embedded once, and kept.
    digest = hashlib.sha256("\n".join([MODEL, *texts]).encode()).hexdigest()[:16]
    sample = folder / f"sample-{digest}.npy"
    with comm.agree():
        if comm.rank == 0 and not sample.exists():
            picked = texts[:: max(1, len(texts) // (lists * ROWS_PER_LIST))]
            np.save(folder / "partial.npy", embed(picked).cpu().numpy())
            (folder / "partial.npy").replace(sample)
    builder.train(sample)

    def read_block(start: int, stop: int) -> torch.Tensor:
        print(f"rank {comm.rank} embeds passages {start} to {stop}\n", end="", flush=True)
        return embed(texts[start:stop])

    builder.add(len(texts), read_block, fingerprint=digest)
    builder.write(folder / "text.index")


def main() -> None:
    parser = argparse.ArgumentParser(description="Indexes text, and answers a query.")
    parser.add_argument("folder", type=Path, help="for the work and the index")
    parser.add_argument("query")
    parser.add_argument("--text", type=Path, help="a folder of text (default: Python's help)")
    arguments = parser.parse_args()
    passages = read_passages(arguments.text)
    if not passages:
        parser.error(f"there is no .txt, .md or .rst file with any text under {arguments.text}")

    dist.init_process_group("gloo")
    comm = rowfeed.Communicator.from_torch()
    texts = list(passages)
    with comm.agree():
        embed = Embedder(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    build(texts, embed, arguments.folder, comm)

    if comm.rank == 0:
        index = rowfeed.Index.open(arguments.folder / "text.index")
        cosines, ids = index.search(embed([arguments.query])[0], 3)
        print(f"Of {len(index)} passages, the nearest to {arguments.query!r}:")
        for cosine, row in zip(cosines.tolist(), ids.tolist(), strict=True):
            if row >= 0:
                print(f"{cosine:.2f} {passages[texts[row]]}: {textwrap.shorten(texts[row], 200)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
