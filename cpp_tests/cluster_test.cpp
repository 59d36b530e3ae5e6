#include <cstdio>
#include <cstdlib>
#include <limits>
#include <string>
#include <vector>

#include "check.hpp"

using rowfeed::Array;
using rowfeed::Assigner;
using rowfeed::KMeans;
using rowfeed::Tensor;
using Doubles = std::vector<double>;
using Floats = std::vector<float>;
using Labels = std::vector<int64_t>;

namespace {

Array pairs(const Floats& values) {
  return Array(values.data(), {static_cast<int64_t>(values.size() / 2), 2});
}

// Three points near (1, 1) and two near (11, 10).
Tensor points() { return Tensor(pairs({0, 0, 10, 10, 3, 0, 12, 10, 0, 3})); }

}  // namespace

TEST(an_assigner_labels_and_sums_after_its_tensor_is_freed) {
  const Assigner assigner(points());
  CHECK(assigner.count() == 5);
  const rowfeed::Assignment found = assigner.assign(pairs({0, 0, 10, 10, 0, 0}));
  CHECK(found.labels == Labels{0, 1, 0, 1, 0});
  CHECK(found.distances == Floats{0, 0, 9, 4, 9});
  CHECK(found.sums == Doubles{3, 3, 22, 20, 0, 0});
  CHECK(found.counts == Doubles{3, 2, 0});

  Floats subset(4);
  assigner.subset(Labels{4, 1}, Array(subset.data(), {2, 2}));
  CHECK(subset == Floats{0, 3, 10, 10});
}

TEST(an_assigner_weighs_rows_and_fills_only_what_is_asked) {
  const Floats weights{1, 2, 4, 8, 0.5};
  const Array view(weights);
  rowfeed::AssignerOptions options;
  options.metric = ROWFEED_METRIC_INNER_PRODUCT;
  options.weights = view.get();
  Doubles counts(2);
  Assigner(points(), options)
      .assign(pairs({0, 1, 1, 0}), nullptr, nullptr, nullptr, Array(counts).get());
  CHECK(counts == Doubles{3.5, 12});
}

TEST(a_pointer_to_a_const_array_is_no_output) {
  const rowfeed_status invalid = ROWFEED_ERROR_INVALID_ARGUMENT;
  const Labels labels(5, -1);
  const Doubles sums(2, -1);
  const Assigner assigner(points());
  CHECK_ERROR(invalid, "an output is const",
              rowfeed::KMeans(points(), 2).predict(points(), Array(labels).get(), nullptr));
  CHECK_ERROR(
      invalid, "an output is const",
      assigner.assign(pairs({0, 0}), nullptr, nullptr, Array(sums.data(), {1, 2}).get(), nullptr));
  CHECK_ERROR(invalid, "an output is const", rowfeed::Output(*Array(labels).get()).get());
  CHECK(labels == Labels(5, -1) && sums == Doubles(2, -1));
}

TEST(an_assigner_refuses_bad_input_and_stays_usable) {
  const rowfeed_status invalid = ROWFEED_ERROR_INVALID_ARGUMENT;
  const Assigner assigner(points());
  Floats out(2);
  const Floats origin{0, 0};
  CHECK_ERROR(invalid, "an output is const", assigner.subset(Labels{0}, pairs(origin)));
  CHECK_ERROR(ROWFEED_ERROR_BAD_ID, "ids[0] is 5",
              assigner.subset(Labels{5}, Array(out.data(), {1, 2})));
  CHECK_ERROR(invalid, "centroids has shape [2]", assigner.assign(origin));
  CHECK_ERROR(invalid, "centroids[0, 1] is inf",
              assigner.assign(pairs({0, std::numeric_limits<float>::infinity()})));
  CHECK_ERROR(ROWFEED_ERROR_BAD_DTYPE, "labels has dtype float32",
              assigner.assign(pairs(origin), Array(out).get(), nullptr, nullptr, nullptr));
  CHECK_ERROR(invalid, "centroids is NULL",
              rowfeed::check(rowfeed_assigner_assign(assigner.get(), nullptr, nullptr, nullptr,
                                                     nullptr, nullptr, nullptr)));
  rowfeed::AssignerOptions options;
  options.metric = 7;
  CHECK_ERROR(invalid, "metric is 7", Assigner(points(), options).count());
  CHECK(assigner.assign(pairs(origin)).counts == Doubles{5});
}

TEST(kmeans_finds_the_means_and_says_how_it_ended) {
  const Floats start{0, 0, 3, 0};
  const Array view = pairs(start);
  rowfeed::KMeansOptions options;
  options.init_centroids = view.get();
  const KMeans result(points(), 2, options);
  CHECK(result.centroids() == Floats{1, 1, 11, 10});
  CHECK(result.predict(points()) == Labels{0, 1, 0, 1, 0});
  CHECK(result.info().ending == ROWFEED_KMEANS_CONVERGED);
  CHECK(result.stats().size() == 3 && result.stats().back().objective == 14);

  const rowfeed_kmeans_info few = KMeans(Tensor(pairs({1, 2, 1, 2, 3, 4})), 3).info();
  CHECK(few.ending == ROWFEED_KMEANS_FEW_DISTINCT_ROWS && few.distinct_rows == 2);
}

