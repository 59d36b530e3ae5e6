"""Tables in the formats that the library does not parse: Parquet, Arrow, Hugging Face's, PyTorch's.

Each file or Arrow object becomes a `Source`, which has named columns. Rows that lie whole in a file
are handed to the library as extents of that file. Others are decoded into shared memory, a block at
a time. PyArrow is imported only when it is needed, and PyTorch never.

- `source`: what a source is, and which of its columns is meant.
- `tensors`, `mappings`: NumPy views as C tensors, and the files that they lie in.
- `native`, `pytorch`, `arrow`, `parquet`: the sources. The last two use `arrow_columns`.
- `hugging_face`, `find`: from what a caller has passed to its sources.
- `decode`, `load`: from sources to one tensor, and to ids.
- `text`: CSV and TSV, which only `rowfeed convert` reads.
"""

from .find import find_sources as find_sources
from .find import has_columns as has_columns
from .find import is_columnar as is_columnar
from .find import is_foreign_name as is_foreign_name
from .find import list_shards as list_shards
from .load import load_ids as load_ids
from .load import load_rows as load_rows
from .load import open_path as open_path
from .mappings import memmap_tensor as memmap_tensor
from .native import NativeFile as NativeFile
from .source import Progress as Progress
from .source import Source as Source
from .source import pick_column as pick_column
from .tensors import Rows as Rows
