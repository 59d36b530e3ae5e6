// Part of rowfeed.hpp: batches that are looked up ahead. rowfeed.h has the contract of each call.
#ifndef ROWFEED_LOADER_HPP
#define ROWFEED_LOADER_HPP

#include <exception>
#include <functional>
#include <map>

#include "graph.hpp"
#include "partitioned.hpp"
#include "sampler.hpp"
#include "table.hpp"

namespace rowfeed {

// The ids of one batch, and their rows in one table. The arrays last as long as this does.
class Batch : public detail::Owner<rowfeed_batch, rowfeed_batch_free> {
 public:
  using Owner::Owner;

  // All that the batch holds. See rowfeed_batch_get_info.
  rowfeed_batch_info info() const {
    return detail::filled<rowfeed_batch_info>(rowfeed_batch_get_info, get());
  }

  // A view of the rows.
  const rowfeed_array& rows() const { return *info().rows; }

  // The type of the rows' elements.
  rowfeed_dtype dtype() const { return rows().dtype; }

  // The shape of the ids, then that of a row.
  Shape shape() const { return detail::shape_of(rows()); }

  // The first row, on the host or on the loader's GPU.
  void* data() const { return rows().data; }

  // A copy of the ids, in row-major order.
  std::vector<int64_t> ids() const { return values<int64_t>(info().ids); }

  // From a sampler, 1 for each id that is padding or that starts a piece. Otherwise empty.
  std::vector<uint8_t> marks() const { return values<uint8_t>(info().marks); }

 private:
  template <class T>
  static std::vector<T> values(const rowfeed_array* array) {
    if (!array) return {};
    int64_t count = 1;
    for (int32_t axis = 0; axis < array->ndim; ++axis) count *= array->shape[axis];
    const auto* first = static_cast<const T*>(array->data);
    return {first, first + count};
  }
};

// A batch whose ids a loader's source is asked for. Setting none ends the epoch.
class BatchIds {
 public:
  // The loader makes one for each call of its source.
  BatchIds(uint64_t its_epoch, int64_t its_step, rowfeed_batch_ids* batch)
      : epoch(its_epoch), step(its_step), batch_(batch) {}

  // The same ids for all tables.
  void set(const Array& ids, void* stream = nullptr) const { set_table(-1, ids, stream); }

  // The ids for the table that was added as that number, from 0.
  void set_table(int64_t table, const Array& ids, void* stream = nullptr) const {
    check(rowfeed_batch_ids_set(batch_, table, ids.get(), stream));
  }

  // The epoch of the batch that is asked for.
  uint64_t epoch;
  // Its step in that epoch, from 0.
  int64_t step;

 private:
  rowfeed_batch_ids* batch_;
};

namespace detail {

// A loader's callback. What it throws waits here for its batch's turn.
struct IdSource {
  static rowfeed_status call(void* context, uint64_t epoch, int64_t step, rowfeed_batch_ids* ids) {
    auto& source = *static_cast<IdSource*>(context);
    source.thrown.erase(step);  // from before a seek
    try {
      source.give(BatchIds(epoch, step, ids));
      return ROWFEED_OK;
    } catch (...) {
      source.thrown[step] = std::current_exception();
      return ROWFEED_ERROR_INVALID_ARGUMENT;
    }
  }

  std::function<void(const BatchIds&)> give;
  std::map<int64_t, std::exception_ptr> thrown;
};

}  // namespace detail

// Hands out batches whose rows were looked up while the caller worked on earlier ones.
//
//   rowfeed::Loader loader(sampler);
//   loader.add(features).add(labels);
//   for (std::vector<rowfeed::Batch> batch; loader.next(batch);) train(batch[0], batch[1]);
class Loader : public detail::Owner<rowfeed_loader, rowfeed_loader_free> {
 public:
  // How far ahead the loader looks, where its rows go, and the other options.
  using Options = detail::Options<rowfeed_loader_options, rowfeed_loader_options_init>;
  using Owner::Owner;

  // A loader of the sampler's batches. See rowfeed_loader_new_sampler and
  // rowfeed_loader_new_sequence.
  explicit Loader(const Sampler& sampler, const Options& options = Options())
      : Owner(detail::create<rowfeed_loader>(rowfeed_loader_new_sampler, sampler.get(), &options)) {
  }

  explicit Loader(const SequenceSampler& sampler, const Options& options = Options())
      : Owner(
            detail::create<rowfeed_loader>(rowfeed_loader_new_sequence, sampler.get(), &options)) {}

  // `source` is called inside next(), some batches ahead. What it throws is thrown at its batch.
  explicit Loader(std::function<void(const BatchIds&)> source, const Options& options = Options())
      : Loader(std::make_shared<detail::IdSource>(detail::IdSource{std::move(source), {}}),
               options) {}

