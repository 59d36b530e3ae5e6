// The samplers through the C++ wrapper and the C interface. The expected orders are cases of
// tests/data/samplers.json.
#include <algorithm>
#include <cstddef>
#include <thread>

#include "check.hpp"

using rowfeed::Array;
using rowfeed::GroupSampler;
using rowfeed::SequenceSampler;
using Indices = std::vector<int64_t>;

TEST(each_rank_gets_its_part_of_the_reference_epoch) {
  const std::vector<uint8_t> flags = {0, 1, 0, 1, 0, 1, 0, 1};
  const std::vector<Indices> expected = {{6, 3, 1, 1}, {5, 0, 6, 2}, {7, 4, 7, 4}};
  GroupSampler::Options options;
  options.world_size = 3;
  options.seed = 42;
  options.order = ROWFEED_ORDER_REFERENCE;
  std::vector<int> unmarked(flags.size());
  for (const Indices& part : expected) {
    const GroupSampler sampler(flags, options);
    CHECK(sampler.length() == 4);
    CHECK(sampler.indices(26) == part);
    const std::vector<uint8_t> padding = sampler.padding(26);
    for (size_t i = 0; i < part.size(); ++i) {
      if (padding[i] == 0) ++unmarked[static_cast<size_t>(part[i])];
    }
    ++options.rank;
  }
  CHECK(unmarked == std::vector<int>(flags.size(), 1));
}

TEST(one_call_gives_indices_and_padding) {
  GroupSampler::Options options;
  options.batch_size = 3;
  const GroupSampler sampler(Indices{7}, options);
  Indices indices(3, -1);
  bool padding[3] = {true, false, false};
  rowfeed::check(rowfeed_group_sampler_epoch(sampler.get(), 0, Array(indices).get(),
                                             Array(padding, {3}).get()));
  CHECK(indices == Indices{0, 0, 0});
  CHECK(!padding[0] && padding[1] && padding[2]);
}

TEST(fields_past_struct_size_get_their_defaults) {
  GroupSampler::Options options;
  options.batch_size = 2;
  options.world_size = -1;
  options.struct_size = offsetof(rowfeed_group_sampler_options, world_size);
  CHECK(GroupSampler(Indices{0, 0, 0}, options).length() == 4);
}

TEST(a_group_sampler_refuses_bad_input_and_stays_usable) {
  const rowfeed_status invalid = ROWFEED_ERROR_INVALID_ARGUMENT;
  CHECK_ERROR(invalid, "flags[1] is -4", GroupSampler(Indices{0, -4}).length());
  CHECK_ERROR(invalid, "flags is empty", GroupSampler(Indices{}).length());
  CHECK_ERROR(ROWFEED_ERROR_BAD_DTYPE, "float32", GroupSampler(std::vector<float>(2)).length());
  GroupSampler::Options options;
  options.rank = 1;
  CHECK_ERROR(invalid, "rank is 1", GroupSampler(Indices{0}, options).length());

  const GroupSampler sampler(Indices{0, 0, 1});
  const Indices before = sampler.indices(0);
  const auto epoch = [&](const rowfeed_array* indices, const rowfeed_array* padding) {
    rowfeed::check(rowfeed_group_sampler_epoch(sampler.get(), 0, indices, padding));
  };
  Indices two(2);
  Indices three(3);
  std::vector<int> narrow(3);
  CHECK_ERROR(invalid, "indices has shape [2]", epoch(Array(two).get(), nullptr));
  CHECK_ERROR(ROWFEED_ERROR_BAD_DTYPE, "int32", epoch(Array(narrow).get(), nullptr));
  CHECK_ERROR(ROWFEED_ERROR_BAD_DTYPE, "padding", epoch(nullptr, Array(three).get()));
  CHECK(sampler.indices(0) == before);
}

