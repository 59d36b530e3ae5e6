#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "check.hpp"

using rowfeed::Array;
using rowfeed::IndexBlock;
using rowfeed::IndexBuilder;
using rowfeed::Tensor;
using Ids = std::vector<int64_t>;

namespace {

const char* const kSpec = "OPQ1,IVF4_HNSW4,SQ8";

// The points of a 20 by 15 grid, and a folder that lasts as long as they do.
class Grid {
 public:
  Grid() {
    for (int row = 0; row < 300; ++row) {
      const int across = row % 20, down = row / 20;
      values_.insert(values_.end(), {static_cast<float>(across), static_cast<float>(down)});
    }
  }

  Array rows(int64_t start = 0, int64_t stop = 300) const {
    return Array(values_.data() + 2 * start, {stop - start, 2});
  }
  std::string path(const std::string& name) const { return folder_ / name; }
  std::string bytes(const std::string& name) const {
    std::ifstream file(path(name), std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
  }
  Ids nearest(const std::string& name, int64_t row) const {
    return rowfeed::Index::open(path(name)).search(rows(row, row + 1), 1).ids;
  }

 private:
  test::Folder folder_;
  std::vector<float> values_;
};

}  // namespace

TEST(a_build_goes_on_after_a_callback_has_thrown) {
  const Grid grid;
  const Tensor rows(grid.rows());
  rowfeed::build_index(rows, kSpec, grid.path("whole"));
  CHECK(grid.nearest("whole", 123) == Ids{123});

  Ids stops;
  rowfeed::IndexBuilderOptions options;
  options.block_rows = 100;
  const auto run = [&](int64_t fail_at) {
    IndexBuilder builder(kSpec, 2, grid.path("work"), options);
    builder.train(rows);
    builder.add(300, [&](const IndexBlock& block) {
      if (block.start == fail_at) throw rowfeed::Error(ROWFEED_ERROR_IO, "the corpus is gone");
      stops.push_back(block.stop);
      block.set(grid.rows(block.start, block.stop));
    });
    builder.write(grid.path("blocks"));
  };
  CHECK_ERROR(ROWFEED_ERROR_IO, "the corpus is gone", run(200));
  run(-1);
  // The rerun asks for 8 rows of each finished block, and then for the last block.
  CHECK(stops == Ids{100, 200, 8, 108, 300});
  CHECK(grid.bytes("blocks") == grid.bytes("whole"));
}

TEST(an_empty_index_is_filled_with_ids_by_a_builder_that_has_moved) {
  const Grid grid;
  IndexBuilder builder("IVF4,Flat", 2, grid.path("training"));
  builder.train(Tensor(grid.rows()));
  builder.write(grid.path("empty"));

  std::string stages;
  const auto note = [&](const rowfeed_index_progress& progress) {
    stages += progress.stage + std::to_string(progress.done);
    return true;
  };
  builder = IndexBuilder::open(grid.path("empty"), grid.path("adding"), {}, note);
  const Ids ids{70, 80};
  builder.add(Tensor(grid.rows(0, 2)), Array(ids).get());
  builder.add(1, [&](const IndexBlock& block) { block.set(grid.rows(2, 3), Ids{-9}); });
  builder.write(grid.path("full"));
  CHECK(builder.count() == 3 && stages == "add2add1write3");
  CHECK(grid.nearest("full", 1) == Ids{80} && grid.nearest("full", 2) == Ids{-9});
}

TEST(a_builder_refuses_what_cannot_work) {
  const Grid grid;
  const Tensor rows(grid.rows());
  const std::string work = grid.path("work");
  const rowfeed_status invalid = ROWFEED_ERROR_INVALID_ARGUMENT;
  CHECK_ERROR(invalid, "3 does not divide", IndexBuilder("IVF4,PQ3", 2, work).count());
  const auto cancel = [](const rowfeed_index_progress&) { return false; };
  CHECK_ERROR(ROWFEED_ERROR_CANCELLED, "progress",
              rowfeed::build_index(rows, kSpec, grid.path("index"), work, {}, nullptr, cancel));
  CHECK_ERROR(invalid, "is now Flat", IndexBuilder("Flat", 2, work).count());

  IndexBuilder flat("Flat", 2, grid.path("flat"));
  CHECK_ERROR(ROWFEED_ERROR_CANCELLED, "it gave no rows", flat.add(5, [](const IndexBlock&) {}));
  // A callback that ignores the status does not get bad rows in.
  const auto careless = [](void*, int64_t, int64_t, rowfeed_index_block* block) {
    rowfeed_index_block_set(block, nullptr, nullptr);
    return 0;
  };
  const auto add = rowfeed_index_builder_add_blocks;
  CHECK_ERROR(invalid, "read_block(0, 5): rows is NULL",
              rowfeed::check(add(flat.get(), 5, careless, nullptr, nullptr, nullptr)));
  CHECK(add(flat.get(), 5, nullptr, nullptr, nullptr, nullptr) == invalid);
  CHECK(rowfeed_index_builder_train(nullptr, rows.get()) == invalid);
  CHECK(rowfeed_index_builder_write(flat.get(), nullptr) == invalid);
  CHECK(rowfeed_index_builder_new("Flat", 2, work.c_str(), nullptr, nullptr) == invalid);
  CHECK(rowfeed_index_build(rows.get(), nullptr, nullptr, "index", nullptr, nullptr) == invalid);
}

TEST(an_index_of_a_store_has_its_ids) {
  const Grid grid;
  Ids ids(300);
  for (size_t row = 0; row < ids.size(); ++row) ids[row] = 9000 - 7 * static_cast<int64_t>(row);
  rowfeed::StoreOptions options;
  options.ids = ids;
  const rowfeed::Store store(Tensor(grid.rows()), options);
  rowfeed::build_index(store, "Flat", grid.path("built"));
  IndexBuilder builder("Flat", 2, grid.path("work"));
  builder.add(store);
  builder.write(grid.path("added"));
  CHECK(grid.bytes("added") == grid.bytes("built"));
  const rowfeed::Index index = rowfeed::Index::open(grid.path("built"));
  CHECK(index.search(grid.rows(), 1).ids == ids);
  CHECK(index.recall(store, grid.rows(0, 9), 3) == 1);
}

TEST(a_cosine_index_takes_more_rows_and_is_reranked_by_a_tensor_or_a_store) {
  const Grid grid;
  const std::string path = grid.path("index");
  rowfeed::IndexBuilderOptions cosine;
  cosine.metric = ROWFEED_METRIC_COSINE;
  rowfeed::build_index(Tensor(grid.rows(0, 280)), "IVF1,PQ1x1", path, "", cosine);
  CHECK(rowfeed::add_to_index(path, Tensor(grid.rows(280, 300))) == 300);
  const rowfeed::Index index = rowfeed::Index::open(path);
  CHECK(index.info().metric == ROWFEED_METRIC_COSINE);
  CHECK(std::string(index.info().spec) == "L2norm,IVF1,PQ1x1");

  // Only the last point, (19, 14), lies in this direction.
  const std::vector<float> query{1.9F, 1.4F};
  const Tensor all(grid.rows());
  const rowfeed::Store store(all);
  rowfeed::IndexSearchOptions options;
  options.candidates = 300;
  options.rerank_tensor = all.get();
  CHECK(index.search(query, 1).ids != Ids{299});
  CHECK(index.search(query, 1, options).ids == Ids{299});
  options.rerank_store = store.get();
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "pass one of them", index.search(query, 1, options));
  options.rerank_tensor = nullptr;
  CHECK(index.search(query, 1, options).ids == Ids{299});
  CHECK(rowfeed::add_to_index(path, store) == 600 && index.info().count == 300);
}
