// Part of rowfeed.hpp: tables whose rows are spread over ranks.
#ifndef ROWFEED_PARTITIONED_HPP
#define ROWFEED_PARTITIONED_HPP

#include <new>

#include "comm.hpp"
#include "table.hpp"

namespace rowfeed {

// The options of a partitioned store. It keeps a copy of the address that is assigned to `listen`.
struct PartitionedOptions
    : detail::Options<rowfeed_partitioned_options, rowfeed_partitioned_options_init> {
  detail::TextOption listen{rowfeed_partitioned_options::listen};
};

// Which partition owns each id.
class Book : public detail::Owner<rowfeed_book, rowfeed_book_free> {
 public:
  using Owner::Owner;

  // From the partition of each id.
  static Book owners(const Array& owners) {
    return Book(detail::create<rowfeed_book>(rowfeed_book_new, owners.get()));
  }

  // Partition p owns the ids from bounds[p] up to bounds[p + 1].
  static Book ranges(const std::vector<int64_t>& bounds) {
    return Book(
        detail::create<rowfeed_book>(rowfeed_book_new_ranges, bounds.data(), bounds.size()));
  }

  // Spreads all int64 ids evenly over the partitions.
  static Book hashed(int64_t partitions) {
    return Book(detail::create<rowfeed_book>(rowfeed_book_new_hashed, partitions));
  }

  // From any distinct int64 ids, and the partition of each.
  static Book sparse(const Array& ids, const Array& owners) {
    return Book(detail::create<rowfeed_book>(rowfeed_book_new_sparse, ids.get(), owners.get()));
  }

  // Fills `out`, int64 of the shape of `ids`, with the partition of each id, or -1 for none.
  void owner(const Array& ids, const Output& out, void* stream = nullptr) const {
    check(rowfeed_book_find_owners(get(), ids.get(), out.get(), stream));
  }

  std::vector<int64_t> owner(const std::vector<int64_t>& ids) const {
    std::vector<int64_t> found(ids.size());
    owner(ids, found);
    return found;
  }

  // The ids of a sparse book. Other books list none.
  std::vector<int64_t> ids() const { return detail::listed<int64_t>(rowfeed_book_get_ids, get()); }

  // Describes the book. See rowfeed_book_get_info.
  rowfeed_book_info info() const {
    return detail::filled<rowfeed_book_info>(rowfeed_book_get_info, get());
  }
};

namespace detail {

// Text for a collective call, where a throw on one rank would strand the others. The library
// refuses NULL on all ranks.
inline const char* text_or_null(const std::string& value) {
  return value.find('\0') == std::string::npos ? value.c_str() : nullptr;
}

}  // namespace detail

// One rank's view of named tables whose rows are spread over the ranks of a job.
class PartitionedStore : public detail::Owner<rowfeed_partitioned, rowfeed_partitioned_free> {
 public:
  // This rank's part of one table. It shares the store and the book, which may be temporaries.
  class Table {
    std::shared_ptr<const Store> store_;
    std::shared_ptr<const Book> book_;

   public:
    // From the table's name, this rank's rows, and the book of who owns each id.
    Table(std::string table, const Store& local, const Book& owners)
        : store_(std::make_shared<Store>(local)),
          book_(std::make_shared<Book>(owners)),
          name(std::move(table)),
          store(*store_),
          book(*book_) {}

    // The name by which lookups ask for the table.
    std::string name;
    // The rows that this rank holds, by their global ids.
    const Store& store;
    // The partition that owns each id.
    const Book& book;
  };

  // One lookup of an exchange, with the memory for its rows.
  struct Lookup {
    // The table's name.
    std::string table;
    // The ids whose rows this rank wants.
    Array ids;
    // Where their rows go.
    Output out;
  };

  // One lookup of exchange_rows(), which allocates the memory for its rows.
  struct Request {
    // The table's name.
    std::string table;
    // The ids whose rows this rank wants.
    Array ids;
  };

  using Owner::Owner;

  // Collective. Joins the tables of all ranks. Without a communicator, only local rows are served.
  // See rowfeed_partitioned_new.
  PartitionedStore(const std::vector<Table>& tables, const Communicator* comm,
                   const PartitionedOptions& options = {})
      : Owner(connect(tables, comm, options)) {}

  // Collective. Opens the folder that split_tables() wrote. See rowfeed_partitioned_open.
  static PartitionedStore open(const std::string& path, const Communicator* comm,
                               const PartitionedOptions& options = {}) {
    return PartitionedStore(
        detail::create<rowfeed_partitioned>(rowfeed_partitioned_open, detail::text_or_null(path),
                                            comm ? comm->get() : nullptr, &options));
  }

