// Part of rowfeed.hpp: building and extending indexes.
#ifndef ROWFEED_INDEX_BUILDER_HPP
#define ROWFEED_INDEX_BUILDER_HPP

#include <exception>
#include <functional>

#include "index.hpp"
#include "table.hpp"

namespace rowfeed {

// The metric, the seed, the devices and the ranks of a build.
using IndexBuilderOptions =
    detail::Options<rowfeed_index_builder_options, rowfeed_index_builder_options_init>;

// Returns whether to go on. If it throws, the call stops and throws the same.
using IndexProgress = std::function<bool(const rowfeed_index_progress&)>;

// The rows from `start` up to `stop`, which a callback is to make.
class IndexBlock {
 public:
  // The builder makes one for each call of the callback.
  IndexBlock(int64_t first, int64_t end, rowfeed_index_block* block)
      : start(first), stop(end), block_(block) {}

  // Gives the block its rows, and perhaps their ids. It copies both.
  void set(const Array& rows) const { check(rowfeed_index_block_set(block_, rows.get(), nullptr)); }
  void set(const Array& rows, const Array& ids) const {
    check(rowfeed_index_block_set(block_, rows.get(), ids.get()));
  }

  // The block has the rows from `start` up to `stop`.
  const int64_t start, stop;

 private:
  rowfeed_index_block* block_;
};

namespace detail {

// Runs the callbacks of a build. No exception may unwind through the library.
class IndexRelay {
 public:
  using ReadBlock = std::function<void(const IndexBlock&)>;

  explicit IndexRelay(IndexProgress progress) : progress_(std::move(progress)) {}

  IndexBuilderOptions with_progress(IndexBuilderOptions options) {
    if (progress_) {
      options.progress = report;
      options.progress_context = this;
    }
    return options;
  }

  rowfeed_status add(rowfeed_index_builder* builder, int64_t count, const ReadBlock& read_block,
                     const rowfeed_array* ids, const char* fingerprint) {
    Reading reading{this, &read_block};
    return rowfeed_index_builder_add_blocks(builder, count, read, &reading, ids, fingerprint);
  }

  // Throws what a callback has thrown, or else for the status.
  void finish(rowfeed_status status) {
    const std::exception_ptr thrown = thrown_;
    thrown_ = nullptr;
    if (thrown) std::rethrow_exception(thrown);
    check(status);
  }

 private:
  struct Reading {
    IndexRelay* relay;
    const ReadBlock* read_block;
  };

  template <class Callback>
  int32_t run(Callback callback) {
    try {
      return callback() ? 0 : 1;
    } catch (...) {
      thrown_ = std::current_exception();
      return 1;
    }
  }

  static int32_t report(void* context, const rowfeed_index_progress* progress) {
    IndexRelay& relay = *static_cast<IndexRelay*>(context);
    return relay.run([&] { return relay.progress_(*progress); });
  }

  static int32_t read(void* context, int64_t start, int64_t stop, rowfeed_index_block* block) {
    const Reading& reading = *static_cast<Reading*>(context);
    return reading.relay->run([&] {
      (*reading.read_block)(IndexBlock(start, stop, block));
      return true;
    });
  }

  IndexProgress progress_;
  std::exception_ptr thrown_;
};

}  // namespace detail

// Trains an index on the rows, adds them, and writes it to `path`. An empty `work_dir` is none.
inline void build_index(const Tensor& rows, const std::string& spec, const std::string& path,
                        const std::string& work_dir = "", const IndexBuilderOptions& options = {},
                        const rowfeed_array* ids = nullptr, IndexProgress progress = nullptr) {
  detail::IndexRelay relay(std::move(progress));
  const IndexBuilderOptions relayed = relay.with_progress(options);
  relay.finish(rowfeed_index_build(rows.get(), ids, detail::text(spec), detail::text(path),
                                   work_dir.empty() ? nullptr : detail::text(work_dir), &relayed));
}

// The index has the store's ids.
inline void build_index(const Store& rows, const std::string& spec, const std::string& path,
                        const std::string& work_dir = "", const IndexBuilderOptions& options = {},
                        IndexProgress progress = nullptr) {
  const detail::IndexedRows given(rows);
  build_index(given.rows(), spec, path, work_dir, options, given.ids(), std::move(progress));
}

// Adds rows to the trained index in a file, which gets all of them or stays as it is. Returns the
// number of rows that it then has. With null `ids` they are numbered on from the index's count. An
// empty `work_dir` is none.
inline int64_t add_to_index(const std::string& path, const Tensor& rows,
                            const rowfeed_array* ids = nullptr, const std::string& work_dir = "",
                            const IndexBuilderOptions& options = {},
                            IndexProgress progress = nullptr) {
  detail::IndexRelay relay(std::move(progress));
  const IndexBuilderOptions relayed = relay.with_progress(options);
  const char* folder = work_dir.empty() ? nullptr : detail::text(work_dir);
  int64_t count = 0;
  relay.finish(rowfeed_index_add(detail::text(path), rows.get(), ids, folder, &relayed, &count));
  return count;
}

// The rows keep the store's ids, if it has any.
inline int64_t add_to_index(const std::string& path, const Store& rows,
                            const std::string& work_dir = "",
                            const IndexBuilderOptions& options = {},
                            IndexProgress progress = nullptr) {
  const detail::IndexedRows given(rows);
  return add_to_index(path, given.rows(), given.ids(), work_dir, options, std::move(progress));
}

// Trains and fills an index step by step. After a kill, the same calls skip their finished work.
class IndexBuilder : public detail::Owner<rowfeed_index_builder, rowfeed_index_builder_free> {
 public:
  // Calls `set` on the block. If it throws, the add stops and throws the same.
  using ReadBlock = detail::IndexRelay::ReadBlock;
  using Owner::Owner;

