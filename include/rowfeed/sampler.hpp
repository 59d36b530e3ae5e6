// Part of rowfeed.hpp: the samplers. rowfeed.h has the contract of each call.
#ifndef ROWFEED_SAMPLER_HPP
#define ROWFEED_SAMPLER_HPP

#include "core.hpp"

namespace rowfeed {

// A place in a sampler's epochs.
struct SamplerPlace : rowfeed_sampler_place {
  // The start of epoch 0.
  SamplerPlace() : rowfeed_sampler_place() {}

  // The start of that step of that epoch.
  SamplerPlace(uint64_t of_epoch, int64_t at_step)
      : rowfeed_sampler_place{of_epoch, at_step, 0, 0} {}
};

// A sampler with epochs, of any kind. Take batch after batch from its cursor, which rolls over
// epochs, or ask for any part of any epoch.
//
//   while (sampler.place().epoch < 10) train(store.gather(sampler.next()));
class Sampler : public detail::Owner<rowfeed_sampler, rowfeed_sampler_free> {
 public:
  using Owner::Owner;

  // Its options, and the size of its epochs.
  rowfeed_sampler_info info() const {
    return detail::filled<rowfeed_sampler_info>(rowfeed_sampler_get_info, get());
  }

  // The batches in an epoch.
  int64_t steps() const { return info().steps; }

  // The batch at the cursor, which then moves on.
  std::vector<int64_t> next() {
    std::vector<int64_t> batch(static_cast<size_t>(info().batch_size));
    batch.resize(static_cast<size_t>(next(batch)));
    return batch;
  }

  // The same into the front of int64 indices, which have room for info().batch_size samples.
  // Returns the batch's size.
  int64_t next(const Output& indices) {
    int64_t count = 0;
    check(rowfeed_sampler_next(get(), indices.get(), nullptr, &count));
    return count;
  }

  // The same, and bool padding of that shape with which samples are repeats that only fill a step.
  int64_t next(const Output& indices, const Output& padding) {
    int64_t count = 0;
    check(rowfeed_sampler_next(get(), indices.get(), padding.get(), &count));
    return count;
  }

  // The cursor: the place of the next batch.
  SamplerPlace place() const {
    SamplerPlace cursor;
    check(rowfeed_sampler_get_place(get(), &cursor));
    return cursor;
  }

  // Moves the cursor to that place. See rowfeed_sampler_seek.
  void seek(const SamplerPlace& to) { check(rowfeed_sampler_seek(get(), &to)); }

  // The state of a job that goes on at the cursor.
  std::string save() const { return state_at(nullptr); }

  // The same at another place, such as that of a batch which was taken but not yet used.
  std::string save(const SamplerPlace& at) const { return state_at(&at); }

  // Moves the cursor to where a saved job goes on.
  void restore(const std::string& state) {
    check(rowfeed_sampler_restore(get(), state.data(), state.size(), nullptr));
  }

  // This rank's samples from a place to the end of its epoch, padding included.
  int64_t length(const SamplerPlace& from) const {
    int64_t value = 0;
    check(rowfeed_sampler_get_length(get(), &from, &value));
    return value;
  }

  // This rank's samples in an epoch, batch after batch.
  std::vector<int64_t> indices(uint64_t epoch) const {
    std::vector<int64_t> values(static_cast<size_t>(length({epoch, 0})));
    slice({epoch, 0}, values);
    return values;
  }

  // 1 for each of those that is a repeat, there only to fill a step, and 0 for the others.
  std::vector<uint8_t> padding(uint64_t epoch) const {
    const SamplerPlace start(epoch, 0);
    const int64_t count = length(start);
    std::vector<uint8_t> marks(static_cast<size_t>(count));
    const Output out(marks.data(), dtype_of<bool>(), {count});
    check(rowfeed_sampler_slice(get(), &start, nullptr, out.get()));
    return marks;
  }

  // The sizes of those batches.
  std::vector<int64_t> batch_sizes(uint64_t epoch) const {
    const SamplerPlace start(epoch, 0);
    std::vector<int64_t> sizes(static_cast<size_t>(steps()));
    check(rowfeed_sampler_batch_sizes(get(), &start, Array(sizes).get()));
    return sizes;
  }