  // Gives a worker process the view that its rank has exported. See rowfeed_partitioned_import.
  static PartitionedStore from_handle(const IpcHandle& handle, const ImportOptions& options = {}) {
    return PartitionedStore(detail::create<rowfeed_partitioned>(
        rowfeed_partitioned_import, handle.data(), handle.size(), &options));
  }

  // A handle for from_handle(), in a worker on this machine. See rowfeed_partitioned_export.
  IpcHandle export_handle() const {
    return detail::listed<uint8_t>(rowfeed_partitioned_export, get());
  }

  // Collective. Fills the output of each lookup, from the ranks that own its rows. See
  // rowfeed_partitioned_exchange.
  void exchange(const std::vector<Lookup>& lookups, void* stream = nullptr) const {
    lookup(lookups, {}, stream);
  }

  // Collective. The rows of one table, in new host memory.
  Rows exchange(const std::string& table, const Array& ids) const {
    return exchange_rows({Request{table, ids}}).front();
  }

  // Collective. The same for any number of tables, in the order of the requests.
  std::vector<Rows> exchange_rows(const std::vector<Request>& requests) const {
    std::vector<Rows> rows;
    std::vector<Lookup> lookups;
    try {
      for (const Request& request : requests) {
        rows.push_back(room_for(request.table, request.ids));
        lookups.push_back({request.table, request.ids, rows.back()});
      }
    } catch (const Error& error) {
      decline_exchange(error.what(), error.status());  // or else the other ranks would wait
      throw;
    } catch (const std::bad_alloc& error) {
      rowfeed_partitioned_decline_exchange(get(), ROWFEED_ERROR_OUT_OF_MEMORY, error.what());
      throw;
    }
    exchange(lookups);
    return rows;
  }

  // Collective. exchange() with options for the first lookups, or for all.
  void lookup(const std::vector<Lookup>& lookups, const std::vector<GatherOptions>& options,
              void* stream = nullptr) const {
    std::vector<const rowfeed_gather_options*> each(lookups.size());
    for (size_t i = 0; i < std::min(each.size(), options.size()); ++i) each[i] = &options[i];
    std::vector<const char*> tables;
    std::vector<const rowfeed_array*> ids, outs;
    for (const Lookup& one : lookups) {
      tables.push_back(detail::text_or_null(one.table));
      ids.push_back(one.ids.get());
      outs.push_back(one.out.get());
    }
    check(rowfeed_partitioned_lookup(get(), tables.data(), ids.data(), each.data(), outs.data(),
                                     lookups.size(), stream));
  }

  // Collective. Takes the place of an exchange, which then throws on the other ranks.
  void decline_exchange(const std::string& why,
                        rowfeed_status status = ROWFEED_ERROR_CANCELLED) const {
    rowfeed_partitioned_decline_exchange(get(), status, why.c_str());
  }

  // Starts to fetch rows from their owners. It is not collective. See rowfeed_fetch_new.
  Fetch fetch(const std::string& table, const Array& ids, double timeout = 60,
              void* stream = nullptr) const {
    return Fetch(detail::create<rowfeed_fetch>(rowfeed_fetch_new, get(), detail::text(table),
                                               ids.get(), timeout, stream));
  }

  // Fetches and waits. The rows are in new host memory.
  Rows gather(const std::string& table, const Array& ids, double timeout = 60) const {
    Rows rows = room_for(table, ids);
    fetch(table, ids, timeout).read(rows);
    return rows;
  }

  // fetch() with options.
  Fetch gather_async(const std::string& table, const Array& ids, const GatherOptions& options,
                     double timeout = 60, void* stream = nullptr) const {
    return Fetch(detail::create<rowfeed_fetch>(rowfeed_partitioned_gather_async, get(),
                                               detail::text(table), ids.get(), &options, timeout,
                                               stream));
  }

  // The rows of that table which this rank holds.
  Store local(const std::string& table) const {
    return Store(
        detail::create<rowfeed_store>(rowfeed_partitioned_get_store, get(), detail::text(table)));
  }

  // The book of that table.
  Book book(const std::string& table) const {
    return Book(
        detail::create<rowfeed_book>(rowfeed_partitioned_get_book, get(), detail::text(table)));
  }

  // The partition of each id, or -1 for none. It asks no other rank.
  std::vector<int64_t> owner(const std::string& table, const std::vector<int64_t>& ids) const {
    return book(table).owner(ids);
  }

  // The names of the tables, sorted.
  std::vector<std::string> names() const {
    const rowfeed_partitioned_info found = info();
    return std::vector<std::string>(found.tables, found.tables + found.table_count);
  }

  // The number of ids that the book covers, or -1 for a hash, then the shape of a row.
  Shape shape(const std::string& table) const { return detail::shape_of(layout(table)); }

  // The type of that table's elements.
  rowfeed_dtype dtype(const std::string& table) const { return layout(table).dtype; }

