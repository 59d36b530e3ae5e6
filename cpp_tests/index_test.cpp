#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <limits>
#include <string>
#include <vector>

#include "check.hpp"

using rowfeed::Array;
using rowfeed::Index;
using Floats = std::vector<float>;
using Ids = std::vector<int64_t>;

namespace {

template <class T>
std::string packed(std::initializer_list<T> values) {
  return std::string(reinterpret_cast<const char*>(values.begin()), values.size() * sizeof(T));
}

std::string header(const std::string& tag, int64_t rows) {
  return tag + packed<int32_t>({2}) + packed<int64_t>({rows, 0, 0}) + '\1' + packed<int32_t>({1});
}

// IVF2,Flat. The list around (0, 0) has id 7 at (1, 0) and id 3 at (0, 2). That around (8, 8) has
// id 9 at (5, 5).
std::string two_lists() {
  return header("IwFl", 3) + packed<int64_t>({2, 1}) + header("IxF2", 2) + packed<int64_t>({4}) +
         packed<float>({0, 0, 8, 8}) + std::string(9, '\0') + "ilar" + packed<int64_t>({2, 8}) +
         "full" + packed<int64_t>({2, 2, 1}) + packed<float>({1, 0, 0, 2}) +
         packed<int64_t>({7, 3}) + packed<float>({5, 5}) + packed<int64_t>({9});
}

// The file is gone by the time that the index is used.
Index opened(const std::string& bytes) {
  struct File {
    char path[32] = "/tmp/rowfeed-index-XXXXXX";
    ~File() { unlink(path); }
  } file;
  const int descriptor = mkstemp(file.path);
  CHECK(descriptor >= 0);
  CHECK(write(descriptor, bytes.data(), bytes.size()) == static_cast<ssize_t>(bytes.size()));
  close(descriptor);
  return Index::open(file.path);
}

}  // namespace

TEST(an_index_says_what_it_is) {
  const rowfeed_index_info info = opened(two_lists()).info();  // its spec outlives the index
  CHECK(std::string(info.spec) == "IVF2,Flat" && info.metric == ROWFEED_METRIC_L2);
  CHECK(Ids{info.dim, info.count, info.lists, info.code_bytes, info.nprobe, info.ef_search} ==
        Ids{2, 3, 2, 8, 1, 0});
}

TEST(a_search_visits_as_many_lists_as_it_is_told) {
  const Index index = opened(two_lists());
  const Floats queries{3, 4, 8, 8};
  const rowfeed::Neighbors near = index.search(Array(queries.data(), {2, 2}), 2);
  CHECK(near.ids == Ids{3, 7, 9, -1});
  CHECK(near.distances == Floats{13, 20, 18, std::numeric_limits<float>::max()});

  rowfeed::IndexSearchOptions options;
  options.nprobe = 2;
  CHECK(index.search(Floats{3, 4}, 2, options).ids == Ids{9, 3});
  CHECK(index.search(Array(queries.data(), {0, 2}), 2).ids.empty());

  const Floats values{1, 0, 0, 2, 5, 5};
  const rowfeed::Tensor rows(Array(values.data(), {3, 2}));
  const Ids ids{7, 3, 9};
  CHECK(index.recall(rows, Floats{3, 4}, 2, {}, Array(ids).get()) == 0.5);
  CHECK(index.recall(rows, Floats{3, 4}, 2, options, Array(ids).get()) == 1);
}

TEST(a_search_refuses_bad_input) {
  const rowfeed_status invalid = ROWFEED_ERROR_INVALID_ARGUMENT;
  const Index index = opened(two_lists());
  CHECK_ERROR(ROWFEED_ERROR_BAD_FORMAT, "cut short", opened(two_lists().substr(0, 200)));
  CHECK_ERROR(invalid, "k is -1", index.search(Floats{3, 4}, -1));
  CHECK_ERROR(invalid, "queries has shape [3]", index.search(Floats{3, 4, 5}, 1));
  rowfeed::IndexSearchOptions options;
  options.nprobe = -2;
  CHECK_ERROR(invalid, "nprobe is -2", index.search(Floats{3, 4}, 1, options));
  Ids ids(2);
  Floats one(1);
  CHECK_ERROR(invalid, "distances has shape [1]", index.search(Floats{3, 4}, 2, {}, one, ids));
  const Array same_memory(ids.data(), rowfeed::dtype_of<float>(), {2});
  CHECK_ERROR(invalid, "overlap", index.search(Floats{3, 4}, 2, {}, same_memory, ids));
  Floats query{3, 4};
  CHECK_ERROR(invalid, "overlap", index.search(query, 2, {}, query, ids));
}

TEST(equal_files_have_one_checksum_but_each_its_own_id) {
  std::string other = two_lists();
  other.back() = 1;
  const Index index = opened(two_lists());
  const Index same = opened(two_lists());
  CHECK(index.checksum() == same.checksum() && index.checksum() != opened(other).checksum());
  CHECK(index.info().file_id != same.info().file_id);
}
