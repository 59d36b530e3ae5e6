// Part of rowfeed.hpp: the assigner and k-means.
#ifndef ROWFEED_CLUSTER_HPP
#define ROWFEED_CLUSTER_HPP

#include <algorithm>
#include <exception>
#include <functional>

#include "table.hpp"

namespace rowfeed {

// The options of an assigner. It keeps the array that is assigned to `weights`.
struct AssignerOptions : detail::Options<rowfeed_assigner_options, rowfeed_assigner_options_init> {
  detail::ArrayOption weights{rowfeed_assigner_options::weights};
};

// The options of k-means. It keeps the arrays and the path that are assigned to its fields.
struct KMeansOptions : detail::Options<rowfeed_kmeans_options, rowfeed_kmeans_options_init> {
  detail::ArrayOption init_centroids{rowfeed_kmeans_options::init_centroids};
  detail::ArrayOption weights{rowfeed_kmeans_options::weights};
  detail::TextOption checkpoint{rowfeed_kmeans_options::checkpoint};
};

// What KMeans::save writes for each of the rows that were fitted.
struct KMeansSaveOptions
    : detail::Options<rowfeed_kmeans_save_options, rowfeed_kmeans_save_options_init> {
  detail::ArrayOption labels{rowfeed_kmeans_save_options::labels};
  detail::ArrayOption distances{rowfeed_kmeans_save_options::distances};
  detail::ArrayOption ids{rowfeed_kmeans_save_options::ids};
  detail::StringsOption string_ids{rowfeed_kmeans_save_options::string_ids};
};

// The vector instructions in use: "avx512", "avx2" or "portable".
inline std::string instruction_set() {
  const char* name = nullptr;
  check(rowfeed_get_instruction_set(&name));
  return name;
}

// Where n rows of d columns fall among k centroids.
struct Assignment {
  // The nearest centroid of each of the n rows.
  std::vector<int64_t> labels;
  // The squared distance from each row to that centroid, or their dot product.
  std::vector<float> distances;
  // For each centroid, the sum of its rows times their weights: k by d.
  std::vector<double> sums;
  // For each centroid, the total weight of its rows, or without weights their number.
  std::vector<double> counts;
};

// Labels a table's rows with their nearest centroids, and adds them up for each centroid.
class Assigner : public detail::Owner<rowfeed_assigner, rowfeed_assigner_free> {
 public:
  using Owner::Owner;

  // An assigner over those rows. See rowfeed_assigner_new.
  explicit Assigner(const Tensor& rows, const AssignerOptions& options = {})
      : Owner(detail::create<rowfeed_assigner>(rowfeed_assigner_new, rows.get(), &options)) {}

  // The shape of this rank's rows.
  Shape shape() const { return detail::shape_of(layout()); }

  // The type of the rows' elements.
  rowfeed_dtype dtype() const { return layout().dtype; }

  // The options that it was made with. See rowfeed_assigner_get_options.
  rowfeed_assigner_options options() const {
    return detail::filled<rowfeed_assigner_options>(rowfeed_assigner_get_options, get());
  }

  // The number of rows on all ranks.
  int64_t count() const {
    int64_t rows = 0;
    check(rowfeed_assigner_get_count(get(), &rows));
    return rows;
  }

  // Fills `out` with those rows, as float32. See rowfeed_assigner_subset.
  void subset(const Array& ids, const Output& out, void* stream = nullptr) const {
    check(rowfeed_assigner_subset(get(), ids.get(), out.get(), stream));
  }

  // Assigns each row to its nearest centroid, and fills the outputs that are not null. See
  // rowfeed_assigner_assign.
  void assign(const Array& centroids, const rowfeed_array* labels, const rowfeed_array* distances,
              const rowfeed_array* sums, const rowfeed_array* counts,
              void* stream = nullptr) const {
    try {
      for (const rowfeed_array* out : {labels, distances, sums, counts})
        detail::ensure_fillable(out);
    } catch (...) {
      fail_other_ranks();
      throw;
    }
    check(rowfeed_assigner_assign(get(), centroids.get(), labels, distances, sums, counts, stream));
  }

