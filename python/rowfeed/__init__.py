"""The data plane of a training job: shared tables of rows, k-means and samplers."""

from ._cluster import *  # noqa: F403
from ._comm import *  # noqa: F403
from ._cuda import release_scratch as release_scratch
from ._errors import Error as Error
from ._index import Index as Index
from ._index_builder import *  # noqa: F403
from ._library import __version__ as __version__
from ._library import get_threads as get_threads
from ._library import set_threads as set_threads
from ._library import thread_limit as thread_limit
from ._partitioned import *  # noqa: F403
from ._partitioned_books import *  # noqa: F403
from ._paths import get_include as get_include
from ._paths import get_library as get_library
from ._sampler_group import GroupSampler as GroupSampler
from ._sampler_sequence import SequenceSampler as SequenceSampler
from ._store import FeatureStore as FeatureStore
from ._tensor import TensorBuilder as TensorBuilder
from ._tensor import UnifiedTensor as UnifiedTensor
