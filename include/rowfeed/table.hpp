// Part of rowfeed.hpp: tensors, stores and their IPC handles.
#ifndef ROWFEED_TABLE_HPP
#define ROWFEED_TABLE_HPP

#include <istream>
#include <ostream>

#include "core.hpp"
#include "fetch.hpp"
#include "rows.hpp"
#include "strings.hpp"

namespace rowfeed {

// The bytes from which another process of this machine imports a table, without a copy of it.
using IpcHandle = std::vector<uint8_t>;

// The options of from_handle().
using ImportOptions = detail::Options<rowfeed_import_options, rowfeed_import_options_init>;

// The options of a lookup.
struct GatherOptions : detail::Options<rowfeed_gather_options, rowfeed_gather_options_init> {
  // Converts the rows to that float type.
  GatherOptions& convert_to(rowfeed_dtype type) {
    dtype = type;
    return *this;
  }

  // Fills the rows of absent ids with that value.
  GatherOptions& fill_with(double value) {
    fill_missing = 1;
    missing = value;
    return *this;
  }
};

// The options of a store. It keeps the ids and the arrays that are assigned to its fields.
struct StoreOptions : detail::Options<rowfeed_store_options, rowfeed_store_options_init> {
  detail::StringsOption string_ids{rowfeed_store_options::string_ids};
  detail::ArrayOption id2index{rowfeed_store_options::id2index};
  detail::ArrayOption ids{rowfeed_store_options::ids};
  detail::ArrayOption hotness{rowfeed_store_options::hotness};
};

// The file descriptors to send with a handle, where /proc hides the exporter from the importer. See
// rowfeed_ipc_get_descriptors.
inline std::vector<int> ipc_descriptors(const IpcHandle& handle) {
  return detail::listed<int>(rowfeed_ipc_get_descriptors, handle.data(), handle.size());
}

namespace detail {

template <class T, void (*Free)(T*), rowfeed_status (*GetLayout)(const T*, rowfeed_layout*),
          rowfeed_status (*Lookup)(const T*, const rowfeed_array*, const rowfeed_gather_options*,
                                   const rowfeed_array*, void*)>
class Table : public Owner<T, Free> {
 public:
  using Owner<T, Free>::Owner;

  // The number of rows, then the shape of one.
  Shape shape() const { return shape_of(layout()); }

  // The number of rows.
  int64_t rows() const { return layout().shape[0]; }

  // The bytes in one row, as a gather gives it.
  int64_t row_bytes() const { return layout().row_bytes; }

  // The type of the elements.
  rowfeed_dtype dtype() const { return layout().dtype; }

  // Copies the rows of `ids` into `out`. See rowfeed_tensor_gather and rowfeed_store_gather.
  void gather(const Array& ids, const Output& out, void* stream = nullptr) const {
    rowfeed::check(Lookup(this->get(), ids.get(), nullptr, out.get(), stream));
  }

  // The rows in new host memory.
  Rows gather(const Array& ids) const { return lookup(ids, GatherOptions()); }

  // The same end to end, for a table whose elements are of that type.
  template <class Element>
  std::vector<Element> gather(const Array& ids) const {
    std::vector<Element> out(byte_size(result_shape(ids, shape()), sizeof(Element)) /
                             sizeof(Element));
    gather(ids, out);
    return out;
  }

  // gather() with options. See rowfeed_tensor_lookup and rowfeed_store_lookup.
  void lookup(const Array& ids, const GatherOptions& options, const Output& out,
              void* stream = nullptr) const {
    rowfeed::check(Lookup(this->get(), ids.get(), &options, out.get(), stream));
  }

  Rows lookup(const Array& ids, const GatherOptions& options) const {
    Rows out(options.dtype.bits != 0 ? options.dtype : dtype(), result_shape(ids, shape()));
    lookup(ids, options, out);
    return out;
  }