  // The same, with all four outputs in new vectors.
  Assignment assign(const Array& centroids) const {
    const rowfeed_array& given = *centroids.get();
    const int64_t* own_shape = layout().shape;
    const int64_t dim = own_shape[1];
    // Centroids of any other shape are the library's to refuse.
    const bool fits = given.ndim == 2 && given.shape && given.shape[0] > 0 && given.shape[1] == dim;
    const int64_t k = fits ? given.shape[0] : 0;
    Assignment out;
    try {
      out.labels.resize(static_cast<size_t>(own_shape[0]));
      out.distances.resize(out.labels.size());
      out.counts.resize(static_cast<size_t>(k));
      out.sums.resize(out.counts.size() * static_cast<size_t>(dim));
    } catch (...) {
      fail_other_ranks();
      throw;
    }
    assign(centroids, Array(out.labels).get(), Array(out.distances).get(),
           Array(out.sums.data(), {k, dim}).get(), Array(out.counts).get());
    return out;
  }

 private:
  // They must not be left waiting for an `assign` that this rank will not make.
  void fail_other_ranks() const {
    rowfeed_assigner_assign(get(), nullptr, nullptr, nullptr, nullptr, nullptr, nullptr);
  }

  rowfeed_layout layout() const {
    return detail::filled<rowfeed_layout>(rowfeed_assigner_get_layout, get());
  }
};

// The result of k-means: centroids, and how they came about. Constructing one runs k-means.
class KMeans : public detail::Owner<rowfeed_kmeans, rowfeed_kmeans_free> {
 public:
  // Returns whether to go on. If it throws, the run stops and the constructor throws the same.
  using Progress = std::function<bool(const rowfeed_kmeans_stats&)>;
  using Owner::Owner;

  // Runs k-means on the rows, for k centroids. See rowfeed_kmeans_new.
  KMeans(const Tensor& rows, int64_t k, const KMeansOptions& options = {},
         const Progress& progress = nullptr, void* stream = nullptr)
      : Owner(fit(rows, k, options, progress, stream)) {}

  // Labels rows as the result with these centroids did. It uses `spherical` and `devices`.
  static KMeans from_centroids(const Array& centroids, const KMeansOptions& options = {},
                               void* stream = nullptr) {
    rowfeed_kmeans* handle = nullptr;
    check(rowfeed_kmeans_from_centroids(centroids.get(), &options, &handle, stream));
    return KMeans(handle);
  }

  // Reads what `save` wrote. Of the options it uses `devices`.
  static KMeans load(const std::string& path, const KMeansOptions& options = {}) {
    return KMeans(
        detail::create<rowfeed_kmeans>(rowfeed_kmeans_load, detail::text(path), &options));
  }

  // Writes the centroids, the statistics, and the labels that it holds or `options` gives.
  void save(const std::string& path, const KMeansSaveOptions& options = {}) const {
    check(rowfeed_kmeans_save(get(), detail::text(path), &options));
  }

  // The bytes of a file without labels, to send to another process.
  std::vector<uint8_t> serialize() const {
    size_t size = 0;
    check(rowfeed_kmeans_serialize(get(), nullptr, 0, &size));
    std::vector<uint8_t> bytes(size);
    check(rowfeed_kmeans_serialize(get(), bytes.data(), bytes.size(), &size));
    return bytes;
  }

  // `load` for those bytes.
  static KMeans deserialize(const std::vector<uint8_t>& bytes, const KMeansOptions& options = {}) {
    return KMeans(detail::create<rowfeed_kmeans>(rowfeed_kmeans_deserialize, bytes.data(),
                                                 bytes.size(), &options));
  }

  // The size of the result, and how the run ended. See rowfeed_kmeans_get_info.
  rowfeed_kmeans_info info() const {
    return detail::filled<rowfeed_kmeans_info>(rowfeed_kmeans_get_info, get());
  }

  // The options that it was made with. See rowfeed_kmeans_get_options.
  rowfeed_kmeans_options options() const {
    return detail::filled<rowfeed_kmeans_options>(rowfeed_kmeans_get_options, get());
  }

