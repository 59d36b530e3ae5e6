#include <vector>

#include "check.hpp"

using Numbers = std::vector<int64_t>;

namespace {

// Points on a line, at 0, 2, 4, 5 and 1.
rowfeed::Tensor points() {
  const std::vector<float> values{0, 7, 2, 7, 4, 7, 5, 7, 1, 7};
  return rowfeed::Tensor(rowfeed::Array(values.data(), {5, 2}));
}

rowfeed::DuplicatesOptions by_distance() {
  rowfeed::DuplicatesOptions options;
  options.metric = ROWFEED_METRIC_L2;
  return options;
}

}  // namespace

TEST(only_a_kept_row_stands_for_others) {
  CHECK(rowfeed::duplicates(points(), 2, by_distance()) == Numbers{0, 0, 2, 2, 0});
  CHECK(rowfeed::duplicates(points(), 0.98) == Numbers{0, 1, 2, 2, 0});
}

TEST(a_survey_of_duplicates_counts_other_thresholds) {
  const auto survey = rowfeed::survey_duplicates(points(), 2, {0.5, 1, 9}, by_distance());
  CHECK(survey.keep == Numbers{0, 0, 2, 2, 0});
  CHECK(survey.other_dropped == Numbers{0, 2, 4});
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "other_thresholds[1] is 2",
              rowfeed::survey_duplicates(points(), 0.9, {0.8, 2}));
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "the limit is 7",
              rowfeed::survey_duplicates(points(), 0.9, std::vector<double>(8)));
}

TEST(progress_cancels_a_search_for_duplicates_by_its_answer_or_by_throwing) {
  const auto until_comparing = [](int64_t stage, int64_t, int64_t) {
    return stage != ROWFEED_DUPLICATES_COMPARING;
  };
  CHECK_ERROR(ROWFEED_ERROR_CANCELLED, "cancelled",
              rowfeed::duplicates(points(), 0.9, {}, until_comparing));
  const auto throwing = [](int64_t, int64_t, int64_t) -> bool {
    throw rowfeed::Error(ROWFEED_ERROR_IO, "from progress");
  };
  CHECK_ERROR(ROWFEED_ERROR_IO, "from progress", rowfeed::duplicates(points(), 0.9, {}, throwing));
}
