// Handles as members: empty, copied, moved and borrowed. And what objects say about themselves.
#include <atomic>
#include <cmath>
#include <thread>

#include "check.hpp"

namespace {

using Ids = std::vector<int64_t>;
using Values = std::vector<float>;

constexpr rowfeed_status kInvalid = ROWFEED_ERROR_INVALID_ARGUMENT;

// Its rows are {0}, {1}, {10} and {11}, and it holds `owner` for as long as it reads them.
rowfeed::Tensor four_rows(std::shared_ptr<const void> owner = nullptr) {
  static const float values[] = {0, 1, 10, 11};
  return rowfeed::Tensor::borrow({values, {4, 1}}, std::move(owner));
}

template <class Wrapper>
void check_empty() {
  static_assert(std::is_nothrow_move_constructible<Wrapper>::value, "a vector moves it");
  static_assert(!std::is_convertible<Wrapper, int>::value, "it is a bool only in conditions");
  const Wrapper empty;
  Wrapper copy = empty;
  copy = empty;
  CHECK(!empty && !copy && copy.get() == nullptr);
  CHECK_ERROR(kInvalid, "is NULL", rowfeed::borrow<Wrapper>(empty.get()));
}

template <class Wrapper>
void check_shared(Wrapper first) {
  check_empty<Wrapper>();
  const auto* handle = first.get();
  Wrapper second;
  second = first;
  first = Wrapper();
  const auto third = rowfeed::borrow<Wrapper>(reinterpret_cast<intptr_t>(handle));
  CHECK(second && second.get() == handle && third.get() == handle);
}

}  // namespace

TEST(every_class_is_empty_by_default_and_shared_by_a_copy) {
  const test::Folder folder;
  const rowfeed::Tensor rows = four_rows();
  const rowfeed::Store store(rows);
  const rowfeed::Book book = rowfeed::Book::ranges({0, 4});
  const rowfeed::GroupSampler sampler(Ids{0, 0, 1, 1});
  rowfeed::build_index(rows, "Flat", folder / "index");
  check_shared(four_rows());
  check_shared(rowfeed::Store(rows));
  check_shared(rowfeed::Buffer(0));
  check_shared(rowfeed::TensorBuilder({1}, ROWFEED_INT8));
  check_shared(rowfeed::TableWriter(folder / "rows.npy", ROWFEED_INT8, {}));
  check_shared(store.gather_async({0}));
  check_shared(book);
  check_shared(rowfeed::PartitionedStore({{"x", store, book}}, nullptr));
  check_shared(rowfeed::Assigner(rows));
  check_shared(rowfeed::KMeans(rows, 2));
  check_shared(rowfeed::Index::open(folder / "index"));
  check_shared(rowfeed::IndexBuilder("Flat", 1, folder / "work"));
  check_shared(sampler);
  check_shared(rowfeed::SequenceSampler(Ids{0, 0, 1, 1}));
  check_shared(rowfeed::Loader(sampler));
  check_empty<rowfeed::Batch>();
  check_empty<rowfeed::Communicator>();
}

TEST(a_call_on_an_empty_handle_throws) {
  CHECK_ERROR(kInvalid, "store is NULL", rowfeed::Store().gather({0}));
  CHECK_ERROR(kInvalid, "assigner is NULL", rowfeed::Assigner().assign(Values{0}));
  CHECK_ERROR(kInvalid, "builder is NULL", rowfeed::IndexBuilder().add(four_rows()));
  std::vector<rowfeed::Batch> batches;
  CHECK_ERROR(kInvalid, "loader is NULL", rowfeed::Loader().next(batches));
}

TEST(an_object_goes_with_its_last_reference) {
  const auto owner = std::make_shared<int>();
  rowfeed_store* theirs = rowfeed::Store(four_rows(owner)).release();
  rowfeed::borrow<rowfeed::Store>(theirs).gather({0});
  auto ours = rowfeed::borrow<rowfeed::Store>(theirs);
  rowfeed_store_free(theirs);

  const rowfeed::Store& same = ours;
  ours = same;
  CHECK(ours.gather<float>({2}) == Values{10} && ours.stats().host_hits == 2);
  CHECK(owner.use_count() == 2);
  ours = rowfeed::Store();
  CHECK(owner.use_count() == 1);
}