  // Fills int64 indices of shape {n} with this rank's samples from a place on.
  void slice(const SamplerPlace& from, const Output& indices) const {
    check(rowfeed_sampler_slice(get(), &from, indices.get(), nullptr));
  }

  // The same, and bool padding with their marks.
  void slice(const SamplerPlace& from, const Output& indices, const Output& padding) const {
    check(rowfeed_sampler_slice(get(), &from, indices.get(), padding.get()));
  }

 private:
  std::string state_at(const rowfeed_sampler_place* at) const {
    const std::vector<char> state = detail::listed<char>(rowfeed_sampler_save, get(), at);
    return {state.begin(), state.end()};
  }
};

// Draws each sample with a probability in proportion to its weight.
class WeightedSampler : public Sampler {
 public:
  // The batch size, the ranks, the seed and the other options.
  using Options =
      detail::Options<rowfeed_weighted_sampler_options, rowfeed_weighted_sampler_options_init>;
  using Sampler::Sampler;

  // weights[i] is the weight of sample i. See rowfeed_sampler_new_weighted.
  explicit WeightedSampler(const Array& weights, const Options& options = Options())
      : Sampler(detail::create<rowfeed_sampler>(rowfeed_sampler_new_weighted, weights.get(),
                                                &options)) {}
};

// A stream in which each group is always within two samples of its share.
class MixtureSampler : public Sampler {
 public:
  // The batch size, the ranks, the seed and the other options.
  using Options =
      detail::Options<rowfeed_mixture_sampler_options, rowfeed_mixture_sampler_options_init>;
  using Sampler::Sampler;

  // flags[i] is the group of sample i, or negative to leave it out. shares[g] is group g's part.
  MixtureSampler(const Array& flags, const Array& shares, const Options& options = Options())
      : Sampler(detail::create<rowfeed_sampler>(rowfeed_sampler_new_mixture, flags.get(),
                                                shares.get(), &options)) {}

  // With the same share for each group that has samples.
  explicit MixtureSampler(const Array& flags, const Options& options = Options())
      : Sampler(detail::create<rowfeed_sampler>(rowfeed_sampler_new_mixture, flags.get(), nullptr,
                                                &options)) {}

  // Group 0 is the first sizes[0] samples, and so on. It takes no memory for a sample.
  static MixtureSampler from_sizes(const Array& sizes, const Array& shares,
                                   const Options& options = Options()) {
    return MixtureSampler(detail::create<rowfeed_sampler>(rowfeed_sampler_new_mixture_sizes,
                                                          sizes.get(), shares.get(), &options));
  }

  // The same, with the same share for each group that has samples.
  static MixtureSampler from_sizes(const Array& sizes, const Options& options = Options()) {
    return MixtureSampler(detail::create<rowfeed_sampler>(rowfeed_sampler_new_mixture_sizes,
                                                          sizes.get(), nullptr, &options));
  }
};

// Batches of similar length, whose count of samples times their longest length fits a budget.
class TokenSampler : public Sampler {
 public:
  // The ranks, the seed and the other options.
  using Options =
      detail::Options<rowfeed_token_sampler_options, rowfeed_token_sampler_options_init>;
  using Sampler::Sampler;

  // lengths[i] is the length of sample i, and `max_tokens` is the budget. See
  // rowfeed_sampler_new_token.
  TokenSampler(const Array& lengths, int64_t max_tokens, const Options& options = Options())
      : Sampler(detail::create<rowfeed_sampler>(rowfeed_sampler_new_token, lengths.get(),
                                                max_tokens, &options)) {}
};

// Shuffled epochs in which each batch comes from one group. It also takes places as positions,
// which count this rank's samples.
class GroupSampler : public Sampler {
 public:
  // The batch size, the ranks, the seed and the other options.
  using Options =
      detail::Options<rowfeed_group_sampler_options, rowfeed_group_sampler_options_init>;
  using Sampler::length;
  using Sampler::Sampler;
  using Sampler::slice;

  // flags[i] is the group of sample i.
  explicit GroupSampler(const Array& flags, const Options& options = Options())
      : Sampler(detail::create<rowfeed_sampler>(rowfeed_group_sampler_new, flags.get(), &options)) {
  }