 private:
  rowfeed_layout layout() const { return filled<rowfeed_layout>(GetLayout, this->get()); }
};

// The C handle of each table.
template <class Handle, class T>
std::vector<const Handle*> handles(const std::vector<const T*>& tables) {
  std::vector<const Handle*> found;
  found.reserve(tables.size());
  for (const T* table : tables) found.push_back(table ? table->get() : nullptr);
  return found;
}

// The callbacks of serialize and deserialize. No exception may pass through the library.
inline int32_t write_to(void* stream, const void* data, size_t size) try {
  auto& out = *static_cast<std::ostream*>(stream);
  return out.write(static_cast<const char*>(data), static_cast<std::streamsize>(size)) ? 0 : 1;
} catch (...) {
  return 1;
}

inline int32_t read_from(void* stream, void* data, size_t size) try {
  auto& in = *static_cast<std::istream*>(stream);
  return in.read(static_cast<char*>(data), static_cast<std::streamsize>(size)) ? 0 : 1;
} catch (...) {
  return 1;
}

}  // namespace detail

// An immutable table whose rows are looked up by number. They may be in memory, in files or on
// GPUs.
class Tensor : public detail::Table<rowfeed_tensor, rowfeed_tensor_free, rowfeed_tensor_get_layout,
                                    rowfeed_tensor_lookup> {
 public:
  using Table::Table;

  // A copy of `rows` in shared memory.
  explicit Tensor(const Array& rows) : Table(make(rowfeed_tensor_new, rows.get())) {}

  // Reads `rows` in place. For as long as it needs them it holds `owner`, if there is one, and a
  // temporary vector.
  static Tensor borrow(const Array& rows, std::shared_ptr<const void> owner = nullptr) {
    using Held = std::pair<Array, std::shared_ptr<const void>>;
    void (*const drop)(void*) = [](void* held) { delete static_cast<Held*>(held); };
    return Tensor(make(rowfeed_tensor_borrow, rows.get(), drop, new Held(rows, std::move(owner))));
  }

  // Maps a table file or a folder of shards. `name` chooses among the tensors of a file that has
  // several. See rowfeed_tensor_open.
  static Tensor open(const std::string& path, const char* name = nullptr) {
    return Tensor(make(rowfeed_tensor_open, detail::text(path), name));
  }

  // Rows of that dtype and shape, wherever they lie in a file.
  static Tensor open_extents(const std::string& path, rowfeed_dtype dtype, const Shape& row_shape,
                             const std::vector<rowfeed_extent>& extents) {
    return Tensor(make(rowfeed_tensor_open_extents, detail::text(path), dtype, row_shape.data(),
                       static_cast<int32_t>(row_shape.size()), extents.data(), extents.size()));
  }

  // A file without a header: all the rows from `offset` to its end.
  static Tensor open_raw(const std::string& path, rowfeed_dtype dtype, const Shape& row_shape,
                         int64_t offset = 0) {
    return open_extents(path, dtype, row_shape, {{offset, -1, 0}});
  }

  // The rows of all the shards, in order, without a copy. See rowfeed_tensor_concat.
  static Tensor concat(const std::vector<const Tensor*>& shards) {
    const auto handles = detail::handles<rowfeed_tensor>(shards);
    return Tensor(make(rowfeed_tensor_concat, handles.data(), handles.size()));
  }

  // Maps the tensor that another process has exported. See rowfeed_tensor_import.
  static Tensor from_handle(const IpcHandle& handle, const ImportOptions& options = {}) {
    return Tensor(make(rowfeed_tensor_import, handle.data(), handle.size(), &options));
  }

  // A handle for from_handle(), in any process of this user. See rowfeed_tensor_export.
  IpcHandle export_handle() const { return detail::listed<uint8_t>(rowfeed_tensor_export, get()); }

  // Writes the rows, or their files' paths, for any later process to deserialize.
  void serialize(std::ostream& out) const {
    rowfeed::check(rowfeed_tensor_serialize(get(), detail::write_to, &out));
  }

  // Reads what serialize() wrote. See rowfeed_tensor_deserialize.
  static Tensor deserialize(std::istream& in) {
    return Tensor(make(rowfeed_tensor_deserialize, detail::read_from, &in));
  }

  // Starts to read those rows from their files, for a later gather.
  void prefetch(const Array& ids, void* stream = nullptr) const {
    rowfeed::check(rowfeed_tensor_prefetch(get(), ids.get(), stream));
  }

  // Starts a gather in the background. The fetch's read() gives the rows. See
  // rowfeed_tensor_gather_async.
  Fetch gather_async(const Array& ids, const GatherOptions& options = {},
                     void* stream = nullptr) const {
    return Fetch(detail::create<rowfeed_fetch>(rowfeed_tensor_gather_async, get(), ids.get(),
                                               &options, stream));
  }

  // Some of the rows, without a copy: by their numbers, or by a bool for each row.
  Tensor select(const Array& rows) const {
    return Tensor(make(rowfeed_tensor_select, get(), rows.get()));
  }

  // Waits for a GPU's stream, and throws if a gather on it had a bad id. See rowfeed_tensor_check.
  void check(int32_t device, void* stream = nullptr) const {
    rowfeed::check(rowfeed_tensor_check(get(), device, stream));
  }

  // Does now the setup that the first gather on that GPU would do. See rowfeed_tensor_prepare.
  void prepare(int32_t device) const { rowfeed::check(rowfeed_tensor_prepare(get(), device)); }

  // The rows from `start` up to `stop`, without a copy. See rowfeed_tensor_slice.
  Tensor slice(int64_t start, int64_t stop) const {
    return Tensor(make(rowfeed_tensor_slice, get(), start, stop));
  }

  // The first row if the tensor is one plain shard in host memory, and otherwise null.
  const void* data(int64_t& row_stride) const {
    const void* first = nullptr;
    rowfeed::check(rowfeed_tensor_get_data(get(), &first, &row_stride));
    return first;
  }

  // A copy in the memory of that GPU. See rowfeed_tensor_to_device.
  Tensor to_device(int32_t device) const {
    return Tensor(make(rowfeed_tensor_to_device, get(), device));
  }

 private:
  template <class... Call>
  static rowfeed_tensor* make(Call... call) {
    return detail::create<rowfeed_tensor>(call...);
  }
};

// Fills a tensor in shared memory, block by block. Any number of threads may fill it at once.
class TensorBuilder : public detail::Owner<rowfeed_tensor_builder, rowfeed_tensor_builder_free> {
 public:
  using Owner::Owner;