TEST(the_samplers_check_for_null) {
  const rowfeed_status invalid = ROWFEED_ERROR_INVALID_ARGUMENT;
  const Indices values(1);
  const Array array(values);
  int64_t count = 0;

  rowfeed_group_sampler* group = nullptr;
  CHECK(rowfeed_group_sampler_new(nullptr, nullptr, &group) == invalid && group == nullptr);
  CHECK(rowfeed_group_sampler_new(array.get(), nullptr, nullptr) == invalid);
  CHECK(rowfeed_group_sampler_get_length(nullptr, &count) == invalid);
  CHECK(rowfeed_group_sampler_get_length(GroupSampler(array).get(), nullptr) == invalid);
  CHECK(rowfeed_group_sampler_epoch(nullptr, 0, array.get(), nullptr) == invalid);
  rowfeed_group_sampler_free(nullptr);

  rowfeed_sequence_sampler* sequence = nullptr;
  CHECK(rowfeed_sequence_sampler_new(nullptr, nullptr, &sequence) == invalid);
  CHECK(rowfeed_sequence_sampler_next(nullptr, array.get(), nullptr) == invalid);
  CHECK(rowfeed_sequence_sampler_next(SequenceSampler(array).get(), nullptr, nullptr) == invalid);
  CHECK(rowfeed_sequence_sampler_get_step(nullptr, &count) == invalid);
  rowfeed_sequence_sampler_free(nullptr);
}

static SequenceSampler recorded_sequence() {
  SequenceSampler::Options options;
  options.batch_size = 4;
  options.order = ROWFEED_ORDER_REFERENCE;
  options.pieces = 50;
  options.warmup_pieces = 2;
  options.warmup_steps = 1;
  return SequenceSampler(std::vector<int16_t>{0, 1, 1, 1, 2, 2, 2, 3}, options);
}

TEST(a_sequence_comes_one_batch_or_many_at_a_time_and_a_failure_takes_no_step) {
  SequenceSampler sampler = recorded_sequence();
  Indices one(4), three(12);
  sampler.next(one);
  CHECK(one == Indices{0, 3, 7, 6});
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "shape [12]", sampler.next(three));
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "shape [4, 3]", sampler.next({three.data(), {4, 3}}));
  CHECK(sampler.step() == 1);
  sampler.next({three.data(), {3, 4}});
  CHECK(three == Indices{0, 4, 7, 1, 7, 5, 0, 2, 7, 5, 6, 1});
  CHECK(sampler.step() == 4);
}

TEST(threads_share_out_one_sequence) {
  SequenceSampler shared = recorded_sequence(), alone = recorded_sequence();
  std::vector<Indices> drawn(4000, Indices(4)), expected = drawn;
  const auto draw = [&](size_t first) {
    for (size_t i = first; i < drawn.size(); i += 2) shared.next(drawn[i]);
  };
  std::thread other(draw, 1);
  draw(0);
  other.join();
  for (Indices& batch : expected) alone.next(batch);
  std::sort(drawn.begin(), drawn.end());
  std::sort(expected.begin(), expected.end());
  CHECK(drawn == expected);
}

TEST(a_sequence_needs_a_group_for_each_slot) {
  SequenceSampler::Options options;
  options.batch_size = options.world_size = 2;
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "is 3, fewer than the global batch of 4",
              SequenceSampler(Indices{0, 1, 2}, options).step());
}

static GroupSampler::Options elastic_share(int64_t world_size, int64_t rank) {
  GroupSampler::Options options;
  options.order = ROWFEED_ORDER_ELASTIC;
  options.batch_size = 4 / world_size;
  options.world_size = world_size;
  options.rank = rank;
  return options;
}

