"""The GraphSAGE example, under the real launcher."""

import contextlib
import io
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import rowfeed
import rowfeed.pyg  # before the ranks fork, so that they need not import PyG
import torch
from ranks import on_ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "graphsage.py"
NODES, CLASSES, EPOCHS = 601, 4, 8
OPTIONS = ["--train=350", "--test=201", f"--epochs={EPOCHS}", "--workers=2"]


def write_graph(folder):
    """Neighbours share a class. A node's own features tell it only half of the time."""
    random = np.random.default_rng(0)
    labels = np.arange(NODES) % CLASSES
    hints = np.where(random.random(NODES) < 1 / 3, labels, random.integers(CLASSES, size=NODES))
    features = np.eye(CLASSES, 12)[hints] + 0.05 * random.random((NODES, 12))
    targets = np.repeat(np.arange(NODES - 1), 20)  # the last node has no neighbour
    sources = labels[targets] + CLASSES * random.integers(NODES // CLASSES, size=len(targets))
    np.save(folder / "features.npy", features.astype(np.float32))
    np.save(folder / "labels.npy", labels)
    np.save(folder / "edges.npy", [sources, targets])


def under_torchrun(folder):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run(
        [*launcher, "--local-addr=127.0.0.1", EXAMPLE, folder, *OPTIONS],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def with_plain_data(_comm, folder):
    """On forked ranks, which have a process group already and need not import PyTorch again."""
    torch.distributed.init_process_group = lambda _backend: None
    rowfeed.FeatureStore = None
    sys.argv = [str(EXAMPLE), str(folder), *OPTIONS, "--plain"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return printed.getvalue()


def test_it_learns_from_neighbours_with_the_losses_of_a_plain_data_object(tmp_path):
    write_graph(tmp_path)
    printed = under_torchrun(tmp_path)
    assert printed == on_ranks(2, with_plain_data, tmp_path)[0]
    losses = list(map(float, re.findall(r"loss (\S+)", printed)))
    assert len(losses) == EPOCHS and losses[-1] < losses[0] / 2
    assert float(re.search(r"test accuracy (\S+)%", printed)[1]) > 85
