"""The data plane of a training job: shared tables, samplers, graphs, clustering and indexes.

The work is done by the C library, which cffi loads as `_native`. This package converts arguments
and results, and adapts to Python's own tools: pickle, multiprocessing, loaders and trainers. Its
modules, in reading order:

- `_errors`, `_library`: exceptions, and how a C function is called. `_paths`: where the library and
  its headers are.
- `_strings`: string ids. `_formats`: Parquet, Arrow and PyTorch files, as C tensors.
- `_arrays`, with `_dtypes`, `_plain_arrays`, `_producers`, `_cuda` and `_in_flight`: arrays as C
  sees them.
- `_handle`: a C object, and the arrays that it borrows.
- `_fetch` and `_fetch_output`: a lookup in the background, as a future.
- `_gather_options`, `_quick_gather`, `_table`, then `_tensor` and `_store`: tables. `_pickles` and
  `_multiprocessing` send them. `_builder` and `_writer` make them block by block.
- `_comm`, with an engine in each `_comm_*` module, and `_ctrl_c`: collectives between ranks.
- `_arguments`, `_kmeans_result`, then `_cluster`: k-means. `_duplicates`: near-duplicates. `_index`
  and `_index_builder`: indexes.
- `_sampler`, then the `_sampler_*` modules: samplers, and how they follow loaders and trainers.
- `_partitioned`, then the `_partitioned_*` modules: tables over many ranks.
- `_graph_types`, `_graph_sample`, then `_graph`: graphs, and samples of their neighbourhoods.
- `_loader_sources`, the other `_loader_*` modules, then `_loader`: batches looked up ahead.
- `torch`: the operator. `compat` and `pyg`, with the `_compat_*` and `_pyg_*` modules: other
  libraries' interfaces. `_cli`: the command.
"""

from ._builder import TensorBuilder as TensorBuilder
from ._cluster import *  # noqa: F403
from ._comm import *  # noqa: F403
from ._cuda import release_scratch as release_scratch
from ._duplicates import *  # noqa: F403
from ._errors import Error as Error
from ._graph import *  # noqa: F403
from ._index import Index as Index
from ._index_builder import *  # noqa: F403
from ._library import __version__ as __version__
from ._library import get_threads as get_threads
from ._library import set_threads as set_threads
from ._library import thread_limit as thread_limit
from ._loader import Columns as Columns
from ._loader import Loader as Loader
from ._partitioned import *  # noqa: F403
from ._partitioned_books import *  # noqa: F403
from ._paths import get_include as get_include
from ._paths import get_library as get_library
from ._sampler_group import GroupSampler as GroupSampler
from ._sampler_sequence import SequenceSampler as SequenceSampler
from ._sampler_streams import MixtureSampler as MixtureSampler
from ._sampler_streams import TokenSampler as TokenSampler
from ._sampler_streams import WeightedSampler as WeightedSampler
from ._store import FeatureStore as FeatureStore
from ._tensor import UnifiedTensor as UnifiedTensor
from ._writer import TableWriter as TableWriter
