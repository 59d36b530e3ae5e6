#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <sstream>

#include "check.hpp"

namespace {

using Ids = std::vector<int64_t>;
using Values = std::vector<float>;

// Rows of two values: row i is {2i, 2i + 1}.
Values counting(size_t rows) {
  Values values(2 * rows);
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

rowfeed::Tensor shared(int64_t rows) {
  return rowfeed::Tensor({counting(static_cast<size_t>(rows)).data(), {rows, 2}});
}

template <class Table>
Values gather(const Table& table, const Ids& ids) {
  Values out(2 * ids.size());
  table.gather(ids, {out.data(), {static_cast<int64_t>(ids.size()), 2}});
  return out;
}

rowfeed::Store sparse_store() {
  const Ids ids{INT64_MAX, 5, 70};
  const rowfeed::Array array(ids);
  rowfeed::StoreOptions options;
  options.ids = array.get();
  return rowfeed::Store(shared(3), options);
}

}  // namespace

TEST(shards_read_as_one_table) {
  const Values values = counting(3);
  const rowfeed::Tensor transposed =
      rowfeed::Tensor::borrow({values.data(), rowfeed::dtype_of<float>(), {3, 2}, {1, 3}});
  rowfeed::TensorBuilder builder({2, 2}, rowfeed::dtype_of<float>());
  builder.write(1, {values.data(), {1, 2}});
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "rows 0 to 0", builder.finish());
  builder.write(0, {values.data() + 4, {1, 2}});
  const rowfeed::Tensor built = builder.finish();
  const rowfeed::Tensor tensor = rowfeed::Tensor::concat({&transposed, &built});
  CHECK(tensor.shape() == rowfeed::Shape{5, 2} && tensor.row_bytes() == 8);
  CHECK(gather(tensor, {4, 1, 3}) == Values{0, 1, 1, 4, 4, 5});
  CHECK(gather(tensor, {}).empty());
}

TEST(borrowed_rows_are_released_by_their_last_reader_or_by_a_failure) {
  const auto values = std::make_shared<Values>(counting(3));
  {
    const rowfeed::Store store(rowfeed::Tensor::borrow({values->data(), {3, 2}}, values));
    CHECK(values.use_count() == 2 && store.stats().borrowed_bytes == 24);
    CHECK(gather(store.tensor(), {2}) == Values{4, 5});
  }
  CHECK(values.use_count() == 1);
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "negative",
              rowfeed::Tensor::borrow({values->data(), {-3, 2}}, values));
  CHECK(values.use_count() == 1);
}

static_assert(std::is_convertible<Values&, rowfeed::Output>::value, "a vector is an output");
static_assert(!std::is_convertible<const Values&, rowfeed::Output>::value, "a const one is not");
static_assert(!std::is_convertible<Values, rowfeed::Output>::value, "nor is a temporary");
static_assert(!std::is_constructible<rowfeed::Output, const float*, rowfeed::Shape>::value,
              "nor is const memory");

TEST(an_array_of_const_memory_is_no_output) {
  const rowfeed::Tensor tensor(Values{5, 6});
  const Values fixed{0};
  Values open{0};
  const auto invalid = ROWFEED_ERROR_INVALID_ARGUMENT;
  CHECK_ERROR(invalid, "is const", tensor.gather(Ids{1}, rowfeed::Array(fixed)));
  CHECK_ERROR(invalid, "is const", tensor.gather(Ids{1}, rowfeed::Array(fixed.data(), {1})));
  CHECK_ERROR(invalid, "a temporary", tensor.gather(Ids{1}, rowfeed::Array(Values{0})));
  tensor.gather(Ids{1}, rowfeed::Array(open));
  CHECK(fixed == Values{0} && open == Values{6});
}

TEST(a_borrowed_temporary_lives_as_long_as_its_tensor) {
  const rowfeed::Tensor tensor = rowfeed::Tensor::borrow(counting(500));
  const Values successor(1000, -1);  // would get the same memory
  Values out(2);
  tensor.gather(Ids{0, 999}, out);
  CHECK(out == Values{0, 999});
}

