"""Where the package keeps what C and C++ code needs."""

from pathlib import Path

_PACKAGE = Path(__file__).absolute().parent


def get_include() -> str:
    """The folder that has rowfeed.h, rowfeed.hpp and the other headers."""
    return str(_PACKAGE / "include")


def get_library() -> str:
    """The path of the shared library that this package has loaded, whose SONAME is
    librowfeed.so.1."""
    return str(_PACKAGE / "_native" / "lib_native.so")
