/*
 * For a program that loads rowfeed at run time in place of linking it: a table of all the functions
 * of rowfeed.h, each under its name without `rowfeed_`. It is C99, and C++11 without exceptions.
 *
 *   rowfeed_api api;
 *   if (rowfeed_api_load(&api, NULL) != ROWFEED_OK) fail(api.error);
 *   api.store_gather(store, &ids, &out, NULL);
 *
 * With a glibc older than 2.34, link with -ldl. rowfeed_dlopen.hpp does this for the C++ wrapper.
 */
#ifndef ROWFEED_DLOPEN_H
#define ROWFEED_DLOPEN_H

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "rowfeed.h"
#include "rowfeed/functions.h"

/* NOLINTBEGIN(modernize-use-nullptr): this is C too. */

/*
 * A pointer to each function, under its name without `rowfeed_`. Its layout changes with the
 * header, so do not pass it to code that was built against another.
 */
typedef struct rowfeed_api {
#define ROWFEED_FIELD(result, name, parameters, arguments) result(*name) parameters;
  ROWFEED_FOR_EACH_FUNCTION(ROWFEED_FIELD)
#undef ROWFEED_FIELD
  /* What dlopen gave. The library stays in memory even if that is closed. */
  void* library;
  /* Why the load has failed, or "". */
  char error[512];
} rowfeed_api;

/* Fills the table from a library that is open. Gives the first function that it lacks, or NULL. */
static inline const char* rowfeed_api_find_all(rowfeed_api* api, void* library) {
  static const struct {
    const char* name;
    size_t offset;
  } fields[] = {
#define ROWFEED_FIELD(result, name, parameters, arguments) \
  {"rowfeed_" #name, offsetof(rowfeed_api, name)},
      ROWFEED_FOR_EACH_FUNCTION(ROWFEED_FIELD)
#undef ROWFEED_FIELD
  };
  for (size_t i = 0; i < sizeof fields / sizeof fields[0]; ++i) {
    void* address = dlsym(library, fields[i].name);
    if (address == NULL) return fields[i].name;
    /* ISO C has no cast from this pointer to a function's. */
    memcpy((char*)api + fields[i].offset, (const void*)&address, sizeof address);
  }
  return NULL;
}

/*
 * Opens the library at `path`, and fills the whole table. With NULL it is the librowfeed.so.1 that
 * the process has loaded, such as Python's, or else the one on the loader's search path.
 *
 * It returns ROWFEED_ERROR_NOT_FOUND if the library cannot be opened, and ROWFEED_ERROR_BAD_FORMAT
 * if it is older than this header or is not rowfeed. Then every function is NULL, and api->error
 * says why.
 */
static inline rowfeed_status rowfeed_api_load(rowfeed_api* api, const char* path) {
  const char* file = path != NULL ? path : "librowfeed.so.1";
  if (api == NULL) return ROWFEED_ERROR_INVALID_ARGUMENT;
  memset(api, 0, sizeof *api);

  void* library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
  if (library == NULL) {
    snprintf(api->error, sizeof api->error,
             "cannot load rowfeed (%.400s); give its path, or in Python import rowfeed first",
             dlerror());
    return ROWFEED_ERROR_NOT_FOUND;
  }

  const char* missing = rowfeed_api_find_all(api, library);
  if (missing == NULL && api->abi_version() == ROWFEED_ABI_VERSION) {
    api->library = library;
    return ROWFEED_OK;
  }
  memset(api, 0, sizeof *api);
  snprintf(api->error, sizeof api->error,
           "%.300s has no %.100s; this program needs rowfeed " ROWFEED_VERSION
           " or later, with ABI %d",
           file, missing != NULL ? missing : "matching ABI", (int)ROWFEED_ABI_VERSION);
  dlclose(library);
  return ROWFEED_ERROR_BAD_FORMAT;
}

/* NOLINTEND(modernize-use-nullptr) */

#endif /* ROWFEED_DLOPEN_H */
