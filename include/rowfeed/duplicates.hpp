// Part of rowfeed.hpp: near-duplicates.
#ifndef ROWFEED_DUPLICATES_HPP
#define ROWFEED_DUPLICATES_HPP

#include <exception>
#include <functional>

#include "table.hpp"

namespace rowfeed {

/// The fields of rowfeed_duplicates_options, with their defaults.
struct DuplicatesOptions
    : detail::Options<rowfeed_duplicates_options, rowfeed_duplicates_options_init> {};

/// Gets a ROWFEED_DUPLICATES_ code, the rows done in that stage and their total, and returns
/// whether to go on. If it throws, the search stops and throws the same.
using DuplicatesProgress = std::function<bool(int64_t stage, int64_t done, int64_t total)>;

/// What survey_duplicates returns.
struct DuplicatesSurvey {
  /// What duplicates returns.
  std::vector<int64_t> keep;
  /// How many rows of all ranks each of the other thresholds would drop.
  std::vector<int64_t> other_dropped;
};

namespace detail {

// No exception may unwind through the library.
struct DuplicatesRelay {
  const DuplicatesProgress* progress;
  std::exception_ptr thrown;

  static int32_t report(void* context, int64_t stage, int64_t done, int64_t total) {
    DuplicatesRelay& relay = *static_cast<DuplicatesRelay*>(context);
    try {
      return (*relay.progress)(stage, done, total) ? 0 : 1;
    } catch (...) {
      relay.thrown = std::current_exception();
      return 1;
    }
  }
};

}  // namespace detail

/// Finds the duplicates at `threshold`, and in the same pass counts them at up to 7 others.
inline DuplicatesSurvey survey_duplicates(const Tensor& rows, double threshold,
                                          const std::vector<double>& other_thresholds,
                                          DuplicatesOptions options = {},
                                          const DuplicatesProgress& progress = nullptr) {
  DuplicatesSurvey found;
  try {
    found.keep.resize(static_cast<size_t>(rows.rows()));
    found.other_dropped.resize(other_thresholds.size());
  } catch (...) {
    // The other ranks must not be left waiting.
    rowfeed_duplicates_find(nullptr, threshold, &options, nullptr, nullptr, nullptr);
    throw;
  }
  options.other_thresholds = other_thresholds.data();
  options.other_threshold_count = other_thresholds.size();
  detail::DuplicatesRelay relay{&progress, nullptr};
  if (progress) {
    options.progress = detail::DuplicatesRelay::report;
    options.progress_context = &relay;
  }
  const rowfeed_status status =
      rowfeed_duplicates_find(rows.get(), threshold, &options, Array(found.keep).get(),
                              found.other_dropped.data(), nullptr);
  if (relay.thrown) std::rethrow_exception(relay.thrown);
  check(status);
  return found;
}

/// For each row, the number of the row that stands for it: its own if it is kept.
/// rowfeed_duplicates_find has the rule.
inline std::vector<int64_t> duplicates(const Tensor& rows, double threshold,
                                       const DuplicatesOptions& options = {},
                                       const DuplicatesProgress& progress = nullptr) {
  return survey_duplicates(rows, threshold, {}, options, progress).keep;
}

}  // namespace rowfeed

#endif  // ROWFEED_DUPLICATES_HPP
