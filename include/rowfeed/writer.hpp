// Part of rowfeed.hpp: streaming rows to a table file.
#ifndef ROWFEED_WRITER_HPP
#define ROWFEED_WRITER_HPP

#include "table.hpp"

namespace rowfeed {

// Writes a table file block by block. The file appears on finish(). If the last copy of a writer
// goes before that, nothing is left.
class TableWriter : public detail::Owner<rowfeed_table_writer, rowfeed_table_writer_free> {
 public:
  using Owner::Owner;

  // Starts a file for rows of that dtype and shape. See rowfeed_table_writer_new.
  TableWriter(const std::string& path, rowfeed_dtype dtype, const Shape& row_shape,
              int64_t storage = ROWFEED_STORAGE_PLAIN)
      : Owner(detail::create<rowfeed_table_writer>(
            rowfeed_table_writer_new, detail::text(path), dtype, row_shape.data(),
            static_cast<int32_t>(row_shape.size()), storage)) {}

  // Adds rows to the end of the file. See rowfeed_table_writer_append.
  void append(const Array& rows) { check(rowfeed_table_writer_append(get(), rows.get())); }
  void append(const Tensor& rows) { check(rowfeed_table_writer_append_tensor(get(), rows.get())); }

  // Completes the file, and puts it at its path. See rowfeed_table_writer_finish.
  void finish() { check(rowfeed_table_writer_finish(get(), nullptr)); }

  // The file gets the ids of that store, which has as many rows.
  void finish(const Store& ids_from) { check(rowfeed_table_writer_finish(get(), ids_from.get())); }

  // The same, given the id of each row.
  void finish(const std::vector<int64_t>& ids) {
    StoreOptions options;
    options.ids = Array(ids);
    finish(Store(empty_rows(ids.size()), options));
  }

  void finish(const std::vector<std::string>& ids) {
    StoreOptions options;
    options.string_ids = Strings(ids);
    finish(Store(empty_rows(ids.size()), options));
  }

 private:
  static Tensor empty_rows(size_t count) {
    return Tensor::borrow({static_cast<const uint8_t*>(nullptr), {static_cast<int64_t>(count), 0}});
  }
};

}  // namespace rowfeed

#endif  // ROWFEED_WRITER_HPP
