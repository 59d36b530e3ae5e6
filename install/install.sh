# The body of `make install`, whose variables come through the environment. $1 is the library.
set -eu
umask 022
fail() { printf 'make install: %s\n' "$1" >&2; exit 1; }

[ -f "$1" ] || fail "$1 is not built, and cargo is not on the PATH; run make library first"
case $ROWFEED_PREFIX in
  '') fail "PREFIX is empty; for the root, give /" ;;
  \~ | \~/*) ROWFEED_PREFIX=$HOME${ROWFEED_PREFIX#?} ;;  # not every shell expands PREFIX=~/x
  /*) ;;
  *) ROWFEED_PREFIX=$PWD/$ROWFEED_PREFIX ;;
esac
case /${ROWFEED_LIBDIR%/}/ in
  *//* | */./* | */../*) fail "LIBDIR is '$ROWFEED_LIBDIR', but must be a folder under PREFIX, such as lib64" ;;
esac
prefix=$ROWFEED_DESTDIR$ROWFEED_PREFIX
lib=$prefix/${ROWFEED_LIBDIR%/}
up=$(printf '%s\n' "${ROWFEED_LIBDIR%/}" | sed 's|[^/][^/]*|..|g')
version=$(sed -n '/^version = /{s/.*"\(.*\)"/\1/p;q;}' Cargo.toml)

mkdir -p -- "$prefix/include/rowfeed" "$prefix/share/doc/rowfeed" "$lib/pkgconfig" "$lib/cmake/rowfeed"
install -m 644 -- include/*.h include/*.hpp "$prefix/include"
install -m 644 -- include/rowfeed/*.h include/rowfeed/*.hpp "$prefix/include/rowfeed"
install -m 644 -- LICENSE "$prefix/share/doc/rowfeed"
install -m 755 -- "$1" "$lib/librowfeed.so.1"
ln -sf -- librowfeed.so.1 "$lib/librowfeed.so"
fill() { sed "s|@UP@|$up|; s|@VERSION@|$version|" "install/$1" >"$lib/$2/$1"; }
fill rowfeed.pc pkgconfig
fill rowfeedConfig.cmake cmake/rowfeed
fill rowfeedConfigVersion.cmake cmake/rowfeed
printf 'Installed rowfeed %s in %s\n' "$version" "$prefix"
