"""The folders that `save_to_disk` of Hugging Face's `datasets` writes.

Their `state.json` lists the Arrow files in order. Other Arrow files beside those are the caches of
later calls, such as `map`, and hold no rows of the data set.
"""

import json
import os

from .._errors import ArgumentError, FormatError


def data_files(folder: str) -> list[str] | None:
    """The Arrow files of a saved data set, or None if the folder is none."""
    if os.path.isfile(splits := os.path.join(folder, "dataset_dict.json")):
        names = _read_names(splits, "splits")
        if len(names) != 1:
            example = os.path.join(folder, names[0] if names else "train")
            raise ArgumentError(f"{folder} holds the splits {names}; open one, such as {example}")
        folder = os.path.join(folder, names[0])
    state = os.path.join(folder, "state.json")
    if not (os.path.isfile(state) and os.path.isfile(os.path.join(folder, "dataset_info.json"))):
        return None
    names = _read_names(state, "_data_files")
    if not names:
        raise FormatError(f"{state} lists no files")
    return [os.path.join(folder, name) for name in names]


def _read_names(path: str, key: str) -> list[str]:
    """The names of files or folders that a JSON file lists, which must lie beside it."""
    try:
        with open(path, "rb") as file:
            entries = json.load(file)[key]
        names = [entry["filename"] if isinstance(entry, dict) else entry for entry in entries]
        if any(name != os.path.basename(name) or name in ("", "..") for name in names):
            raise ValueError("it names a file outside its folder")
    except (KeyError, OSError, TypeError, ValueError) as cause:
        raise FormatError(f"{path}: it is damaged: {cause!r}") from None
    return names