  // For rows of `dim` columns. `spec` is a factory string, such as IVF1024,PQ32.
  IndexBuilder(const std::string& spec, int64_t dim, const std::string& work_dir,
               const IndexBuilderOptions& options = {}, IndexProgress progress = nullptr)
      : IndexBuilder(std::make_shared<detail::IndexRelay>(std::move(progress)), options,
                     rowfeed_index_builder_new, detail::text(spec), dim, detail::text(work_dir)) {}

  // Adds to the trained index in a file.
  static IndexBuilder open(const std::string& path, const std::string& work_dir,
                           const IndexBuilderOptions& options = {},
                           IndexProgress progress = nullptr) {
    return IndexBuilder(std::make_shared<detail::IndexRelay>(std::move(progress)), options,
                        rowfeed_index_builder_open, detail::text(path), detail::text(work_dir));
  }

  // Trains on samples of the rows, and adds none of them.
  void train(const Tensor& rows) { relay().finish(rowfeed_index_builder_train(get(), rows.get())); }

  // With null `ids`, the rows are numbered in the order of adding.
  void add(const Tensor& rows, const rowfeed_array* ids = nullptr) {
    relay().finish(rowfeed_index_builder_add(get(), rows.get(), ids));
  }

  // The rows keep the store's ids, if it has any.
  void add(const Store& rows) {
    const detail::IndexedRows given(rows);
    add(given.rows(), given.ids());
  }

  // Adds `count` rows that `read_block` makes. A rerun with another `fingerprint` is refused.
  void add(int64_t count, const ReadBlock& read_block, const rowfeed_array* ids = nullptr,
           const char* fingerprint = nullptr) {
    relay().finish(relay().add(get(), count, read_block, ids, fingerprint));
  }

  // Writes the index with the rows so far, whole or not at all.
  void write(const std::string& path) {
    relay().finish(rowfeed_index_builder_write(get(), detail::text(path)));
  }

  // The number of rows that `write` would write.
  int64_t count() const {
    int64_t rows = 0;
    check(rowfeed_index_builder_get_count(get(), &rows));
    return rows;
  }

  // The options that it was made with, and the metric of the index that it writes.
  rowfeed_index_builder_options options() const {
    return detail::filled<rowfeed_index_builder_options>(rowfeed_index_builder_get_options, get());
  }

 private:
  using Relay = std::shared_ptr<detail::IndexRelay>;

  template <class Function, class... Arguments>
  IndexBuilder(Relay relay, const IndexBuilderOptions& options, Function make,
               Arguments... arguments)
      : Owner(create(relay->with_progress(options), make, arguments...)),
        relay_(std::move(relay)) {}

  template <class Function, class... Arguments>
  static rowfeed_index_builder* create(const IndexBuilderOptions& options, Function make,
                                       Arguments... arguments) {
    return detail::create<rowfeed_index_builder>(make, arguments..., &options);
  }

  // A builder that came as a C handle has none at first.
  detail::IndexRelay& relay() {
    if (!relay_) relay_ = std::make_shared<detail::IndexRelay>(nullptr);
    return *relay_;
  }

  Relay relay_;
};

}  // namespace rowfeed

#endif  // ROWFEED_INDEX_BUILDER_HPP
