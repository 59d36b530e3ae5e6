// Every exported function, with good arguments that probe.hpp then spoils. It runs on the simulated
// driver, from the repository's root.
#include <sys/eventfd.h>

#include <fstream>
#include <utility>

#include "../check.hpp"
#include "clustering.hpp"
#include "duplicates.hpp"
#include "graphs.hpp"
#include "indexes.hpp"
#include "probe.hpp"

namespace {

using namespace test;

void library() {
  CHECK(CALL(abi_version)() == ROWFEED_ABI_VERSION);
  CHECK(*CALL(version)() != 0 && CALL(last_error)() != nullptr);
  PROBE(set_threads, 2);
  PROBE(get_threads, w.keep(0));
  PROBE(limit_threads, 0, maybe(w.keep(0)));
  PROBE(set_log, nullptr, nullptr);
  while (CALL(next_log_message)() != nullptr) continue;
  PROBE(set_interrupt, nullptr, nullptr);
  PROBE(get_instruction_set, w.keep<const char*>(nullptr));
  PROBE(system_describe, room(w), kRoom, w.keep(kOne));
  PROBE(system_check_gpu, 4);
  PROBE(buffer_new, kRoom, w.slot(rowfeed_buffer_free));
  PROBE(buffer_get_data, w.make(rowfeed_buffer_free, rowfeed_buffer_new, kRoom));
  PROBE_FREE(buffer);
}

rowfeed_tensor_builder* builder(World& w, bool filled) {
  const rowfeed_array* rows = w.rows();
  auto* made =
      w.make(rowfeed_tensor_builder_free, rowfeed_tensor_builder_new, rows->shape, 2, kFloat);
  if (filled) rowfeed::check(rowfeed_tensor_builder_write(made, 0, rows));
  return made;
}

void tensors() {
  PROBE(tensor_new, w.rows(), w.slot(rowfeed_tensor_free));
  PROBE(tensor_borrow, w.rows(), nullptr, nullptr, w.slot(rowfeed_tensor_free));
  PROBE(tensor_open, w.saved(), nullptr, w.slot(rowfeed_tensor_free));
  PROBE(shards_get_order, w.list(w.saved()), kOne, w.keep(kOne));
  PROBE(tensor_concat, w.list(w.tensor()), kOne, w.slot(rowfeed_tensor_free));
  PROBE(tensor_slice, w.tensor(), 1, 3, w.slot(rowfeed_tensor_free));
  PROBE(tensor_to_device, w.tensor(), 0, w.slot(rowfeed_tensor_free));
  PROBE(tensor_get_layout, w.tensor(), w.sized<rowfeed_layout>());
  PROBE(tensor_gather, w.tensor(), w.ids(), w.rows(2), nullptr);
  PROBE_INIT(gather);
  PROBE(tensor_lookup, w.tensor(), w.ids(), OPTIONS(gather), w.rows(2), nullptr);
  PROBE(tensor_select, w.tensor(), w.ids(), w.slot(rowfeed_tensor_free));
  PROBE(tensor_get_data, w.tensor(), w.keep<const void*>(nullptr), w.keep(kRows));
  PROBE(tensor_prefetch, w.tensor(), w.ids(), nullptr);
  PROBE(tensor_gather_async, w.tensor(), w.ids(), OPTIONS(gather), nullptr,
        w.slot(rowfeed_fetch_free));
  PROBE(tensor_check, w.tensor(), 0, nullptr);
  PROBE(tensor_prepare, w.tensor(), 0);
  PROBE_FREE(tensor);
  PROBE(tensor_builder_new, w.rows()->shape, 2, kFloat, w.slot(rowfeed_tensor_builder_free));
  PROBE(tensor_builder_write, builder(w, false), 1, w.rows(2));
  PROBE(tensor_builder_finish, builder(w, true), w.slot(rowfeed_tensor_free));
  PROBE(tensor_builder_lend, builder(w, false), 1, 2, w.keep<void*>(nullptr));
  PROBE(tensor_builder_commit, builder(w, false), 1, 2);
  PROBE_FREE(tensor_builder);
}

rowfeed_table_writer* writer(World& w, bool filled) {
  auto* made = w.make(rowfeed_table_writer_free, rowfeed_table_writer_new, w.path(), kFloat,
                      w.rows()->shape + 1, 1, ROWFEED_STORAGE_PLAIN);
  if (filled) rowfeed::check(rowfeed_table_writer_append(made, w.rows()));
  return made;
}

void files() {
  PROBE(tensor_open_extents, w.saved(), kFloat, w.rows()->shape + 1, 1,
        w.keep(rowfeed_extent{8, 2, 0}), kOne, w.slot(rowfeed_tensor_free));
  PROBE(file_get_names, w.saved(), room(w), kRoom, w.keep(kOne));
  PROBE(shards_list, w.saved(), room(w), kRoom, w.keep(kOne));
  PROBE(shards_join, w.list(w.saved()), w.list(w.tensor()), kOne, w.slot(rowfeed_tensor_free));
  PROBE(table_writer_new, w.path(), kFloat, w.rows()->shape + 1, 1, ROWFEED_STORAGE_PLAIN,
        w.slot(rowfeed_table_writer_free));
  PROBE(table_writer_append, writer(w, false), w.rows());
  PROBE(table_writer_append_tensor, writer(w, false), w.tensor());
  PROBE(table_writer_finish, writer(w, true), maybe(w.store()));
  PROBE_FREE(table_writer);
}

const rowfeed_strings* strings(World& w) {
  return w.keep(rowfeed::Strings({"a", "b", "c", "d", "e", "f", "g", "h"}))->get();
}

rowfeed_store* store_of_strings(World& w) {
  auto* options = w.options(rowfeed_store_options_init);
  options->string_ids = strings(w);
  return w.make(rowfeed_store_free, rowfeed_store_new, w.tensor(), options);
}

void stores() {
  PROBE_INIT(store);
  PROBE(store_new, w.tensor(), OPTIONS(store), w.slot(rowfeed_store_free));
  PROBE(store_open, w.saved(), nullptr, OPTIONS(store), w.slot(rowfeed_store_free));
  PROBE(store_get_layout, w.store(), w.sized<rowfeed_layout>());
  PROBE(store_get_storage, w.store(), w.keep(kRows));
  PROBE(store_get_tensor, w.store(), w.slot(rowfeed_tensor_free));
  PROBE(store_get_stats, w.store(), w.sized<rowfeed_store_stats>());
  PROBE(store_gather, w.store(), w.ids(), w.rows(2), nullptr);
  PROBE(store_lookup, w.store(), w.ids(), OPTIONS(gather), w.rows(2), nullptr);
  PROBE(store_select, w.store(), w.ids(), w.slot(rowfeed_store_free));
  PROBE(store_find, w.store(), w.ids(), w.ids(), nullptr);
  PROBE(store_find_strings, store_of_strings(w), strings(w),
        w.keep(std::vector<int64_t>(kRows))->data());
  PROBE(store_get_string_ids, store_of_strings(w), w.keep(rowfeed_strings{}));
  PROBE(store_prefetch, w.store(), w.ids(), nullptr);
  PROBE(store_gather_async, w.store(), w.ids(), OPTIONS(gather), nullptr,
        w.slot(rowfeed_fetch_free));
  PROBE(store_check, w.store(), 0, nullptr);
  PROBE(store_prepare, w.store(), 0);
  PROBE(store_concat, w.list(w.store()), kOne, OPTIONS(store), w.slot(rowfeed_store_free));
  PROBE(store_has_ids, w.store(), w.keep(0));
  PROBE(store_get_ids, w.store(), w.keep(std::vector<int64_t>(kRoom))->data(), kRoom, w.keep(kOne));
  PROBE(store_get_rows_of_ids, w.store(), w.slot(rowfeed_tensor_free));
  PROBE(store_save, w.store(), w.path());
  PROBE_FREE(store);
}

int32_t append(void* context, const void* data, size_t size) {
  if (context == nullptr) return 1;
  static_cast<std::string*>(context)->append(static_cast<const char*>(data), size);
  return 0;
}

int32_t consume(void* context, void* data, size_t size) {
  auto* bytes = static_cast<std::string*>(context);
  if (bytes == nullptr || bytes->size() < size) return 1;
  bytes->copy(static_cast<char*>(data), size);
  bytes->erase(0, size);
  return 0;
}

template <class T>
void* serialized(World& w, rowfeed_status (*serialize)(const T*, rowfeed_write_callback, void*),
                 const T* table) {
  std::string* bytes = w.keep(std::string());
  rowfeed::check(serialize(table, append, bytes));
  return bytes;
}

void serial() {
  PROBE(tensor_serialize, w.tensor(), append, w.keep(std::string()));
  PROBE(store_serialize, w.store(), append, w.keep(std::string()));
  PROBE(tensor_deserialize, consume, serialized(w, rowfeed_tensor_serialize, w.tensor()),
        w.slot(rowfeed_tensor_free));
  PROBE(store_deserialize, consume, serialized(w, rowfeed_store_serialize, w.store()),
        w.slot(rowfeed_store_free));
}

void gpus() {
  PROBE(event_record, 0, nullptr, w.slot(rowfeed_event_free));
  PROBE(event_query, w.make(rowfeed_event_free, rowfeed_event_record, 0, nullptr), w.keep(0));
  PROBE_FREE(event);
  PROBE(gpu_order, 0, nullptr, nullptr);
  int32_t device = 0;
  CHECK(CALL(gpu_find)(nullptr, &device) != ROWFEED_OK);
  CHECK(CALL(gpu_find)(&device, &device) != ROWFEED_OK);
  CHECK(CALL(gpu_find)(&device, nullptr) != ROWFEED_OK);
  CHECK(CALL(gpu_release_scratch)() == ROWFEED_OK);
}

#define PROBE_IPC(name, object)                                                   \
  PROBE(name##_export, object, room(w), kRoom, w.keep(kOne));                     \
  test::probe("rowfeed_" #name "_import", rowfeed_##name##_import, [](World& w) { \
    const std::vector<char>& bytes = w.listed(rowfeed_##name##_export, object);   \
    return std::make_tuple(bytes.data(), bytes.size(), OPTIONS(import),           \
                           w.slot(rowfeed_##name##_free));                        \
  })

void ipc() {
  PROBE_INIT(import);
  PROBE_IPC(tensor, w.tensor());
  PROBE_IPC(store, w.store());
  PROBE_IPC(partitioned, w.parts());
  test::probe("rowfeed_ipc_get_descriptors", rowfeed_ipc_get_descriptors, [](World& w) {
    const std::vector<char>& bytes = w.listed(rowfeed_store_export, w.store());
    return std::make_tuple(bytes.data(), bytes.size(), w.keep(0), kOne, w.keep(kOne));
  });
}

const uint8_t* nccl_id(World& w) { return w.keep(rowfeed::Communicator::nccl_unique_id())->data(); }

void communicators() {
  PROBE(comm_new, w.collectives(), w.slot(rowfeed_comm_free));
  PROBE(comm_get_stats, w.comm(), w.sized<rowfeed_comm_stats>());
  PROBE(comm_agree, maybe(w.comm()), ROWFEED_OK, maybe("fine"));
  PROBE(comm_sync_random_seed, maybe(w.comm()), w.keep(uint64_t{7}));
  PROBE(comm_broadcast, w.comm(), room(w), kRoom);
  PROBE(comm_gather, w.comm(), room(w), kRoom, room(w), kRoom);
  PROBE(comm_check, w.comm(), kRoom);
  PROBE(comm_nccl_unique_id, w.keep(rowfeed::NcclId())->data());
  PROBE(comm_new_nccl, nccl_id(w), 0, 1, 0, 0.5, w.slot(rowfeed_comm_free));
  rowfeed_comm* comm = nullptr;
  CHECK(CALL(comm_from_nccl)(nullptr, 1, &comm) == ROWFEED_ERROR_INVALID_ARGUMENT);
  CHECK(CALL(comm_from_nccl)(nullptr, 0, nullptr) == ROWFEED_ERROR_INVALID_ARGUMENT);
  PROBE_FREE(comm);
}

const char* folder(World& w) {
  const char* path = w.path();
  rowfeed::check(rowfeed_partitioned_split(w.keep<const char*>("x"), w.keep(w.tensor()),
                                           w.keep(w.book()), 1, nullptr, path));
  return path;
}

rowfeed_fetch* fetch(World& w) {
  return w.make(rowfeed_fetch_free, rowfeed_fetch_new, w.parts(), "x", w.ids(), 1.0, nullptr);
}

rowfeed_fetch_queue* queue(World& w, bool filled) {
  auto* made = w.make(rowfeed_fetch_queue_free, rowfeed_fetch_queue_new);
  if (filled) rowfeed::check(rowfeed_fetch_queue_add(made, fetch(w), 7));
  return made;
}

void partitions() {
  PROBE(book_new, w.ids(), w.slot(rowfeed_book_free));
  PROBE(book_new_ranges, w.bounds(), size_t{2}, w.slot(rowfeed_book_free));
  PROBE(book_new_hashed, int64_t{2}, w.slot(rowfeed_book_free));
  PROBE(book_new_sparse, w.ids(), w.ids(), w.slot(rowfeed_book_free));
  PROBE(book_find_owners, w.book(), w.ids(), w.ids(), nullptr);
  PROBE(book_get_ids, w.book(), w.keep(std::vector<int64_t>(kRoom))->data(), kRoom, w.keep(kOne));
  PROBE(book_get_info, w.book(), w.sized<rowfeed_book_info>());
  PROBE_FREE(book);
  PROBE_INIT(partitioned);
  PROBE(partitioned_new, w.list("x"), w.list(w.store()), w.list(w.book()), kOne, maybe(w.comm()),
        OPTIONS(partitioned), w.slot(rowfeed_partitioned_free));
  PROBE(partitioned_open, folder(w), maybe(w.comm()), OPTIONS(partitioned),
        w.slot(rowfeed_partitioned_free));
  PROBE(partitioned_close, w.parts(), 1.0);
  PROBE(partitioned_get_info, w.parts(), w.sized<rowfeed_partitioned_info>());
  PROBE(partitioned_get_layout, w.parts(), "x", w.sized<rowfeed_layout>());
  PROBE(partitioned_get_options, w.parts(), w.sized<rowfeed_partitioned_options>());
  PROBE(partitioned_get_book, w.parts(), "x", w.slot(rowfeed_book_free));
  PROBE(partitioned_get_store, w.parts(), "x", w.slot(rowfeed_store_free));
  PROBE(partitioned_exchange, w.parts(), w.list("x"), w.list(w.ids()), w.list(w.rows(2)), kOne,
        nullptr);
  PROBE(partitioned_lookup, w.parts(), w.list("x"), w.list(w.ids()), nullptr, w.list(w.rows(2)),
        kOne, nullptr);
  PROBE(partitioned_gather_async, w.parts(), "x", w.ids(), OPTIONS(gather), 1.0, nullptr,
        w.slot(rowfeed_fetch_free));
  for (const rowfeed_status status : {ROWFEED_OK, ROWFEED_ERROR_IO, -1}) {
    CHECK(CALL(partitioned_decline_exchange)(World().parts(), status, nullptr) != ROWFEED_OK);
    CHECK(CALL(partitioned_decline_exchange)(nullptr, status, "") != ROWFEED_OK);
  }
  PROBE_FREE(partitioned);
  PROBE_INIT(split);
  PROBE(partitioned_split, w.list("x"), w.list(w.tensor()), w.list(w.book()), kOne, OPTIONS(split),
        w.path());

  static const int event = eventfd(0, 0);
  PROBE(fetch_new, w.parts(), "x", w.ids(), 1.0, nullptr, w.slot(rowfeed_fetch_free));
  PROBE(fetch_wait, fetch(w), 1.0, w.keep(0));
  PROBE(fetch_read, fetch(w), w.rows(2), nullptr);
  PROBE(fetch_cancel, fetch(w));
  PROBE(fetch_notify, fetch(w), event);
  PROBE(fetch_check_output, fetch(w), w.rows(2), nullptr);
  PROBE_FREE(fetch);
  PROBE(fetch_queue_new, w.slot(rowfeed_fetch_queue_free));
  PROBE(fetch_queue_add, queue(w, false), fetch(w), 7);
  PROBE(fetch_queue_take, queue(w, true), 1.0, w.keep(uint64_t{}), w.keep(0));
  PROBE_FREE(fetch_queue);
}

rowfeed_group_sampler* grouped(World& w) {
  return w.make(rowfeed_group_sampler_free, rowfeed_group_sampler_new, w.ids(kRows), nullptr);
}

rowfeed_sequence_sampler* sequenced(World& w) {
  return w.make(rowfeed_sequence_sampler_free, rowfeed_sequence_sampler_new, w.ids(kRows), nullptr);
}

void samplers() {
  using rowfeed::detail::listed;
  PROBE_INIT(group_sampler);
  PROBE(group_sampler_new, w.ids(kRows), OPTIONS(group_sampler),
        w.slot(rowfeed_group_sampler_free));
  rowfeed::GroupSampler::Options elastic;
  elastic.order = ROWFEED_ORDER_ELASTIC;
  for (const int64_t count : {int64_t{0}, int64_t{-1}, kRows, INT64_MAX}) {
    World w;
    CHECK(CALL(group_sampler_new_count)(count, &elastic, nullptr) != ROWFEED_OK);
    const rowfeed_status status =
        CALL(group_sampler_new_count)(count, &elastic, w.slot(rowfeed_group_sampler_free));
    CHECK(status == (count == kRows ? ROWFEED_OK : ROWFEED_ERROR_INVALID_ARGUMENT));
  }
  PROBE(group_sampler_get_length, grouped(w), w.keep(kRows));
  PROBE(group_sampler_epoch, grouped(w), 1, maybe(w.ids(kRows)), maybe(w.array<bool>({kRows})));
  PROBE(group_sampler_slice, grouped(w), 1, 3, maybe(w.ids()), maybe(w.array<bool>({2})));
  PROBE(group_sampler_save, grouped(w), 1, 3, room(w), kRoom, w.keep(kOne));
  test::probe("rowfeed_group_sampler_restore", rowfeed_group_sampler_restore, [](World& w) {
    const auto* state =
        w.keep(listed<char>(rowfeed_group_sampler_save, grouped(w), uint64_t{1}, 3));
    return std::make_tuple(grouped(w), test::Bytes{state->data()}, state->size(),
                           w.keep(uint64_t{}), w.keep(kRows));
  });
  PROBE_FREE(group_sampler);
  PROBE_INIT(sequence_sampler);
  PROBE(sequence_sampler_new, w.ids(kRows), OPTIONS(sequence_sampler),
        w.slot(rowfeed_sequence_sampler_free));
  PROBE(sequence_sampler_next, sequenced(w), w.ids(1), maybe(w.array<bool>({1})));
  PROBE(sequence_sampler_get_step, sequenced(w), w.keep(kRows));
  PROBE(sequence_sampler_seek, sequenced(w), 5);
  PROBE(sequence_sampler_save, sequenced(w), 5, room(w), kRoom, w.keep(kOne));
  test::probe("rowfeed_sequence_sampler_restore", rowfeed_sequence_sampler_restore, [](World& w) {
    const auto* state = w.keep(listed<char>(rowfeed_sequence_sampler_save, sequenced(w), 5));
    return std::make_tuple(sequenced(w), test::Bytes{state->data()}, state->size());
  });
  PROBE(sequence_sampler_get_options, sequenced(w), w.sized<rowfeed_sequence_sampler_options>());
  PROBE_FREE(sequence_sampler);
}

rowfeed_sampler* budgeted(World& w) {
  return w.make(rowfeed_sampler_free, rowfeed_sampler_new_token, w.ids(kRows), 4 * kRows, nullptr);
}

void samplers_with_epochs() {
  using Place = rowfeed_sampler_place;
  PROBE_INIT(weighted_sampler);
  PROBE_INIT(mixture_sampler);
  PROBE_INIT(token_sampler);
  PROBE(sampler_new_weighted, w.ids(kRows), OPTIONS(weighted_sampler),
        w.slot(rowfeed_sampler_free));
  PROBE(sampler_new_mixture, w.ids(kRows), maybe(w.ids(kRows)), OPTIONS(mixture_sampler),
        w.slot(rowfeed_sampler_free));
  PROBE(sampler_new_mixture_sizes, w.ids(kRows), maybe(w.ids(kRows)), OPTIONS(mixture_sampler),
        w.slot(rowfeed_sampler_free));
  PROBE(sampler_new_token, w.ids(kRows), kRows, OPTIONS(token_sampler),
        w.slot(rowfeed_sampler_free));
  PROBE(sampler_get_info, budgeted(w), w.sized<rowfeed_sampler_info>());
  PROBE(sampler_next, budgeted(w), w.ids(kRows), maybe(w.array<bool>({kRows})), w.keep(kRows));
  PROBE(sampler_get_place, budgeted(w), w.keep(Place{}));
  PROBE(sampler_seek, budgeted(w), w.keep(Place{}));
  PROBE(sampler_get_length, budgeted(w), w.keep(Place{}), w.keep(kRows));
  PROBE(sampler_batch_sizes, budgeted(w), w.keep(Place{}), w.ids(1));
  PROBE(sampler_slice, budgeted(w), w.keep(Place{}), maybe(w.ids()), maybe(w.array<bool>({2})));
  PROBE(sampler_save, budgeted(w), maybe(w.keep(Place{})), room(w), kRoom, w.keep(kOne));
  test::probe("rowfeed_sampler_restore", rowfeed_sampler_restore, [](World& w) {
    const auto* state =
        w.keep(rowfeed::detail::listed<char>(rowfeed_sampler_save, budgeted(w), nullptr));
    return std::make_tuple(budgeted(w), test::Bytes{state->data()}, state->size(),
                           maybe(w.keep(Place{})));
  });
  PROBE_FREE(sampler);
}

// Each batch spoils rowfeed_batch_ids_set in another way, and the last one is good.
rowfeed_status give_ids(void* /*context*/, uint64_t /*epoch*/, int64_t step,
                        rowfeed_batch_ids* batch) {
  World w;
  const rowfeed_array* spoilt[] = {nullptr, w.rows(), w.array<int64_t>({})};
  CHECK(CALL(batch_ids_set)(nullptr, 0, w.ids(), nullptr) != ROWFEED_OK);
  if (step < 3) return rowfeed_batch_ids_set(batch, 0, spoilt[step], nullptr);
  return rowfeed_batch_ids_set(batch, step == 3 ? 1 : step == 4 ? -2 : 0, w.ids(), nullptr);
}

rowfeed_loader* loader(World& w, bool filled) {
  auto* made = w.make(rowfeed_loader_free, rowfeed_loader_new_sampler, grouped(w), nullptr);
  if (filled) rowfeed::check(rowfeed_loader_add_store(made, w.store(), nullptr, nullptr));
  return made;
}

rowfeed_batch* batch(World& w) {
  rowfeed_batch** made = w.slot(rowfeed_batch_free);
  rowfeed::check(rowfeed_loader_next(loader(w, true), made, 1, nullptr));
  return *made;
}

void loaders() {
  PROBE_INIT(loader);
  PROBE(loader_new, give_ids, nullptr, OPTIONS(loader), w.slot(rowfeed_loader_free));
  PROBE(loader_new_sampler, grouped(w), OPTIONS(loader), w.slot(rowfeed_loader_free));
  PROBE(loader_new_sequence, sequenced(w), OPTIONS(loader), w.slot(rowfeed_loader_free));
  PROBE(loader_add_tensor, loader(w, false), w.tensor(), maybe("x"), OPTIONS(gather));
  PROBE(loader_add_store, loader(w, false), w.store(), maybe("x"), OPTIONS(gather));
  PROBE(loader_add_partitioned, loader(w, false), w.parts(), "x", OPTIONS(gather));
  PROBE(loader_join_columns, loader(w, true), kOne);
  PROBE(loader_set_epoch, loader(w, true), 1);
  PROBE(loader_seek, loader(w, true), 3);
  PROBE(loader_get_info, loader(w, true), w.sized<rowfeed_loader_info>());
  PROBE(loader_save, loader(w, true), room(w), kRoom, w.keep(kOne));
  test::probe("rowfeed_loader_restore", rowfeed_loader_restore, [](World& w) {
    const auto* state = w.keep(rowfeed::detail::listed<char>(rowfeed_loader_save, loader(w, true)));
    return std::make_tuple(loader(w, true), test::Bytes{state->data()}, state->size());
  });
  PROBE_FREE(loader);
  PROBE(batch_get_info, batch(w), w.sized<rowfeed_batch_info>());
  PROBE_FREE(batch);

  // Its output is a list, of which a count of 0 leaves every item alone.
  World w;
  rowfeed_batch** taken = w.slot(rowfeed_batch_free);
  CHECK(CALL(loader_next)(nullptr, taken, 1, nullptr) != ROWFEED_OK && *taken == nullptr);
  CHECK(CALL(loader_next)(loader(w, true), nullptr, 1, nullptr) != ROWFEED_OK);
  CHECK(CALL(loader_next)(loader(w, true), taken, 0, nullptr) != ROWFEED_OK);
  CHECK(CALL(loader_next)(loader(w, false), taken, 0, nullptr) != ROWFEED_OK);
  auto* called = w.make(rowfeed_loader_free, rowfeed_loader_new, give_ids, nullptr, nullptr);
  rowfeed::check(rowfeed_loader_add_store(called, w.store(), nullptr, nullptr));
  for (int step = 0; step <= 5; ++step) {
    CHECK((CALL(loader_next)(called, taken, 1, nullptr) == ROWFEED_OK) == (step == 5));
  }
}

// The world frees the handle too, so the sanitizer sees a reference too few or too many.
template <class T>
void probe_retain(const char* name, rowfeed_status (*retain)(const T*), void (*release)(T*),
                  T* handle) {
  test::probed().insert(name);
  CHECK(retain(nullptr) == ROWFEED_ERROR_INVALID_ARGUMENT);
  CHECK(retain(handle) == ROWFEED_OK);
  release(handle);
}

#define PROBE_RETAIN(kind, handle) \
  probe_retain("rowfeed_" #kind "_retain", rowfeed_##kind##_retain, rowfeed_##kind##_free, handle)

void references() {
  World w;
  PROBE_RETAIN(tensor, w.tensor());
  PROBE_RETAIN(tensor_builder, builder(w, false));
  PROBE_RETAIN(buffer, w.make(rowfeed_buffer_free, rowfeed_buffer_new, kRoom));
  PROBE_RETAIN(store, w.store());
  PROBE_RETAIN(table_writer, writer(w, false));
  PROBE_RETAIN(event, w.make(rowfeed_event_free, rowfeed_event_record, 0, nullptr));
  PROBE_RETAIN(comm, w.comm());
  PROBE_RETAIN(book, w.book());
  PROBE_RETAIN(partitioned, w.parts());
  PROBE_RETAIN(fetch, fetch(w));
  PROBE_RETAIN(fetch_queue, queue(w, false));
  PROBE_RETAIN(assigner, assigner(w));
  PROBE_RETAIN(kmeans, kmeans(w));
  PROBE_RETAIN(index, opened(w));
  PROBE_RETAIN(index_builder, index_builder(w));
  PROBE_RETAIN(graph, graph(w));
  PROBE_RETAIN(graph_sample, graph_sample(w));
  PROBE_RETAIN(sampler, budgeted(w));
  PROBE_RETAIN(group_sampler, grouped(w));
  PROBE_RETAIN(sequence_sampler, sequenced(w));
  PROBE_RETAIN(loader, loader(w, false));
  PROBE_RETAIN(batch, batch(w));
}

void reports() {
  PROBE(store_get_options, w.store(), w.sized<rowfeed_store_options>());
  PROBE(assigner_get_options, assigner(w), w.sized<rowfeed_assigner_options>());
  PROBE(assigner_get_layout, assigner(w), w.sized<rowfeed_layout>());
  PROBE(kmeans_get_options, kmeans(w), w.sized<rowfeed_kmeans_options>());
  PROBE(index_builder_get_options, index_builder(w), w.sized<rowfeed_index_builder_options>());
  PROBE(loader_get_options, loader(w, false), w.sized<rowfeed_loader_options>());
}

}  // namespace

TEST(every_function_survives_every_spoilt_argument) {
  for (const auto area :
       {library, tensors, files, stores, serial, gpus, ipc, communicators, partitions, clustering,
        duplicates, indexes, graphs, samplers, samplers_with_epochs, loaders}) {
    area();
  }
  references();
  reports();
  std::ifstream header("include/rowfeed.h");
  size_t declared = 0;
  for (std::string line; std::getline(header, line);) {
    const size_t end = line.find('(');
    const size_t start = line.rfind("rowfeed_", end);
    if (line.empty() || std::isalpha(line[0]) == 0 || std::max(start, end) == std::string::npos) {
      continue;
    }
    if (line.rfind("typedef ", 0) == 0) continue;
    const std::string name = line.substr(start, end - start);
    if (test::probed().count(name) == 0) test::faults() += "\n  " + name + " has no probe";
    ++declared;
  }
  test::expect(test::faults().empty(), __LINE__, test::faults());
  CHECK(declared == test::probed().size());
}

TEST(a_function_that_takes_null_for_good_is_caught) {
  const std::string before = test::faults();
  rowfeed_status (*careless)(const char*) = [](const char*) { return ROWFEED_OK; };
  test::spoil<0>(
      "careless", careless, [](World&) { return std::make_tuple("text"); },
      std::index_sequence<0>());
  CHECK(std::exchange(test::faults(), before).find("argument 1 NULL gave status 0") !=
        std::string::npos);
}