TEST(progress_can_cancel_or_throw) {
  Labels heard;
  const auto twice = [&](const rowfeed_kmeans_stats& stats) {
    heard.push_back(stats.iteration);
    return heard.size() < 2;
  };
  CHECK_ERROR(ROWFEED_ERROR_CANCELLED, "progress", KMeans(points(), 2, {}, twice).info());
  CHECK(heard == Labels{0, 1});
  const auto throws = [](const rowfeed_kmeans_stats&) -> bool {
    throw rowfeed::Error(ROWFEED_ERROR_IO, "the log is full");
  };
  CHECK_ERROR(ROWFEED_ERROR_IO, "the log is full", KMeans(points(), 2, {}, throws).info());
}

TEST(hierarchical_kmeans_resumes_within_a_budget) {
  rowfeed::KMeansOptions options;
  options.hierarchical = 1;
  const std::vector<float> expected = KMeans(points(), 4, options).centroids();

  char folder[] = "/tmp/rowfeed-kmeans-XXXXXX";
  CHECK(mkdtemp(folder) != nullptr);
  const std::string path = std::string(folder) + "/fit";
  options.checkpoint = (std::string(folder) + "/fit").c_str();  // the options keep a copy
  options.memory_budget = 1000;
  const rowfeed_status invalid = ROWFEED_ERROR_INVALID_ARGUMENT;
  CHECK_ERROR(invalid, "memory_budget is 1000", KMeans(points(), 4, options).info());
  options.memory_budget = 10000000000;
  Labels heard;
  const auto all_but_the_first = [&](const rowfeed_kmeans_stats& stats) {
    heard.push_back(stats.iteration);
    return heard.size() > 1;
  };
  CHECK_ERROR(ROWFEED_ERROR_CANCELLED, "progress",
              KMeans(points(), 4, options, all_but_the_first).info());
  CHECK(KMeans(points(), 4, options, all_but_the_first).centroids() == expected);
  CHECK(heard == Labels{0, 1});
  CHECK_ERROR(invalid, "k was 4 and is now 3", KMeans(points(), 3, options).info());
  CHECK(std::remove(path.c_str()) == 0 && std::remove(folder) == 0);
}

TEST(kmeans_refuses_bad_input) {
  const rowfeed_status invalid = ROWFEED_ERROR_INVALID_ARGUMENT;
  CHECK_ERROR(invalid, "k is 6, but there are only 5 rows", KMeans(points(), 6).info());
  rowfeed::KMeansOptions options;
  options.init = 9;
  CHECK_ERROR(invalid, "init is 9", KMeans(points(), 2, options).info());
  rowfeed_kmeans* handle = nullptr;
  CHECK_ERROR(invalid, "rows is NULL",
              rowfeed::check(rowfeed_kmeans_new(nullptr, 2, nullptr, &handle, nullptr)));
  const KMeans result(points(), 2);
  CHECK_ERROR(invalid, "iteration is -1",
              rowfeed::detail::filled<rowfeed_kmeans_stats>(rowfeed_kmeans_get_stats, result.get(),
                                                            int64_t{-1}));
}

TEST(the_instruction_set_has_a_known_name) {
  const std::string name = rowfeed::instruction_set();
  CHECK(name == "avx512" || name == "avx2" || name == "portable");
}

TEST(saved_centroids_label_rows_as_their_result_did) {
  const KMeans fitted(points(), 2);
  const Floats centroids = fitted.centroids();
  const KMeans restored = KMeans::from_centroids(Array(centroids.data(), {2, fitted.info().dim}));
  CHECK(restored.centroids() == centroids && restored.info().iterations == 0);
  CHECK(restored.predict(points()) == fitted.predict(points()));
}

TEST(a_checksum_shows_that_borrowed_rows_have_changed) {
  Floats values{0, 1, 8, 9};
  const rowfeed::Tensor rows = rowfeed::Tensor::borrow(Array(values.data(), {4, 1}));
  const KMeans fitted(rows, 2);
  const uint64_t checksum = fitted.checksum_rows(rows);
  CHECK(fitted.checksum_rows(rows) == checksum);
  values[3] = 10;
  CHECK(fitted.checksum_rows(rows) != checksum);
}