TEST(an_elastic_epoch_resumes_on_another_world) {
  const GroupSampler alone = GroupSampler::from_count(10, elastic_share(1, 0));
  const GroupSampler second(Indices(10), elastic_share(2, 1));
  const GroupSampler::Place place = second.restore(alone.save({7, 4}));
  CHECK(place.epoch == 7 && place.position == 2);
  const Indices all = alone.indices(7);
  Indices rest(4);
  second.slice(place.epoch, place.position, rest);
  CHECK(rest == Indices{all[6], all[7], all[10], all[11]});
  const rowfeed_status invalid = ROWFEED_ERROR_INVALID_ARGUMENT;
  CHECK_ERROR(invalid, "4 samples from step 1 pass the end", second.slice(7, 3, rest));
  CHECK_ERROR(invalid, "position is -1", second.slice(7, -1, rest));
  CHECK_ERROR(invalid, "position is 7", second.save({0, 7}));
  GroupSampler::Options reference;
  reference.order = ROWFEED_ORDER_REFERENCE;
  CHECK_ERROR(invalid, "order is \"elastic\"",
              GroupSampler(Indices(10), reference).restore(alone.save({})));
  CHECK_ERROR(ROWFEED_ERROR_BAD_FORMAT, "not a sampler's", second.restore("{\"version\":1"));
}

TEST(a_slice_is_part_of_the_epoch_in_both_orders) {
  GroupSampler::Options options = elastic_share(1, 0);
  for (const int64_t order : {ROWFEED_ORDER_REFERENCE, ROWFEED_ORDER_ELASTIC}) {
    options.order = order;
    const GroupSampler sampler(Indices{0, 1, 0, 0, 2, 0, 0}, options);
    Indices indices(9);
    bool padding[9] = {};
    sampler.slice(2, 3, indices, Array(padding, {9}));
    const Indices all = sampler.indices(2);
    const std::vector<uint8_t> marks = sampler.padding(2);
    CHECK(std::equal(indices.begin(), indices.end(), all.begin() + 3));
    CHECK(std::equal(padding, padding + 9, marks.begin() + 3));
  }
  options.order = 3;
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "order is 3",
              GroupSampler(Indices{0}, options).length());
}

TEST(a_sequence_marks_its_pieces_and_resumes) {
  SequenceSampler::Options options;
  options.order = ROWFEED_ORDER_ELASTIC;
  options.batch_size = 2;
  options.split_groups = options.warmup_pieces = 1;
  SequenceSampler sampler(Indices(6), options), resumed(Indices(6), options);
  Indices batches(8), batch(2);
  bool starts[8] = {};
  sampler.next({batches.data(), {4, 2}}, {starts, {4, 2}});
  for (size_t i = 0; i < 8; ++i)
    CHECK(starts[i] == (i / 2 % 3 == 0) && starts[i] == (batches[i] % 3 == 0));
  resumed.restore(sampler.save(2));
  resumed.next(batch);
  CHECK(resumed.step() == 3 && batch == Indices{batches[4], batches[5]});
  resumed.seek(1);
  resumed.next(batch);
  CHECK(batch == Indices{batches[2], batches[3]});
  const rowfeed_status invalid = ROWFEED_ERROR_INVALID_ARGUMENT;
  CHECK_ERROR(invalid, "starts has shape [3]", resumed.next(batch, {starts, {3}}));
  CHECK_ERROR(invalid, "step is -1", resumed.seek(-1));
  CHECK(rowfeed_sequence_sampler_restore(resumed.get(), nullptr, 5) == invalid);
  options.cut_seed_offset = 1;
  CHECK_ERROR(invalid, "cut_seed_offset is 1", SequenceSampler(Indices(6), options).step());
}

// Makes a sampler of 60 samples in 6 groups, with batches of 2.
template <class Sampler>
static Sampler in_order(int64_t order) {
  Indices flags(60);
  for (size_t i = 0; i < flags.size(); ++i) flags[i] = static_cast<int64_t>(i / 10);
  typename Sampler::Options options;
  CHECK(options.order == ROWFEED_ORDER_DEFAULT);
  options.batch_size = 2;
  options.order = order;
  return Sampler(flags, options);
}

