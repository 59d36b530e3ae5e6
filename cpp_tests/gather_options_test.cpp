#include <algorithm>
#include <thread>

#include "check.hpp"

namespace {

constexpr rowfeed_dtype kFloat = rowfeed::dtype_of<float>();

// Ids 10, 20 and 30, with rows of two doubles.
rowfeed::Store doubles() {
  const std::vector<double> values{1, 2, 3, 4, 5, 6};
  rowfeed::StoreOptions options;
  options.ids = std::vector<int64_t>{10, 20, 30};
  return rowfeed::Store(rowfeed::Tensor({values.data(), {3, 2}}), options);
}

rowfeed::GatherOptions floats_or_nines() {
  return rowfeed::GatherOptions().convert_to(kFloat).fill_with(9);
}

}  // namespace

TEST(a_lookup_converts_fills_and_writes_some_columns) {
  const rowfeed::Store store = doubles();
  const std::vector<int64_t> ids{30, -1, 10};
  const std::vector<float> expected{0, 5, 6, 0, 9, 9, 0, 1, 2};
  const rowfeed::Book book = rowfeed::Book::ranges({0, 40});
  const rowfeed::PartitionedStore parts({{"x", store, book}}, nullptr);
  std::vector<float> batch(9);
  const rowfeed::Output columns(&batch[1], kFloat, {3, 2}, {3, 1});
  const std::vector<std::function<void()>> ways{
      [&] { store.lookup(ids, floats_or_nines(), columns); },
      [&] { store.gather_async(ids, floats_or_nines()).read(columns); },
      [&] { parts.gather_async("x", ids, floats_or_nines()).read(columns); },
      [&] { parts.lookup({{"x", ids, columns}}, {floats_or_nines()}); }};
  for (const auto& fill : ways) {
    std::fill(batch.begin(), batch.end(), 0.0F);
    fill();
    CHECK(batch == expected);
  }
  CHECK_ERROR(ROWFEED_ERROR_BAD_DTYPE, "the result is float64", store.gather(ids, columns));
  CHECK(store.find(ids) == std::vector<int64_t>{2, -1, 0} && store.contains(20) &&
        !store.contains(2));
}

TEST(a_loaders_tables_fill_the_columns_of_one_batch) {
  const rowfeed::Store store = doubles();
  rowfeed::Loader loader(
      [](const rowfeed::BatchIds& batch) { batch.set(std::vector<int64_t>{20, 1}); });
  const std::vector<float> values{7, 8};
  loader.add(store, "a", floats_or_nines()).add(rowfeed::Tensor(values), "b", floats_or_nines());
  std::vector<rowfeed::Batch> batch;
  CHECK(loader.join_columns(2).next(batch) && batch.size() == 1 && batch[0].rows().shape[1] == 3);
  const auto* first = static_cast<const float*>(batch[0].data());
  CHECK(std::vector<float>(first, first + 6) == std::vector<float>{3, 4, 9, 9, 9, 8});
}

TEST(threads_fill_a_builder_in_place_and_cannot_change_the_finished_table) {
  rowfeed::TensorBuilder builder({4}, kFloat);
  std::vector<float*> lent(4);
  std::vector<std::thread> threads;
  threads.reserve(lent.size());
  for (size_t row = 0; row < lent.size(); ++row) {
    threads.emplace_back([&, row] {
      builder.fill(static_cast<int64_t>(row), static_cast<int64_t>(row) + 1, [&](void* data) {
        lent[row] = static_cast<float*>(data);
        *lent[row] = static_cast<float>(row);
      });
    });
  }
  for (std::thread& thread : threads) thread.join();
  const rowfeed::Tensor table = builder.finish();
  *lent[2] = -1;
  std::vector<float> out(4);
  table.gather(std::vector<int64_t>{0, 1, 2, 3}, out);
  CHECK(out == std::vector<float>{0, 1, 2, 3});
}
