#include <unistd.h>

#include <cstdio>

#include "check.hpp"

namespace {

using Ids = std::vector<int64_t>;
using Batches = std::vector<rowfeed::Batch>;

constexpr int64_t kRows = 100;

// Row i is factor * i.
rowfeed::Tensor multiples(int64_t factor) {
  Ids values(kRows);
  for (int64_t i = 0; i < kRows; ++i) values[static_cast<size_t>(i)] = factor * i;
  return rowfeed::Tensor(rowfeed::Array(values));
}

bool holds_multiples(const rowfeed::Batch& batch, int64_t factor) {
  const auto* rows = static_cast<const int64_t*>(batch.data());
  const Ids ids = batch.ids();
  return std::equal(ids.begin(), ids.end(), rows,
                    [=](int64_t id, int64_t row) { return row == factor * id; });
}

rowfeed::GroupSampler sampler_of_eights() {
  rowfeed::GroupSampler::Options options;
  options.batch_size = 8;
  return rowfeed::GroupSampler::from_count(kRows, options);
}

// The ids up to the end of the epoch, after a check of their rows in a table of tens.
Ids rest_of(rowfeed::Loader& loader) {
  Ids all;
  for (Batches batch; loader.next(batch);) {
    CHECK(holds_multiples(batch[0], 10));
    for (const int64_t id : batch[0].ids()) all.push_back(id);
  }
  return all;
}

}  // namespace

TEST(a_file_is_prefetched_and_gathered_in_the_background) {
  const std::string path = P_tmpdir "/rowfeed-loader-" + std::to_string(getpid()) + ".safetensors";
  rowfeed::Store(multiples(10)).save(path);
  const rowfeed::Store store = rowfeed::Store::open(path);
  store.prefetch(Ids{1, 2});
  store.tensor().prefetch(Ids{3});
  const rowfeed::Fetch from_store = store.gather_async(Ids{7, 99});
  const rowfeed::Fetch from_tensor = store.tensor().gather_async(Ids{5, 5});
  const rowfeed::FetchQueue queue;
  queue.add(from_store, 42);
  uint64_t tag = 0;
  CHECK(queue.take(60, tag) && tag == 42 && from_store.poll());
  Ids rows(2);
  from_store.read(rows);
  CHECK(rows == Ids({70, 990}));
  from_tensor.read(rows);
  CHECK(rows == Ids({50, 50}));
  CHECK_ERROR(ROWFEED_ERROR_BAD_ID, "ids[0] is 100", store.gather_async(Ids{100}));
  CHECK(std::remove(path.c_str()) == 0);
}

TEST(a_loader_gives_a_samplers_epoch_from_every_kind_of_table) {
  const rowfeed::GroupSampler sampler = sampler_of_eights();
  const rowfeed::Book book = rowfeed::Book::ranges({0, kRows});
  rowfeed::Loader loader(sampler);
  loader.add(multiples(10)).add(rowfeed::Store(multiples(3)), "y");
  loader.add(rowfeed::PartitionedStore({{"z", rowfeed::Store(multiples(7)), book}}, nullptr), "z");
  loader.set_epoch(2);
  Ids ids;
  std::vector<uint8_t> marks;
  for (Batches batch; loader.next(batch);) {
    CHECK(holds_multiples(batch[0], 10) && holds_multiples(batch[1], 3));
    CHECK(holds_multiples(batch[2], 7) && batch[2].info().epoch == 2);
    for (const int64_t id : batch[0].ids()) ids.push_back(id);
    for (const uint8_t mark : batch[0].marks()) marks.push_back(mark);
  }
  CHECK(ids == sampler.indices(2) && marks == sampler.padding(2));
  CHECK(loader.info().epoch == 3 && loader.info().steps == 13);
}

TEST(a_loader_resumes_and_its_batch_outlives_it) {
  Batches kept;
  std::string state;
  {
    rowfeed::Loader loader(sampler_of_eights());
    CHECK(loader.add(multiples(10)).next(kept));
    state = loader.save();
  }
  CHECK(holds_multiples(kept[0], 10) && kept[0].rows().shape[0] == 8);
  rowfeed::Loader resumed(sampler_of_eights());
  resumed.add(multiples(10)).restore(state);
  const Ids epoch = sampler_of_eights().indices(0);
  CHECK(rest_of(resumed) == Ids(epoch.begin() + 8, epoch.end()));
}

TEST(a_loader_starts_at_a_sequence_samplers_step) {
  Ids scenes(kRows), expected(1);
  rowfeed::SequenceSampler sampler{rowfeed::Array(scenes)};
  sampler.seek(5);
  rowfeed::Loader loader(sampler);
  Batches batch;
  CHECK(loader.add(multiples(10)).next(batch) && batch[0].info().step == 5);
  sampler.next(expected);
  CHECK(batch[0].ids() == expected && loader.save() == sampler.save(6));
}

TEST(what_a_source_throws_comes_at_its_batch) {
  rowfeed::Loader loader([](const rowfeed::BatchIds& batch) {
    if (batch.step == 1) throw rowfeed::Error(ROWFEED_ERROR_IO, "planted");
    if (batch.step < 4) batch.set(Ids{batch.step == 2 ? kRows : batch.step});
  });
  Batches batch;
  CHECK(loader.add(multiples(10), "x").next(batch) && batch[0].marks().empty());
  CHECK_ERROR(ROWFEED_ERROR_IO, "planted", loader.next(batch));
  CHECK_ERROR(ROWFEED_ERROR_BAD_ID, "batch 2: table 'x': ids[0] is 100", loader.next(batch));
  CHECK(loader.info().step == 1 && rest_of(loader) == Ids{3});
}