  // The options in force, with the address that the rank got and the partition that it holds.
  rowfeed_partitioned_options options() const {
    return detail::filled<rowfeed_partitioned_options>(rowfeed_partitioned_get_options, get());
  }

  // Describes this rank's view. See rowfeed_partitioned_get_info.
  rowfeed_partitioned_info info() const {
    return detail::filled<rowfeed_partitioned_info>(rowfeed_partitioned_get_info, get());
  }

  // Lets fetches in progress end, and stops answering other ranks. See rowfeed_partitioned_close.
  void close(double timeout = 30) const { check(rowfeed_partitioned_close(get(), timeout)); }

 private:
  Rows room_for(const std::string& table, const Array& ids) const {
    return Rows(dtype(table), result_shape(ids, shape(table)));
  }

  rowfeed_layout layout(const std::string& table) const {
    return detail::filled<rowfeed_layout>(rowfeed_partitioned_get_layout, get(),
                                          detail::text(table));
  }

  static rowfeed_partitioned* connect(const std::vector<Table>& tables, const Communicator* comm,
                                      const PartitionedOptions& options) {
    std::vector<const char*> names;
    std::vector<const rowfeed_store*> stores;
    std::vector<const rowfeed_book*> books;
    for (const Table& table : tables) {
      names.push_back(detail::text_or_null(table.name));
      stores.push_back(table.store.get());
      books.push_back(table.book.get());
    }
    return detail::create<rowfeed_partitioned>(rowfeed_partitioned_new, names.data(), stores.data(),
                                               books.data(), tables.size(),
                                               comm ? comm->get() : nullptr, &options);
  }
};

// A table to split. It shares the rows and the book, which may be temporaries.
class WholeTable {
  std::shared_ptr<const Tensor> rows_;
  std::shared_ptr<const Book> book_;
  std::shared_ptr<const Array> hotness_;
  std::shared_ptr<const std::vector<int64_t>> ids_;

 public:
  // An id is a row number. `scores`, the hotness, may be null.
  WholeTable(std::string table, const Tensor& whole, const Book& owners,
             const Array* scores = nullptr)
      : rows_(std::make_shared<Tensor>(whole)),
        book_(std::make_shared<Book>(owners)),
        hotness_(scores ? std::make_shared<Array>(*scores) : nullptr),
        name(std::move(table)),
        rows(*rows_),
        book(*book_),
        hotness(hotness_.get()) {}

  // The rows keep the store's ids, by which the book and the hotness then go.
  WholeTable(std::string table, const Store& whole, const Book& owners,
             const Array* scores = nullptr)
      : WholeTable(std::move(table), whole.rows_of_ids(), owners, scores) {
    if (whole.has_ids()) ids_ = std::make_shared<std::vector<int64_t>>(whole.ids());
  }

  // The id of each row, or null if they are row numbers.
  const std::vector<int64_t>* ids() const { return ids_.get(); }

  // The name by which lookups will ask for the table.
  std::string name;
  // All of its rows.
  const Tensor& rows;
  // The partition that is to own each id.
  const Book& book;
  // A score for each id, by which other partitions' rows are chosen for the cache, or null.
  const Array* hotness;
};

// Writes one folder for each partition under `path`, for PartitionedStore::open. `storages` is
// empty, or has a ROWFEED_STORAGE_ value for each table.
inline void split_tables(const std::vector<WholeTable>& tables, const std::string& path,
                         int64_t cache_rows = 0, std::vector<int64_t> storages = {}) {
  if (storages.empty()) storages.resize(tables.size(), ROWFEED_STORAGE_PLAIN);
  if (storages.size() != tables.size()) {
    throw Error(ROWFEED_ERROR_INVALID_ARGUMENT, "storages must have one value for each table");
  }
  std::vector<const char*> names;
  std::vector<const rowfeed_tensor*> rows;
  std::vector<const rowfeed_book*> books;
  std::vector<const rowfeed_array*> hotness;
  std::vector<const rowfeed_array*> ids;
  std::vector<Array> id_arrays;
  for (const WholeTable& table : tables) {
    if (table.ids()) id_arrays.emplace_back(*table.ids());
    ids.push_back(table.ids() ? id_arrays.back().get() : nullptr);
    names.push_back(detail::text(table.name));
    rows.push_back(table.rows.get());
    books.push_back(table.book.get());
    hotness.push_back(table.hotness ? table.hotness->get() : nullptr);
  }
  detail::Options<rowfeed_split_options, rowfeed_split_options_init> options;
  options.hotness = hotness.data();
  options.ids = ids.data();
  options.cache_rows = cache_rows;
  options.storage = storages.data();
  check(rowfeed_partitioned_split(names.data(), rows.data(), books.data(), tables.size(), &options,
                                  detail::text(path)));
}

}  // namespace rowfeed

#endif  // ROWFEED_PARTITIONED_HPP