  // As if from that many equal flags, in constant memory. Its order is the elastic one.
  static GroupSampler from_count(int64_t samples, const Options& options = Options()) {
    return GroupSampler(
        detail::create<rowfeed_sampler>(rowfeed_group_sampler_new_count, samples, &options));
  }

  // This rank's samples per epoch, padding included.
  int64_t length() const { return length(SamplerPlace()); }

  // Fills int64 indices of shape {n} with this rank's samples from a position in an epoch on.
  void slice(uint64_t epoch, int64_t position, const Output& indices) const {
    check(rowfeed_group_sampler_slice(get(), epoch, position, indices.get(), nullptr));
  }

  // The same, and bool padding with their marks.
  void slice(uint64_t epoch, int64_t position, const Output& indices, const Output& padding) const {
    check(rowfeed_group_sampler_slice(get(), epoch, position, indices.get(), padding.get()));
  }

  // A place in the epochs, as a position.
  struct Place {
    // The epoch's number, from 0.
    uint64_t epoch;
    // How many of this rank's samples have been used in that epoch.
    int64_t position;
  };

  // As Sampler::save(). It is a template so that save({epoch, position}) means the next overload.
  template <class... At>
  std::string save(const At&... at) const {
    return Sampler::save(at...);
  }

  // The state of a job that goes on at that position. See rowfeed_group_sampler_save.
  std::string save(Place place) const {
    const std::vector<char> state =
        detail::listed<char>(rowfeed_group_sampler_save, get(), place.epoch, place.position);
    return {state.begin(), state.end()};
  }

  // Moves the cursor, and returns where this rank goes on. Unless the options name an order, later
  // calls give the state's.
  Place restore(const std::string& state) const {
    Place place{};
    check(rowfeed_group_sampler_restore(get(), state.data(), state.size(), &place.epoch,
                                        &place.position));
    return place;
  }
};

// Endless batches in which each position plays pieces of scenes, frame by frame.
class SequenceSampler
    : public detail::Owner<rowfeed_sequence_sampler, rowfeed_sequence_sampler_free> {
 public:
  // The batch size, the ranks, the seed and the other options.
  using Options =
      detail::Options<rowfeed_sequence_sampler_options, rowfeed_sequence_sampler_options_init>;
  using Owner::Owner;

  // flags[i] is the scene of sample i.
  explicit SequenceSampler(const Array& flags, const Options& options = Options())
      : Owner(detail::create<rowfeed_sequence_sampler>(rowfeed_sequence_sampler_new, flags.get(),
                                                       &options)) {}

  // Fills int64 indices of shape {batch_size} with the next batch, or of shape {n, batch_size}
  // with the next n.
  void next(const Output& indices) {
    check(rowfeed_sequence_sampler_next(get(), indices.get(), nullptr));
  }

  // The same, and bool starts of that shape with whether each frame starts a piece.
  void next(const Output& indices, const Output& starts) {
    check(rowfeed_sequence_sampler_next(get(), indices.get(), starts.get()));
  }

  // The options that it was made with, and the order in force.
  rowfeed_sequence_sampler_options options() const {
    return detail::filled<rowfeed_sequence_sampler_options>(rowfeed_sequence_sampler_get_options,
                                                            get());
  }

  // The step of the next batch.
  int64_t step() const {
    int64_t value = 0;
    check(rowfeed_sequence_sampler_get_step(get(), &value));
    return value;
  }

  // Makes the next batch that of `step`. See rowfeed_sequence_sampler_seek.
  void seek(int64_t step) { check(rowfeed_sequence_sampler_seek(get(), step)); }

  // The state after that many batches: step(), less any that have been taken but not yet used.
  std::string save(int64_t step) const {
    const std::vector<char> state =
        detail::listed<char>(rowfeed_sequence_sampler_save, get(), step);
    return {state.begin(), state.end()};
  }

  // Moves to where a saved job goes on. See rowfeed_sequence_sampler_restore.
  void restore(const std::string& state) {
    check(rowfeed_sequence_sampler_restore(get(), state.data(), state.size()));
  }
};

}  // namespace rowfeed

#endif  // ROWFEED_SAMPLER_HPP