TEST(an_output_may_overlap_no_other_array_of_the_call) {
  const rowfeed_status invalid = ROWFEED_ERROR_INVALID_ARGUMENT;
  Floats values{0, 1, 8, 9};
  const rowfeed::Tensor rows = rowfeed::Tensor::borrow(Array(values.data(), {4, 1}));
  const rowfeed::Assigner assigner(rows);
  const KMeans fitted(rows, 2);
  Floats spare{0, 9, 0, 0};
  Labels labels{0, 1, 2, 3};
  const Array own_rows(values);
  const Array centroids(spare.data(), {2, 1});
  const Array over_centroids(spare);
  const Array ids(labels);
  const Array over_ids(labels.data(), rowfeed::dtype_of<float>(), {4});
  CHECK_ERROR(invalid, "overlap", fitted.predict(rows, nullptr, own_rows.get()));
  CHECK_ERROR(invalid, "overlap", fitted.predict(rows, ids.get(), over_ids.get()));
  CHECK_ERROR(invalid, "overlap",
              assigner.assign(centroids, nullptr, own_rows.get(), nullptr, nullptr));
  CHECK_ERROR(invalid, "overlap",
              assigner.assign(centroids, nullptr, over_centroids.get(), nullptr, nullptr));
  CHECK_ERROR(invalid, "overlap", assigner.subset(ids, Array(values.data(), {4, 1})));
  CHECK_ERROR(invalid, "overlap",
              assigner.subset(ids, Array(labels.data(), rowfeed::dtype_of<float>(), {4, 1})));
  CHECK(values == Floats{0, 1, 8, 9} && spare == Floats{0, 9, 0, 0} &&
        labels == Labels{0, 1, 2, 3});
}

TEST(options_keep_the_arrays_that_they_are_given) {
  const Floats values{0, 2, 8, 12};
  const Tensor rows(Array(values.data(), {4, 1}));
  const Floats start{0, 12};
  rowfeed::KMeansOptions copy;
  {
    rowfeed::KMeansOptions options;
    options.weights = Array(Floats{1, 3, 3, 1}).get();
    options.init_centroids = Array(start.data(), {2, 1}).get();
    copy = options;  // NOLINT(performance-use-std-move): the copy is what is tested
  }
  CHECK(KMeans(rows, 2, copy).centroids() == Floats{1.5F, 9});
  rowfeed::AssignerOptions options;
  options.weights = Floats{1, 3, 3, 2};
  CHECK(Assigner(rows, options).assign(Array(start.data(), {2, 1})).counts == Doubles{4, 5});
}

TEST(a_capped_result_holds_its_labels_and_keeps_them_in_its_file) {
  const Floats values{-9, 0, 4, 10};
  const Tensor rows(Array(values.data(), {4, 1}));
  const Floats start{0, 10};
  rowfeed::KMeansOptions options;
  options.init_centroids = Array(start.data(), {2, 1});
  options.iterations = 0;
  options.max_cluster_rows = 2;
  const KMeans fitted(rows, 2, options);
  CHECK(fitted.labels() == Labels{0, 0, 1, 1} && fitted.distances() == Floats{81, 0, 36, 0});
  CHECK(fitted.predict(rows) == Labels{0, 0, 0, 1});

  const test::Folder folder;
  const std::string path = folder / "result";
  const std::vector<std::string> names{"a", "b", "", "d"};
  rowfeed::KMeansSaveOptions with_names;
  with_names.string_ids = names;
  fitted.save(path, with_names);
  const KMeans loaded = KMeans::load(path);
  CHECK(loaded.labels() == fitted.labels() && loaded.distances() == fitted.distances());
  CHECK(loaded.string_ids() == names && loaded.ids().empty());
  CHECK(loaded.predict(rows) == fitted.predict(rows));

  options.max_cluster_rows = 1;
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "at least 2", KMeans(rows, 2, options).info());
}

TEST(a_result_without_a_cap_saves_the_labels_that_it_is_given) {
  const Floats values{1, 2, -8, -9};
  const Tensor rows(Array(values.data(), {4, 1}));
  rowfeed::KMeansOptions options;
  options.spherical = 1;
  const KMeans fitted(rows, 2, options);
  CHECK(fitted.info().labelled_rows == -1);
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "holds no labels", fitted.labels());
  CHECK(KMeans::deserialize(fitted.serialize()).centroids() == fitted.centroids());

  Labels labels(4);
  Floats distances(4);
  fitted.predict(rows, Array(labels).get(), Array(distances).get());
  const Labels ids{7, 5, 3, 1};
  rowfeed::KMeansSaveOptions contents;
  contents.labels = labels;
  contents.distances = distances;
  contents.ids = ids;
  const test::Folder folder;
  const std::string path = folder / "result";
  fitted.save(path, contents);
  const KMeans loaded = KMeans::load(path);
  CHECK(loaded.labels() == labels && loaded.ids() == ids && loaded.options().spherical == 1);
  CHECK(loaded.distances() == Floats{1, 2, 8, 9});
}
