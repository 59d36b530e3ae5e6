// Part of rowfeed.hpp: the group and sequence samplers. rowfeed.h has the contract of each call.
#ifndef ROWFEED_SAMPLER_HPP
#define ROWFEED_SAMPLER_HPP

#include "core.hpp"

namespace rowfeed {

// Shuffled epochs in which each batch comes from one group.
class GroupSampler : public detail::Owner<rowfeed_group_sampler, rowfeed_group_sampler_free> {
 public:
  using Options =
      detail::Options<rowfeed_group_sampler_options, rowfeed_group_sampler_options_init>;
  using Owner::Owner;

  // flags[i] is the group of sample i.
  explicit GroupSampler(const Array& flags, const Options& options = Options())
      : Owner(detail::create<rowfeed_group_sampler>(rowfeed_group_sampler_new, flags.get(),
                                                    &options)) {}

  // As if from that many equal flags, in constant memory. Its order is the elastic one.
  static GroupSampler from_count(int64_t samples, const Options& options = Options()) {
    return GroupSampler(
        detail::create<rowfeed_group_sampler>(rowfeed_group_sampler_new_count, samples, &options));
  }

  // This rank's samples per epoch, padding included.
  int64_t length() const {
    int64_t value = 0;
    check(rowfeed_group_sampler_get_length(get(), &value));
    return value;
  }

  // This rank's samples in an epoch, batch after batch.
  std::vector<int64_t> indices(uint64_t epoch) const {
    std::vector<int64_t> values(static_cast<size_t>(length()));
    check(rowfeed_group_sampler_epoch(get(), epoch, Array(values).get(), nullptr));
    return values;
  }

  // 1 for each of those that is a repeat, there only to fill a batch, and 0 for the others.
  std::vector<uint8_t> padding(uint64_t epoch) const {
    std::vector<uint8_t> marks(static_cast<size_t>(length()));
    const Output out(marks.data(), dtype_of<bool>(), {length()});
    check(rowfeed_group_sampler_epoch(get(), epoch, nullptr, out.get()));
    return marks;
  }

  // Fills int64 indices of shape {n} with this rank's samples from a position in an epoch on.
  void slice(uint64_t epoch, int64_t position, const Output& indices) const {
    check(rowfeed_group_sampler_slice(get(), epoch, position, indices.get(), nullptr));
  }

  // The same, and bool padding with their marks.
  void slice(uint64_t epoch, int64_t position, const Output& indices, const Output& padding) const {
    check(rowfeed_group_sampler_slice(get(), epoch, position, indices.get(), padding.get()));
  }

  struct Place {
    uint64_t epoch;
    int64_t position;  // this rank's samples used in that epoch
  };

  std::string save(Place place) const {
    const std::vector<char> state =
        detail::listed<char>(rowfeed_group_sampler_save, get(), place.epoch, place.position);
    return {state.begin(), state.end()};
  }

  // Where this rank goes on. Unless the options name an order, later calls give the state's.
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

  // The step of the next batch.
  int64_t step() const {
    int64_t value = 0;
    check(rowfeed_sequence_sampler_get_step(get(), &value));
    return value;
  }

  void seek(int64_t step) { check(rowfeed_sequence_sampler_seek(get(), step)); }

  // The state after that many batches: step(), less any that have been taken but not yet used.
  std::string save(int64_t step) const {
    const std::vector<char> state =
        detail::listed<char>(rowfeed_sequence_sampler_save, get(), step);
    return {state.begin(), state.end()};
  }

  void restore(const std::string& state) {
    check(rowfeed_sequence_sampler_restore(get(), state.data(), state.size()));
  }
};

}  // namespace rowfeed

#endif  // ROWFEED_SAMPLER_HPP
