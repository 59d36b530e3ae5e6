// Part of rowfeed.hpp: searching an index file.
#ifndef ROWFEED_INDEX_HPP
#define ROWFEED_INDEX_HPP

#include "table.hpp"

namespace rowfeed {

// How hard a search looks. To rerank, set `rerank_tensor` or `rerank_store` to a table's `get()`.
using IndexSearchOptions =
    detail::Options<rowfeed_index_search_options, rowfeed_index_search_options_init>;

// The best k rows for each of n queries, best first.
struct Neighbors {
  // The distance or the dot product of each neighbour, n by k.
  std::vector<float> distances;
  // The id of each neighbour, n by k.
  std::vector<int64_t> ids;
};

namespace detail {

// A store's rows, and its ids unless they are row numbers.
class IndexedRows {
 public:
  explicit IndexedRows(const Store& store)
      : rows_(store.rows_of_ids()),
        has_ids_(store.has_ids()),
        ids_(has_ids_ ? store.ids() : std::vector<int64_t>()),
        view_(ids_) {}

  const Tensor& rows() const { return rows_; }
  const rowfeed_array* ids() const { return has_ids_ ? view_.get() : nullptr; }

 private:
  Tensor rows_;
  bool has_ids_;
  std::vector<int64_t> ids_;
  Array view_;
};

}  // namespace detail

// A Faiss index file, mapped for searching. Any number of threads may search it at once.
class Index : public detail::Owner<rowfeed_index, rowfeed_index_free> {
 public:
  using Owner::Owner;

  // Opens a file that rowfeed or Faiss wrote.
  static Index open(const std::string& path) {
    return Index(detail::create<rowfeed_index>(rowfeed_index_open, detail::text(path)));
  }

  // Its spec, metric, size and default settings.
  rowfeed_index_info info() const {
    return detail::filled<rowfeed_index_info>(rowfeed_index_get_info, get());
  }

  // Stands for the file's bytes, all of which it reads.
  uint64_t checksum() const {
    uint64_t checksum = 0;
    check(rowfeed_index_checksum(get(), &checksum));
    return checksum;
  }

  // Fills `distances` and `ids`, both n by k, with each query's best rows.
  void search(const Array& queries, int64_t k, const IndexSearchOptions& options,
              const Output& distances, const Output& ids, void* stream = nullptr) const {
    check(rowfeed_index_search(get(), queries.get(), k, &options, distances.get(), ids.get(),
                               stream));
  }

  // The same, into new vectors.
  Neighbors search(const Array& queries, int64_t k, const IndexSearchOptions& options = {}) const {
    const rowfeed_array& given = *queries.get();
    // Any other k or shape is the library's to refuse.
    Shape shape{k > 0 && k <= ROWFEED_INDEX_MAX_K ? k : 0};
    const bool several = given.ndim == 2 && given.shape && given.shape[1] == info().dim;
    if (several) shape.insert(shape.begin(), given.shape[0] > 0 ? given.shape[0] : 0);
    Neighbors out;
    out.distances.resize(static_cast<size_t>(shape.back()) *
                         static_cast<size_t>(several ? shape[0] : 1));
    out.ids.resize(out.distances.size());
    search(queries, k, options, Array(out.distances.data(), shape), Array(out.ids.data(), shape));
    return out;
  }

  // The share of the queries' k exact neighbours among `rows` that a search finds.
  // `ids` are those that the rows were given, or null for row numbers.
  double recall(const Tensor& rows, const Array& queries, int64_t k,
                const IndexSearchOptions& options = {}, const rowfeed_array* ids = nullptr) const {
    double share = 0;
    check(rowfeed_index_recall(get(), rows.get(), ids, queries.get(), k, &options, &share));
    return share;
  }

  // The same for rows that have the store's ids.
  double recall(const Store& rows, const Array& queries, int64_t k,
                const IndexSearchOptions& options = {}) const {
    const detail::IndexedRows given(rows);
    return recall(given.rows(), queries, k, options, given.ids());
  }
};

}  // namespace rowfeed

#endif  // ROWFEED_INDEX_HPP