  // What happened in each iteration.
  std::vector<rowfeed_kmeans_stats> stats() const {
    std::vector<rowfeed_kmeans_stats> all(static_cast<size_t>(info().iterations));
    int64_t iteration = 0;
    for (rowfeed_kmeans_stats& one : all) {
      one = detail::filled<rowfeed_kmeans_stats>(rowfeed_kmeans_get_stats, get(), iteration++);
    }
    return all;
  }

  // A copy of the centroids, k by d.
  std::vector<float> centroids() const {
    const rowfeed_kmeans_info size = info();
    std::vector<float> values(static_cast<size_t>(size.k * size.dim));
    check(rowfeed_kmeans_get_centroids(get(), Array(values.data(), {size.k, size.dim}).get(),
                                       nullptr));
    return values;
  }

  // The labels that it holds, after a fit with `max_cluster_rows` or from a file that has them.
  // Any other result throws; call `predict` on the rows.
  std::vector<int64_t> labels() const {
    std::vector<int64_t> values(labelled_rows());
    check(rowfeed_kmeans_get_labels(get(), Array(values).get(), nullptr, nullptr));
    return values;
  }

  // The squared distance, or the dot product if spherical, that goes with each of `labels`.
  std::vector<float> distances() const {
    std::vector<float> values(labelled_rows());
    check(rowfeed_kmeans_get_labels(get(), nullptr, Array(values).get(), nullptr));
    return values;
  }

  // The id that goes with each of `labels`, if it was saved with integer ids, and otherwise none.
  std::vector<int64_t> ids() const {
    const int64_t* found = nullptr;
    check(rowfeed_kmeans_get_ids(get(), &found));
    return found ? std::vector<int64_t>(found, found + labelled_rows()) : std::vector<int64_t>();
  }

  // The same for string ids.
  std::vector<std::string> string_ids() const {
    rowfeed_strings found{};
    check(rowfeed_kmeans_get_string_ids(get(), &found));
    return detail::copy_of(found);
  }

  // Gives each row its nearest centroid, under no cap. Fills the outputs that are not null.
  void predict(const Tensor& rows, const rowfeed_array* labels, const rowfeed_array* distances,
               void* stream = nullptr) const {
    detail::ensure_fillable(labels);
    detail::ensure_fillable(distances);
    check(rowfeed_kmeans_predict(get(), rows.get(), labels, distances, stream));
  }

  // The nearest centroid of each row.
  std::vector<int64_t> predict(const Tensor& rows) const {
    std::vector<int64_t> labels(static_cast<size_t>(rows.rows()));
    predict(rows, Array(labels).get(), nullptr);
    return labels;
  }

  // A number that changes with the values of `rows`. See rowfeed_kmeans_checksum_rows.
  uint64_t checksum_rows(const Tensor& rows) const {
    uint64_t checksum = 0;
    check(rowfeed_kmeans_checksum_rows(get(), rows.get(), &checksum));
    return checksum;
  }

 private:
  size_t labelled_rows() const {
    return static_cast<size_t>(std::max<int64_t>(info().labelled_rows, 0));
  }

  // No exception may unwind through the library.
  struct Relay {
    const Progress* progress;
    std::exception_ptr thrown;

    static int32_t report(void* context, const rowfeed_kmeans_stats* stats) {
      Relay& relay = *static_cast<Relay*>(context);
      try {
        return (*relay.progress)(*stats) ? 0 : 1;
      } catch (...) {
        relay.thrown = std::current_exception();
        return 1;
      }
    }
  };

  static rowfeed_kmeans* fit(const Tensor& rows, int64_t k, KMeansOptions options,
                             const Progress& progress, void* stream) {
    Relay relay{&progress, nullptr};
    if (progress) {
      options.progress = Relay::report;
      options.progress_context = &relay;
    }
    rowfeed_kmeans* handle = nullptr;
    const rowfeed_status status = rowfeed_kmeans_new(rows.get(), k, &options, &handle, stream);
    if (relay.thrown) std::rethrow_exception(relay.thrown);
    check(status);
    return handle;
  }
};

}  // namespace rowfeed

#endif  // ROWFEED_CLUSTER_HPP