TEST(threads_copy_and_drop_one_handle) {
  const auto owner = std::make_shared<int>();
  std::atomic<int> right{0};
  std::vector<std::thread> threads;
  {
    const rowfeed::Tensor rows = four_rows(owner);
    for (int i = 0; i < 4; ++i) {
      threads.emplace_back([rows, &right] {
        for (int round = 0; round < 20; ++round) {
          const std::vector<rowfeed::Tensor> copies(500, rows);
          right += copies.back().gather<float>({3}) == Values{11} ? 1 : 0;
        }
      });
    }
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(right == 80 && owner.use_count() == 1);
}

TEST(a_copy_keeps_the_callbacks_of_its_original) {
  rowfeed::Loader loader;
  rowfeed::IndexBuilder builder;
  const test::Folder folder;
  int reports = 0;
  {
    const rowfeed::Loader first([](const rowfeed::BatchIds& batch) {
      if (batch.step > 0) throw std::domain_error("planted");
      batch.set({3});
    });
    loader = first;
    const rowfeed::IndexBuilder second(
        "Flat", 1, folder / "work", {},
        [&](const rowfeed_index_progress&) { return ++reports > 0; });
    builder = second;
  }
  std::vector<rowfeed::Batch> batches;
  CHECK(loader.add(four_rows()).next(batches) && *static_cast<float*>(batches[0].data()) == 11);
  CHECK(batches[0].dtype() == ROWFEED_FLOAT32 && batches[0].shape() == rowfeed::Shape{1, 1});
  std::string thrown;
  try {
    loader.next(batches);
  } catch (const std::domain_error& error) {
    thrown = error.what();
  }
  CHECK(thrown == "planted");

  builder.add(four_rows());
  rowfeed::borrow<rowfeed::IndexBuilder>(builder.get()).add(four_rows());
  CHECK(reports > 0 && builder.count() == 8);
}

TEST(clustering_reports_its_options_without_the_callers_pointers) {
  rowfeed::Assigner assigner;
  rowfeed::KMeans kmeans;
  {
    const std::vector<int32_t> devices{ROWFEED_ON_CPU};
    rowfeed::AssignerOptions options;
    options.metric = ROWFEED_METRIC_INNER_PRODUCT;
    options.weights = Values{1, 1, 1, 1};
    options.devices = devices.data();
    options.device_count = 1;
    assigner = rowfeed::Assigner(four_rows(), options);
    rowfeed::KMeansOptions fit;
    fit.seed = 7;
    fit.iterations = 3;
    kmeans = rowfeed::KMeans(four_rows(), 2, fit, [](const rowfeed_kmeans_stats&) { return true; });
  }
  const rowfeed_assigner_options options = assigner.options();
  CHECK(options.metric == ROWFEED_METRIC_INNER_PRODUCT && options.weights == nullptr);
  CHECK(options.device_count == 1 && options.devices[0] == ROWFEED_ON_CPU);
  CHECK(assigner.shape() == rowfeed::Shape{4, 1} && assigner.dtype() == ROWFEED_FLOAT32);
  const rowfeed_kmeans_options fit = kmeans.options();
  CHECK(fit.seed == 7 && fit.iterations == 3 && fit.restarts == 1);
  CHECK(fit.progress == nullptr && fit.progress_context == nullptr && fit.devices == nullptr);
}

TEST(stores_builders_and_loaders_report_their_options) {
  const test::Folder folder;
  rowfeed::StoreOptions halves;
  halves.storage = ROWFEED_STORAGE_F16;
  CHECK(rowfeed::Store(four_rows(), halves).options().storage == ROWFEED_STORAGE_F16);
  rowfeed::Store(four_rows()).save(folder / "rows.npy");
  rowfeed::StoreOptions cached;
  cached.host_bytes = 9;  // two whole rows
  CHECK(rowfeed::Store::open(folder / "rows.npy", nullptr, cached).options().host_bytes == 8);

  rowfeed::IndexBuilderOptions building;
  building.metric = ROWFEED_METRIC_INNER_PRODUCT;
  building.seed = 9;
  CHECK(rowfeed::IndexBuilder("Flat", 1, folder / "new", building).options().seed == 9);
  rowfeed::build_index(four_rows(), "Flat", folder / "index", "", building);
  const auto opened = rowfeed::IndexBuilder::open(folder / "index", folder / "more");
  CHECK(opened.options().metric == ROWFEED_METRIC_INNER_PRODUCT);

  rowfeed::Loader::Options loading;
  loading.ahead = 5;
  loading.timeout = INFINITY;
  const auto found = rowfeed::Loader(rowfeed::GroupSampler::from_count(4), loading).options();
  CHECK(found.ahead == 5 && found.device == -1 && std::isinf(found.timeout));
}