TEST(options_keep_the_arrays_that_they_are_given) {
  const Ids ids{7, 8};
  std::vector<rowfeed::StoreOptions> copies(1);
  {
    rowfeed::StoreOptions options;
    options.ids = rowfeed::Array(ids).get();
    copies[0] = options;
    options.ids = rowfeed::Array(Ids{7, 8}).get();
    copies.push_back(options);
    options.ids = Ids{7, 8};
    copies.push_back(options);
    options.ids = nullptr;
    CHECK(!rowfeed::Store(shared(2), options).has_ids());
  }
  for (const rowfeed::StoreOptions& options : copies) {
    CHECK(options.ids->ndim == 1 && rowfeed::Store(shared(2), options).ids() == ids);
  }
}

TEST(a_bad_id_is_named_and_the_store_goes_on) {
  const rowfeed::Store store = sparse_store();
  CHECK_ERROR(ROWFEED_ERROR_BAD_ID, "ids[1] is 6", gather(store, {5, 6}));
  CHECK(gather(store, {70, INT64_MAX}) == Values{4, 5, 0, 1});
}

TEST(a_saved_store_opens_with_its_ids) {
  std::string folder = "/tmp/rowfeed-test-XXXXXX";
  CHECK(mkdtemp(&folder[0]) != nullptr);
  const std::string path = folder + "/store.safetensors";
  sparse_store().save(path);
  const rowfeed::Store store = rowfeed::Store::open(path);
  const rowfeed::Tensor tensor = rowfeed::Tensor::open(path, "rows");
  rowfeed::StoreOptions one_row;
  one_row.host_bytes = 2 * sizeof(float);
  const rowfeed::Store cached = rowfeed::Store::open(path, nullptr, one_row);
  CHECK(gather(cached, {70, INT64_MAX, 5}) == Values{4, 5, 0, 1, 2, 3});
  CHECK(cached.stats().cache_hits == 1 && cached.stats().disk_hits == 2);
  CHECK(unlink(path.c_str()) == 0 && rmdir(folder.c_str()) == 0);
  CHECK(gather(store, {5}) == Values{2, 3} && gather(tensor, {1}) == Values{2, 3});
  CHECK_ERROR(ROWFEED_ERROR_NOT_FOUND, path, rowfeed::Store::open(path));
}

TEST(joined_stores_keep_their_ids) {
  const rowfeed::Store sparse = sparse_store();
  const Ids id2index{1, -1, 1};
  const rowfeed::Array array(id2index);
  rowfeed::StoreOptions options;
  options.id2index = array.get();
  const rowfeed::Store dense(shared(2), options);
  CHECK(dense.ids() == Ids{0, 2} && gather(dense.rows_of_ids(), {0, 1}) == Values{2, 3, 2, 3});
  const rowfeed::Store joined = rowfeed::Store::concat({&sparse, &dense});
  CHECK(joined.has_ids() && joined.ids() == Ids{INT64_MAX, 5, 70, 0, 2});
  CHECK(gather(joined, {2, 70}) == Values{2, 3, 4, 5});

  rowfeed::StoreOptions same_ids;
  same_ids.ids_from = sparse.get();
  CHECK(rowfeed::Store(shared(3), same_ids).ids() == sparse.ids());
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "store of 3 rows",
              rowfeed::Store(shared(2), same_ids));
  CHECK(!rowfeed::Store(shared(2)).has_ids());
}

TEST(serialized_tables_follow_each_other_in_a_stream) {
  std::stringstream stream;
  sparse_store().serialize(stream);
  shared(2).serialize(stream);
  CHECK(gather(rowfeed::Store::deserialize(stream), {70}) == Values{4, 5});
  CHECK(gather(rowfeed::Tensor::deserialize(stream), {1}) == Values{2, 3});
  stream.exceptions(std::ios::failbit);
  CHECK_ERROR(ROWFEED_ERROR_IO, "cannot read 8 more bytes", rowfeed::Tensor::deserialize(stream));
}

TEST(a_handle_imports_while_its_memory_is_held) {
  rowfeed::IpcHandle handle;
  std::vector<int> descriptors;
  {
    const rowfeed::Store store = sparse_store();
    handle = store.export_handle();
    descriptors = rowfeed::ipc_descriptors(handle);
    std::transform(descriptors.begin(), descriptors.end(), descriptors.begin(), dup);
  }
  CHECK_ERROR(ROWFEED_ERROR_STALE_HANDLE, "stale", rowfeed::Store::from_handle(handle));
  rowfeed::ImportOptions options;
  options.descriptors = descriptors.data();
  options.descriptor_count = descriptors.size();
  const rowfeed::Store imported = rowfeed::Store::from_handle(handle, options);
  std::for_each(descriptors.begin(), descriptors.end(), close);
  CHECK(gather(imported, {70}) == Values{4, 5});
}