  // Makes room for a table of that shape and dtype. See rowfeed_tensor_builder_new.
  TensorBuilder(const Shape& shape, rowfeed_dtype dtype)
      : Owner(detail::create<rowfeed_tensor_builder>(rowfeed_tensor_builder_new, shape.data(),
                                                     static_cast<int32_t>(shape.size()), dtype)) {}

  // Copies `rows` into the table, from `first_row` on. See rowfeed_tensor_builder_write.
  void write(int64_t first_row, const Array& rows) {
    check(rowfeed_tensor_builder_write(get(), first_row, rows.get()));
  }

  // Has `write(data)` fill the rows from `start` up to `stop`, in place.
  template <class Write>
  void fill(int64_t start, int64_t stop, Write write) {
    void* data = nullptr;
    check(rowfeed_tensor_builder_lend(get(), start, stop, &data));
    write(data);
    check(rowfeed_tensor_builder_commit(get(), start, stop));
  }

  // The tensor, once every row has been written. See rowfeed_tensor_builder_finish.
  Tensor finish() {
    return Tensor(detail::create<rowfeed_tensor>(rowfeed_tensor_builder_finish, get()));
  }
};

// An immutable table whose rows are looked up by id. Unless it is given ids, those are row numbers.
class Store : public detail::Table<rowfeed_store, rowfeed_store_free, rowfeed_store_get_layout,
                                   rowfeed_store_lookup> {
 public:
  using Table::Table;

  // A store of the tensor's rows. See rowfeed_store_new.
  explicit Store(const Tensor& tensor, const StoreOptions& options = {})
      : Table(make(rowfeed_store_new, tensor.get(), &options)) {}

  // Maps a table file or a folder of shards, with any ids that were saved. See rowfeed_store_open.
  static Store open(const std::string& path, const char* name = nullptr,
                    const StoreOptions& options = {}) {
    return Store(make(rowfeed_store_open, detail::text(path), name, &options));
  }

  // The rows of all the shards, with their ids.
  static Store concat(const std::vector<const Store*>& shards, const StoreOptions& options = {}) {
    const auto handles = detail::handles<rowfeed_store>(shards);
    return Store(make(rowfeed_store_concat, handles.data(), handles.size(), &options));
  }

  // Maps the store that another process has exported. See rowfeed_store_import.
  static Store from_handle(const IpcHandle& handle, const ImportOptions& options = {}) {
    return Store(make(rowfeed_store_import, handle.data(), handle.size(), &options));
  }

  // A handle for from_handle(), in any process of this user. See rowfeed_store_export.
  IpcHandle export_handle() const { return detail::listed<uint8_t>(rowfeed_store_export, get()); }

  // Writes the rows, or their files' paths, for any later process to deserialize.
  void serialize(std::ostream& out) const {
    rowfeed::check(rowfeed_store_serialize(get(), detail::write_to, &out));
  }

  // Reads what serialize() wrote. See rowfeed_store_deserialize.
  static Store deserialize(std::istream& in) {
    return Store(make(rowfeed_store_deserialize, detail::read_from, &in));
  }

  // Starts to read those rows from their files, for a later gather.
  void prefetch(const Array& ids, void* stream = nullptr) const {
    rowfeed::check(rowfeed_store_prefetch(get(), ids.get(), stream));
  }

  // Starts a gather in the background. The fetch's read() gives the rows. See
  // rowfeed_store_gather_async.
  Fetch gather_async(const Array& ids, const GatherOptions& options = {},
                     void* stream = nullptr) const {
    return Fetch(detail::create<rowfeed_fetch>(rowfeed_store_gather_async, get(), ids.get(),
                                               &options, stream));
  }

  // Some of the rows, without a copy: by their numbers, or by a bool for each row.
  Store select(const Array& rows) const {
    return Store(make(rowfeed_store_select, get(), rows.get()));
  }

  // Waits for a GPU's stream, and throws if a gather on it had a bad id. See rowfeed_store_check.
  void check(int32_t device, void* stream = nullptr) const {
    rowfeed::check(rowfeed_store_check(get(), device, stream));
  }

  // Does now the setup that the first gather on that GPU would do. See rowfeed_store_prepare.
  void prepare(int32_t device) const { rowfeed::check(rowfeed_store_prepare(get(), device)); }

  // Writes the rows and their ids to a file, for open(). See rowfeed_store_save.
  void save(const std::string& path) const {
    rowfeed::check(rowfeed_store_save(get(), detail::text(path)));
  }

  // The rows, looked up by number and not by id. See rowfeed_store_get_tensor.
  Tensor tensor() const {
    return Tensor(detail::create<rowfeed_tensor>(rowfeed_store_get_tensor, get()));
  }

  // Whether an id is anything other than its row's number.
  bool has_ids() const {
    int32_t found = 0;
    rowfeed::check(rowfeed_store_has_ids(get(), &found));
    return found != 0;
  }

  // Every id that the store holds, in the order of their rows.
  std::vector<int64_t> ids() const { return detail::listed<int64_t>(rowfeed_store_get_ids, get()); }

  // The id of each row, if the ids are strings.
  std::vector<std::string> string_ids() const {
    rowfeed_strings found{};
    rowfeed::check(rowfeed_store_get_string_ids(get(), &found));
    if (!found.starts) throw Error(ROWFEED_ERROR_BAD_DTYPE, "the store's ids are not strings");
    return detail::copy_of(found);
  }

  // The row number of each id, or -1 for one that the store does not hold.
  std::vector<int64_t> find(const std::vector<int64_t>& ids) const {
    std::vector<int64_t> found(ids.size());
    rowfeed::check(rowfeed_store_find(get(), Array(ids).get(), Array(found).get(), nullptr));
    return found;
  }

  // The same for string ids. A gather from such a store takes these row numbers.
  std::vector<int64_t> find_strings(const Strings& ids) const {
    std::vector<int64_t> found(ids.get()->count);
    rowfeed::check(rowfeed_store_find_strings(get(), ids.get(), found.data()));
    return found;
  }

  // Whether the store has a row for that id.
  bool contains(int64_t id) const { return find({id}).front() >= 0; }

  // Whether the store has a row for that string id.
  bool contains_string(const std::string& id) const {
    return find_strings(std::vector<std::string>{id}).front() >= 0;
  }

  // The row of each of ids().
  Tensor rows_of_ids() const {
    return Tensor(detail::create<rowfeed_tensor>(rowfeed_store_get_rows_of_ids, get()));
  }

  // How the rows are compressed, as a ROWFEED_STORAGE_ value.
  int64_t storage() const {
    int64_t found = ROWFEED_STORAGE_PLAIN;
    rowfeed::check(rowfeed_store_get_storage(get(), &found));
    return found;
  }

  // The options that are in force. See rowfeed_store_get_options.
  rowfeed_store_options options() const {
    return detail::filled<rowfeed_store_options>(rowfeed_store_get_options, get());
  }

  // The bytes in each tier, and the lookups that each has served. See rowfeed_store_get_stats.
  rowfeed_store_stats stats() const {
    return detail::filled<rowfeed_store_stats>(rowfeed_store_get_stats, get());
  }

 private:
  template <class... Call>
  static rowfeed_store* make(Call... call) {
    return detail::create<rowfeed_store>(call...);
  }
};

}  // namespace rowfeed

#endif  // ROWFEED_TABLE_HPP