TEST(a_default_group_sampler_is_elastic_until_it_restores_a_reference_state) {
  const auto sampler = in_order<GroupSampler>(ROWFEED_ORDER_DEFAULT);
  const auto elastic = in_order<GroupSampler>(ROWFEED_ORDER_ELASTIC);
  const auto reference = in_order<GroupSampler>(ROWFEED_ORDER_REFERENCE);
  std::string damaged = reference.save({1, 4});
  damaged.replace(damaged.find("epoch"), 1, "x");
  CHECK_ERROR(ROWFEED_ERROR_BAD_FORMAT, "no epoch", sampler.restore(damaged));
  CHECK(sampler.indices(1) == elastic.indices(1) && sampler.indices(1) != reference.indices(1));
  for (const GroupSampler* saver : {&reference, &elastic}) {
    const GroupSampler::Place place = sampler.restore(saver->save({1, 4}));
    CHECK(place.epoch == 1 && place.position == 4);
    CHECK(sampler.indices(2) == saver->indices(2));
    CHECK(sampler.save({2, 6}) == saver->save({2, 6}));
  }
  CHECK(GroupSampler::from_count(9).indices(0) == GroupSampler(Indices(9)).indices(0));
}

static Indices next_batches(SequenceSampler& sampler) {
  Indices batches(40);
  sampler.next({batches.data(), {20, 2}});
  return batches;
}

TEST(a_default_sequence_is_elastic_until_it_restores_a_reference_state) {
  auto sampler = in_order<SequenceSampler>(ROWFEED_ORDER_DEFAULT);
  auto elastic = in_order<SequenceSampler>(ROWFEED_ORDER_ELASTIC);
  auto reference = in_order<SequenceSampler>(ROWFEED_ORDER_REFERENCE);
  const Indices first = next_batches(sampler);
  CHECK(first == next_batches(elastic) && first != next_batches(reference));
  for (SequenceSampler* saver : {&reference, &elastic}) {
    sampler.restore(saver->save(saver->step()));
    CHECK(next_batches(sampler) == next_batches(*saver));
    CHECK(sampler.save(3) == saver->save(3));
  }
  SequenceSampler::Options options;
  options.cut_seed_offset = 1;
  CHECK(SequenceSampler(Indices{0}, options).save(0).find("reference") != std::string::npos);
}

TEST(a_sampler_fills_no_const_vector_and_keeps_no_temporary_flags) {
  const GroupSampler groups(Indices{0, 0});
  SequenceSampler frames(Indices{0, 0});
  const Indices fixed{7};
  const rowfeed_status invalid = ROWFEED_ERROR_INVALID_ARGUMENT;
  CHECK_ERROR(invalid, "is const", groups.slice(0, 0, Array(fixed)));
  CHECK_ERROR(invalid, "is const", frames.next(Array(fixed)));
  Indices epoch = groups.indices(0);
  std::sort(epoch.begin(), epoch.end());
  CHECK(fixed == Indices{7} && frames.step() == 0 && epoch == Indices{0, 1});
}

namespace {

// One sampler of each kind with epochs.
std::vector<rowfeed::Sampler> each_kind(int64_t batch_size, int64_t world_size, int64_t rank) {
  const std::vector<int> numbers = {1, 0, 2, 1, 2, 2, 1, 2, 0, 2, 1};
  rowfeed::WeightedSampler::Options weighted;
  rowfeed::MixtureSampler::Options mixture;
  rowfeed::TokenSampler::Options token;
  GroupSampler::Options group;
  weighted.batch_size = mixture.batch_size = group.batch_size = batch_size;
  weighted.world_size = mixture.world_size = token.world_size = group.world_size = world_size;
  weighted.rank = mixture.rank = token.rank = group.rank = rank;
  std::vector<rowfeed::Sampler> samplers;
  samplers.push_back(rowfeed::WeightedSampler(numbers, weighted));
  samplers.push_back(rowfeed::MixtureSampler(numbers, std::vector<double>{1, 0.5, 2}, mixture));
  samplers.push_back(rowfeed::TokenSampler(numbers, 4, token));
  samplers.push_back(GroupSampler(numbers, group));
  return samplers;
}

}  // namespace

