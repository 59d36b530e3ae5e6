// rowfeed.hpp for a program or an extension that does not link the library.
//
// It defines each function of rowfeed.h as a call through the table of rowfeed_dlopen.h, which the
// first call fills. It is enough that one source file includes it. The definitions are hidden, so
// each shared object has its own.
#ifndef ROWFEED_DLOPEN_HPP
#define ROWFEED_DLOPEN_HPP

#include "rowfeed.hpp"
#include "rowfeed_dlopen.h"

#define ROWFEED_HIDDEN __attribute__((visibility("hidden")))

namespace rowfeed {
namespace detail {

ROWFEED_HIDDEN inline rowfeed_api loaded_api(const char* path) {
  rowfeed_api api;
  const rowfeed_status status = rowfeed_api_load(&api, path);
  if (status != ROWFEED_OK) throw Error(status, api.error);
  return api;
}

// Only the first call that succeeds uses `path`.
ROWFEED_HIDDEN inline const rowfeed_api& api(const char* path = nullptr) {
  static const rowfeed_api table = loaded_api(path);
  return table;
}

}  // namespace detail

// Loads the library now, as rowfeed_api_load does. After a failure it may be called again. Without
// it, the first call of any function loads the library, and throws if it cannot.
ROWFEED_HIDDEN inline void load_library(const char* path = nullptr) {
  void* const in_use = detail::api(path).library;
  if (!path) return;
  void* const wanted = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
  if (wanted) dlclose(wanted);
  if (wanted != in_use) {
    throw Error(ROWFEED_ERROR_INVALID_ARGUMENT,
                std::string("cannot load ") + path +
                    ", since another rowfeed is in use; call load_library before all else");
  }
}

}  // namespace rowfeed

#define ROWFEED_FORWARD(result, name, parameters, arguments)                                \
  extern "C" ROWFEED_HIDDEN __attribute__((used)) inline result rowfeed_##name parameters { \
    return rowfeed::detail::api().name arguments;                                           \
  }
ROWFEED_FOR_EACH_FUNCTION(ROWFEED_FORWARD)
#undef ROWFEED_FORWARD
#undef ROWFEED_HIDDEN

#endif  // ROWFEED_DLOPEN_HPP