  // Adds a table in which each batch is looked up. Call it before the first batch. `name` is for
  // messages.
  Loader& add(const Tensor& tensor, const char* name = nullptr, const GatherOptions& options = {}) {
    check(rowfeed_loader_add_tensor(get(), tensor.get(), name, &options));
    return *this;
  }

  Loader& add(const Store& store, const char* name = nullptr, const GatherOptions& options = {}) {
    check(rowfeed_loader_add_store(get(), store.get(), name, &options));
    return *this;
  }

  Loader& add(const PartitionedStore& parts, const std::string& table,
              const GatherOptions& options = {}) {
    check(rowfeed_loader_add_partitioned(get(), parts.get(), detail::text(table), &options));
    return *this;
  }

  // Has the last `count` tables fill the columns of one batch.
  Loader& join_columns(size_t count) {
    check(rowfeed_loader_join_columns(get(), count));
    return *this;
  }

  /// Has each batch sample the neighbourhood of the source's ids, which are nodes.
  Loader& set_graph(const Graph& graph, const Array& fanouts,
                    const GraphSample::Options& options = {}) {
    check(rowfeed_loader_set_graph(get(), graph.get(), nullptr, fanouts.get(), &options));
    return *this;
  }

  /// The same, where the source's ids are positions in `input_nodes`.
  Loader& set_graph_with_nodes(const Graph& graph, const Array& input_nodes, const Array& fanouts,
                               const GraphSample::Options& options = {}) {
    check(rowfeed_loader_set_graph(get(), graph.get(), input_nodes.get(), fanouts.get(), &options));
    return *this;
  }

  /// Has the table that was added last be looked up by the sampled nodes of that type.
  Loader& look_up_by_nodes(int64_t node_type = 0) {
    check(rowfeed_loader_look_up_by_nodes(get(), node_type));
    return *this;
  }

  /// Has the table that was added last be looked up by the ids of the sampled edges of that type.
  Loader& look_up_by_edges(int64_t edge_type = 0) {
    check(rowfeed_loader_look_up_by_edges(get(), edge_type));
    return *this;
  }

  /// The sample of the batch that next() has just given. It can be taken once.
  GraphSample take_sample() {
    return GraphSample(detail::create<rowfeed_graph_sample>(rowfeed_loader_take_sample, get()));
  }

  // Replaces `batches` with the next batch of each table. At the end of an epoch it returns false,
  // and moves to the start of the next. Later work on `stream` waits for rows on a GPU.
  bool next(std::vector<Batch>& batches, void* stream = nullptr) {
    batches.clear();
    std::vector<rowfeed_batch*> taken(info().table_count);
    batches.reserve(taken.size());
    const rowfeed_status status = rowfeed_loader_next(get(), taken.data(), taken.size(), stream);
    if (status != ROWFEED_OK) rethrow_from_source();
    check(status);
    for (rowfeed_batch* batch : taken) {
      if (batch) batches.emplace_back(batch);
    }
    return !batches.empty();
  }

  // Moves to the start of that epoch, unless the loader is in it, as after a restore.
  void set_epoch(uint64_t epoch) { check(rowfeed_loader_set_epoch(get(), epoch)); }

  // Makes the next batch that of `step` in the present epoch. See rowfeed_loader_seek.
  void seek(int64_t step) { check(rowfeed_loader_seek(get(), step)); }

  // Where the loader is in its epochs. See rowfeed_loader_get_info.
  rowfeed_loader_info info() const {
    return detail::filled<rowfeed_loader_info>(rowfeed_loader_get_info, get());
  }

  // The options that it was made with. See rowfeed_loader_get_options.
  rowfeed_loader_options options() const {
    return detail::filled<rowfeed_loader_options>(rowfeed_loader_get_options, get());
  }

  // The state after the batches that have been handed out.
  std::string save() const {
    const std::vector<char> state = detail::listed<char>(rowfeed_loader_save, get());
    return {state.begin(), state.end()};
  }

  // Moves to the place of a state that save() gave. See rowfeed_loader_restore.
  void restore(const std::string& state) {
    check(rowfeed_loader_restore(get(), state.data(), state.size()));
  }

 private:
  Loader(std::shared_ptr<detail::IdSource> source, const Options& options)
      : Owner(detail::create<rowfeed_loader>(rowfeed_loader_new, detail::IdSource::call,
                                             source.get(), &options)),
        source_(std::move(source)) {}

  void rethrow_from_source() {
    if (!source_) return;
    const auto found = source_->thrown.find(info().failed_step);
    if (found == source_->thrown.end()) return;
    const std::exception_ptr thrown = found->second;
    source_->thrown.erase(found);
    std::rethrow_exception(thrown);
  }

  std::shared_ptr<detail::IdSource> source_;
};

}  // namespace rowfeed

#endif  // ROWFEED_LOADER_HPP
