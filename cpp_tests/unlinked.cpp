// The C++ wrapper in a program that does not link the library. It is C++20, for std::span.
// main.cpp, its other file, does not include rowfeed_dlopen.hpp.
#include <cstdlib>
#include <rowfeed_dlopen.hpp>
#include <span>

#include "check.hpp"

static_assert(std::is_convertible_v<std::span<float>, rowfeed::Output>);
static_assert(std::is_convertible_v<std::span<const float>, rowfeed::Array>);
static_assert(!std::is_convertible_v<std::span<const float>, rowfeed::Output>);

TEST(the_library_loads_after_failures_and_then_takes_spans) {
  const char* path = std::getenv("ROWFEED_TEST_LIBRARY");
  CHECK(path != nullptr);
  const rowfeed::Store empty;  // which needs no library
  CHECK_ERROR(ROWFEED_ERROR_NOT_FOUND, "./absent.so", rowfeed::load_library("./absent.so"));
  CHECK_ERROR(ROWFEED_ERROR_BAD_FORMAT, "has no rowfeed_", rowfeed::load_library("libm.so.6"));
  rowfeed::load_library(path);
  rowfeed::load_library(path);
  rowfeed::load_library();
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "another rowfeed is in use",
              rowfeed::load_library("libm.so.6"));

  const std::vector<float> values{0, 1, 2, 3, 4, 5};
  const rowfeed::Store store(rowfeed::Tensor({values.data(), {3, 2}}));
  const std::vector<int32_t> ids{9, 2, 0};
  std::vector<float> out(6, -1);
  store.gather(std::span(ids).subspan(1), std::span(out).subspan<1, 4>());
  CHECK(out == std::vector<float>{-1, 4, 5, 0, 1, -1});
  CHECK_ERROR(ROWFEED_ERROR_BAD_ID, "ids[0] is 9", store.gather(std::span(ids)));
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "is const",
              store.gather({0, 1, 2}, rowfeed::Array(std::span(values))));
}