TEST(a_cursor_rolls_over_epochs) {
  for (rowfeed::Sampler& sampler : each_kind(2, 2, 1)) {
    for (uint64_t epoch = 0; epoch < 3; ++epoch) {
      Indices samples;
      Indices sizes;
      while (sampler.place().epoch == epoch) {
        const Indices batch = sampler.next();
        samples.insert(samples.end(), batch.begin(), batch.end());
        sizes.push_back(static_cast<int64_t>(batch.size()));
      }
      CHECK(samples == sampler.indices(epoch));
      CHECK(sizes == sampler.batch_sizes(epoch));
      CHECK(sampler.padding(epoch).size() == samples.size());
    }
    sampler.seek({1, 1});
    const std::string state = sampler.save();
    const Indices batch = sampler.next();
    CHECK(state == sampler.save({1, 1}));
    sampler.restore(state);
    CHECK(sampler.next() == batch);
    CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "step is -1", sampler.seek({0, -1}));
  }
}

TEST(a_stream_goes_on_at_its_next_item_on_another_world) {
  for (size_t kind = 0; kind < 3; ++kind) {
    rowfeed::Sampler alone = std::move(each_kind(1, 1, 0)[kind]);
    alone.next();
    const std::string state = alone.save();
    for (int64_t rank = 0; rank < 3; ++rank) {
      rowfeed::Sampler resumed = std::move(each_kind(1, 3, rank)[kind]);
      resumed.restore(state);
      CHECK(resumed.next() == alone.next());
    }
  }
}

TEST(a_loader_starts_at_the_cursor_and_leaves_it_there) {
  const std::vector<float> rows(11);
  for (rowfeed::Sampler& sampler : each_kind(2, 1, 0)) {
    sampler.seek({4, 1});
    rowfeed::Loader loader(sampler);
    loader.add(rowfeed::Tensor::borrow(rows));
    for (std::vector<rowfeed::Batch> batch; loader.next(batch);) {
      CHECK(batch[0].ids() == sampler.next());
    }
    CHECK(loader.save() == sampler.save());
  }
}

TEST(samplers_report_their_options) {
  GroupSampler::Options options;
  options.batch_size = 2;
  options.seed = 9;
  options.shuffle = 0;
  options.drop_last = 1;
  GroupSampler in_order = GroupSampler::from_count(5, options);
  const rowfeed_sampler_info group = in_order.info();
  CHECK(group.kind == ROWFEED_SAMPLER_GROUP && group.batch_size == 2 && group.seed == 9);
  CHECK(group.shuffle == 0 && group.drop_last == 1 && group.samples == 4 && group.steps == 2);
  CHECK(in_order.next() == Indices{0, 1});
  CHECK(in_order.save() == in_order.save({0, 2}));
  CHECK(in_order.save() == in_order.save(in_order.place()));

  const rowfeed_sampler_info token = rowfeed::TokenSampler(Indices{3, 3, 3, 7}, 9).info();
  CHECK(token.kind == ROWFEED_SAMPLER_TOKEN && token.max_tokens == 9 && token.batch_size == 3);
  const int64_t trillion = 1000000000000;
  CHECK(rowfeed::MixtureSampler::from_sizes(Indices{trillion, 5}).info().samples == trillion + 5);
  SequenceSampler::Options playing;
  playing.pieces = 5;
  CHECK(SequenceSampler(Indices{0}, playing).options().pieces == 5);
}

TEST(next_marks_padding_and_needs_room_for_a_batch) {
  rowfeed::MixtureSampler::Options options;
  options.batch_size = 3;
  rowfeed::MixtureSampler sampler(Indices{-1, 4}, options);
  Indices indices(2);
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "room for 2 samples", sampler.next(indices));
  indices.assign(4, -1);
  bool padding[4] = {true, false, false, false};
  CHECK(sampler.next(indices, {padding, {4}}) == 3);
  CHECK(indices == Indices{1, 1, 1, -1});
  CHECK(!padding[0] && padding[1] && padding[2]);
  int64_t length = 0;
  CHECK(rowfeed_group_sampler_get_length(sampler.get(), &length) == ROWFEED_ERROR_INVALID_ARGUMENT);
}