TEST(a_forked_child_gathers_on_its_own_threads) {
  rowfeed::set_threads(3);
  const rowfeed::Tensor tensor = shared(50000);
  Ids all(50000);
  std::iota(all.begin(), all.end(), 0);
  CHECK(gather(tensor, all) == counting(50000));
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(gather(rowfeed::Tensor::from_handle(tensor.export_handle()), all) != counting(50000));
  }
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  rowfeed::set_threads(0);
}

TEST(compressed_rows_are_decoded_through_a_handle) {
  const Values rows{254, -2.9F, 0, 63.5F};
  const rowfeed::Tensor tensor(rowfeed::Array(rows.data(), {2, 2}));
  rowfeed::StoreOptions options;
  options.storage = ROWFEED_STORAGE_INT8;
  const rowfeed::Store store(tensor, options);
  const rowfeed::Store same = rowfeed::Store::from_handle(store.export_handle());
  CHECK(same.storage() == ROWFEED_STORAGE_INT8 && same.stats().shared_bytes == 12);
  CHECK(same.row_bytes() == 8 && gather(same, {1, 0}) == Values{0, 63.5F, 254, -2});
  CHECK(gather(same.tensor(), {0}) == Values{254, -2});
  CHECK(rowfeed::Store(tensor).storage() == ROWFEED_STORAGE_PLAIN);
  options.storage = 4;
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "storage is 4", rowfeed::Store(tensor, options));
}

TEST(a_freed_buffer_is_used_again) {
  const void* first = rowfeed::Buffer(1U << 20U).data();
  const rowfeed::Buffer second(1U << 20U), third(1U << 20U);
  CHECK(second.data() == first && third.data() != first);
}

TEST(null_is_named) {
  const rowfeed::Tensor tensor = shared(1);
  const Ids ids{0};
  const auto null = ROWFEED_ERROR_INVALID_ARGUMENT;
  const rowfeed::Array array(ids);
  using rowfeed::check;
  CHECK_ERROR(null, "tensor is NULL", check(rowfeed_tensor_gather(nullptr, nullptr, nullptr, {})));
  CHECK_ERROR(null, "out is NULL", check(rowfeed_tensor_gather(tensor.get(), array.get(), {}, {})));
  CHECK_ERROR(null, "store is NULL", check(rowfeed_store_new(tensor.get(), nullptr, nullptr)));
  CHECK_ERROR(null, "size is NULL", check(rowfeed_tensor_export(tensor.get(), {}, 0, nullptr)));
  CHECK_ERROR(null, "shards[1] is NULL", rowfeed::Tensor::concat({&tensor, nullptr}));
  CHECK_ERROR(null, "its data is NULL", tensor.gather(ids, {static_cast<float*>(nullptr), {1, 2}}));
  rowfeed_tensor* made = tensor.get();
  CHECK_ERROR(null, "path is NULL", check(rowfeed_tensor_open(nullptr, nullptr, &made)));
  CHECK(made == nullptr);
}

TEST(shorter_and_longer_structs_keep_their_meaning) {
  const rowfeed::Tensor tensor = shared(1);
  struct {
    rowfeed_store_options known;
    int64_t newer;
  } longer;
  const auto make = [&] {
    return rowfeed::Store(
        rowfeed::detail::create<rowfeed_store>(rowfeed_store_new, tensor.get(), &longer.known));
  };
  rowfeed::check(rowfeed_store_options_init(&longer.known, sizeof longer));
  CHECK(make().rows() == 1);
  longer.newer = 1;
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "does not know", make());

  const Ids ids{9};
  const rowfeed::Array array(ids);
  longer.known.ids = array.get();
  longer.known.struct_size = offsetof(rowfeed_store_options, ids);
  const rowfeed::Store store = make();
  CHECK(gather(store, {0}) == Values{0, 1});
  longer.known.struct_size = 0;
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "struct_size of 0", make());

  rowfeed_store_stats stats{};
  stats.struct_size = offsetof(rowfeed_store_stats, file_bytes);
  stats.file_bytes = 77;
  rowfeed::check(rowfeed_store_get_stats(store.get(), &stats));
  CHECK(stats.shared_bytes == 8 && stats.file_bytes == 77);
}
