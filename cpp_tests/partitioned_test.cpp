// The partitioned store, on two ranks that are threads.

#include <ftw.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <mutex>

#include "check.hpp"

namespace {

using rowfeed::Array;
using rowfeed::Book;
using rowfeed::Communicator;
using rowfeed::PartitionedStore;
using Ids = std::vector<int64_t>;

// One rank's inbox.
class Mailbox {
 public:
  void put(const void* data, size_t size) {
    const std::lock_guard<std::mutex> held(mutex_);
    messages_.emplace_back(size ? static_cast<const char*>(data) : "", size);
    arrived_.notify_one();
  }

  bool take(void* data, size_t size) {
    std::unique_lock<std::mutex> held(mutex_);
    if (!arrived_.wait_for(held, std::chrono::seconds(60), [&] { return !messages_.empty(); })) {
      return false;
    }
    const std::string message = messages_.front();
    messages_.erase(messages_.begin());
    message.copy(static_cast<char*>(data), size);
    return message.size() == size;
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<std::string> messages_;
};

struct End {
  int32_t rank;
  Mailbox *mine, *theirs;

  static rowfeed_status swap(void* context, const void* send, size_t sent, void* to, size_t size) {
    static_cast<End*>(context)->theirs->put(send, sent);
    return static_cast<End*>(context)->mine->take(to, size) ? ROWFEED_OK : ROWFEED_ERROR_PEER;
  }

  Communicator communicator() {
    rowfeed_collectives table{};
    table.struct_size = sizeof table;
    table.rank = rank;
    table.world_size = 2;
    table.context = this;
    table.sum = [](void* end, int64_t* values, size_t count) {
      Ids other(count);
      const rowfeed_status status = swap(end, values, 8 * count, other.data(), 8 * count);
      std::transform(other.begin(), other.end(), values, values, std::plus<int64_t>());
      return status;
    };
    table.all_gather = [](void* end, const void* own, size_t bytes, void* all) {
      const size_t at = static_cast<End*>(end)->rank == 0 ? 0 : bytes;
      std::copy_n(static_cast<const char*>(own), bytes, static_cast<char*>(all) + at);
      return swap(end, own, bytes, static_cast<char*>(all) + (bytes - at), bytes);
    };
    table.all_to_all = [](void* end, const void* send, const size_t* sent, void* receive,
                          const size_t* received) {
      const char* from[] = {static_cast<const char*>(send), static_cast<const char*>(send) + *sent};
      char* to[] = {static_cast<char*>(receive), static_cast<char*>(receive) + *received};
      const int32_t me = static_cast<End*>(end)->rank;
      std::copy_n(from[me], sent[me], to[me]);
      return swap(end, from[1 - me], sent[1 - me], to[1 - me], received[1 - me]);
    };
    return Communicator(table);
  }
};

void on_two_ranks(const std::function<void(const Communicator&)>& work) {
  Mailbox first, second;
  End ends[] = {{0, &first, &second}, {1, &second, &first}};
  auto other = std::async(std::launch::async, [&] { work(ends[1].communicator()); });
  work(ends[0].communicator());
  other.get();
}

// The row of an id is ten times the id.
rowfeed::Store store_of(const Ids& ids) {
  Ids rows = ids;
  for (int64_t& row : rows) row *= 10;
  rowfeed::StoreOptions by_id;
  by_id.ids = ids;
  return rowfeed::Store(rowfeed::Tensor(rows), by_id);
}

void remove_folder(const char* folder) {
  const auto erase = [](const char* path, const struct stat*, int, FTW*) { return remove(path); };
  CHECK(nftw(folder, erase, 4, FTW_DEPTH | FTW_PHYS) == 0);
}

// Rank r holds ids 3r to 3r + 2.
PartitionedStore connect(const Communicator& comm, bool mapped) {
  const int64_t first = int64_t{3} * comm.rank();
  rowfeed::PartitionedOptions options;
  options.listen = (std::string("127.0.0.1") + ":0").c_str();  // which is gone after this line
  options.map_same_host = mapped ? 1 : 0;
  return PartitionedStore({{"x", store_of({first + 2, first, first + 1}), Book::ranges({0, 3, 6})}},
                          &comm, options);
}

}  // namespace

TEST(ranks_exchange_and_fetch_with_and_without_mapping) {
  on_two_ranks([](const Communicator& comm) {
    for (const bool mapped : {false, true}) {
      const PartitionedStore parts = connect(comm, mapped);
      const Ids ids{5, 0, 5, 0}, expected{50, 0, 50, 0};
      Ids exchanged(4), fetched(4), imported(4), local(1);
      parts.exchange({{"x", ids, exchanged}});

      const rowfeed::Fetch fetch = parts.fetch("x", ids);
      const int event = eventfd(0, 0);
      eventfd_t signals = 0;
      fetch.notify(event);
      CHECK(eventfd_read(event, &signals) == 0 && close(event) == 0 && fetch.poll());
      fetch.cancel();  // too late
      fetch.read(fetched);
      // The fetch outlives its store's handle.
      const rowfeed::Fetch orphan =
          PartitionedStore::from_handle(parts.export_handle()).fetch("x", ids);
      CHECK(orphan.wait(60));
      orphan.read(imported);
      CHECK(exchanged == expected && fetched == expected && imported == expected);

      parts.local("x").gather(Ids{int64_t{3} * comm.rank() + 1}, local);
      const rowfeed_partitioned_info info = parts.info();
      CHECK(local[0] == 30 * comm.rank() + 10 && parts.shape("x") == rowfeed::Shape{6});
      CHECK(info.table_count == 1 && std::string(info.tables[0]) == "x" && info.address != nullptr);
      CHECK(info.mapped_rows == (mapped ? 4 : 0) && info.remote_rows == (mapped ? 0 : 2));
      parts.exchange({});
      parts.close();
      CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "closed", parts.fetch("x", ids));
    }
  });
}

TEST(lookups_return_their_rows_and_a_rank_that_cannot_strands_no_other) {
  on_two_ranks([](const Communicator& comm) {
    const PartitionedStore parts = connect(comm, false);
    const Ids ids{5, 0, 4, 1}, expected{50, 0, 40, 10};
    const auto rows = parts.exchange("x", Array(ids.data(), {2, 2}));
    CHECK(rows.shape() == rowfeed::Shape{2, 2} && rows.to_vector<int64_t>() == expected);
    CHECK(parts.gather("x", ids).to_vector<int64_t>() == expected);
    CHECK_ERROR(ROWFEED_ERROR_BAD_ID, "there is no table 'y'",
                parts.exchange(comm.rank() == 1 ? "y" : "x", ids));
    const auto both = parts.exchange_rows({{"x", Ids{3}}, {"x", Ids{}}});
    CHECK(both.size() == 2 && both[0].to_vector<int64_t>() == Ids{30} && both[1].size() == 0);
  });
}

TEST(a_bad_argument_on_one_rank_fails_the_exchange_on_both) {
  on_two_ranks([](const Communicator& comm) {
    using Lookups = std::vector<PartitionedStore::Lookup>;
    const PartitionedStore parts = connect(comm, false);
    const Ids ids{4, 1};
    Ids out{-1, -1}, short_out(1);
    const auto exchange = [&](const Lookups& on_rank_1) {
      parts.exchange(comm.rank() == 1 ? on_rank_1 : Lookups{{"x", ids, out}});
    };
    const rowfeed_status invalid = ROWFEED_ERROR_INVALID_ARGUMENT;
    CHECK_ERROR(ROWFEED_ERROR_BAD_ID, "rank 1: there is no table 'y'", exchange({{"y", ids, out}}));
    CHECK_ERROR(invalid, "rank 1: table 'x': out has shape [1]", exchange({{"x", ids, short_out}}));
    CHECK_ERROR(invalid, "rank 1: tables[0] is NULL", exchange({{std::string(2, '\0'), ids, out}}));
    CHECK_ERROR(invalid, "overlap", exchange({{"x", ids, out}, {"x", ids, out}}));
    if (comm.rank() == 1) {
      parts.decline_exchange("no memory", ROWFEED_ERROR_OUT_OF_MEMORY);
    } else {
      CHECK_ERROR(ROWFEED_ERROR_OUT_OF_MEMORY, "rank 1: no memory", exchange({}));
    }
    CHECK(out == Ids{-1, -1});
    out = ids;
    CHECK_ERROR(invalid, "overlaps", exchange({{"x", out, out}}));
    CHECK_ERROR(invalid, "on rank 0 the call is exchange and on rank 1 the call is check",
                comm.rank() == 1 ? comm.check() : exchange({}));
    parts.exchange({{"x", ids, out}});
    CHECK(out == Ids{40, 10});

    rowfeed_partitioned* made = nullptr;
    CHECK_ERROR(invalid, "rank 0: parts is NULL",
                rowfeed::check(rowfeed_partitioned_new(nullptr, nullptr, nullptr, 0, comm.get(),
                                                       nullptr, comm.rank() ? &made : nullptr)));
  });
}

TEST(split_folders_load_back_with_their_caches) {
  char folder[] = "/tmp/rowfeed-split-XXXXXX";
  CHECK(mkdtemp(folder) != nullptr);
  const Ids rows{0, 10, 20, 30}, scores{1, 2, 4, 3};
  const Array hotness(scores);
  const std::vector<float> fine{0, 1, 257, 3};
  const rowfeed::Tensor x(rows), y(fine);
  const Book book = Book::owners(Ids{0, 1, 0, 1});
  const std::vector<rowfeed::WholeTable> tables{{"x", x, book, &hotness}, {"y", y, book, nullptr}};
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "one value for each table",
              rowfeed::split_tables(tables, folder, 1, {ROWFEED_STORAGE_BF16}));
  rowfeed::split_tables(tables, folder, 1, {ROWFEED_STORAGE_PLAIN, ROWFEED_STORAGE_BF16});
  on_two_ranks([&](const Communicator& comm) {
    const PartitionedStore parts = PartitionedStore::open(folder, &comm);
    Ids out(4);
    parts.exchange({{"x", Ids{0, 1, 2, 3}, out}});
    CHECK(out == rows && parts.info().local_rows == 3);
    std::vector<float> coarse(4);
    parts.exchange({{"y", Ids{0, 1, 2, 3}, coarse}});
    CHECK(coarse == std::vector<float>{0, 1, 256, 3});
  });
  remove_folder(folder);
}

TEST(a_split_keeps_a_stores_ids_and_its_tables_outlive_their_temporaries) {
  char folder[] = "/tmp/rowfeed-split-XXXXXX";
  CHECK(mkdtemp(folder) != nullptr);
  std::vector<rowfeed::WholeTable> tables;
  tables.push_back({"x", store_of({7, 2, 5}), Book::ranges({0, 4, 8})});
  rowfeed::split_tables(tables, folder);
  on_two_ranks([&](const Communicator& comm) {
    Ids out(3);
    PartitionedStore::open(folder, &comm).exchange({{"x", Ids{2, 5, 7}, out}});
    CHECK(out == Ids{20, 50, 70});
  });
  remove_folder(folder);
}

TEST(sparse_ids_are_split_by_a_hash_or_by_a_list) {
  char folder[] = "/tmp/rowfeed-split-XXXXXX";
  CHECK(mkdtemp(folder) != nullptr);
  const Ids ids{36000000000000001, -3, 7, 123456789012}, listed{1, 1, 0, 1};
  const Ids rows{360000000000000010, -30, 70, 1234567890120};
  const Book hash = Book::hashed(2), list = Book::sparse(ids, listed);
  CHECK(list.ids() == ids && list.info().id_count == 4 && hash.info().partitions == 2);
  rowfeed::split_tables({{"hash", store_of(ids), hash}, {"list", store_of(ids), list}}, folder);
  on_two_ranks([&](const Communicator& comm) {
    const PartitionedStore parts = PartitionedStore::open(folder, &comm);
    Ids hashed(4), found(4);
    parts.exchange({{"hash", ids, hashed}, {"list", ids, found}});
    CHECK(hashed == rows && found == rows && parts.shape("hash") == rowfeed::Shape{-1});
    CHECK(parts.owner("list", ids) == listed && parts.owner("list", {8}) == Ids{-1});
    CHECK(parts.owner("hash", ids) == hash.owner(ids));
  });
  remove_folder(folder);
}

TEST(a_tuple_name_may_be_spelt_in_any_way) {
  on_two_ranks([](const Communicator& comm) {
    const char* name = comm.rank() == 0 ? R"(["a","b"])" : R"([ "a" , "b" ])";
    const PartitionedStore parts({{name, store_of({comm.rank()}), Book::ranges({0, 1, 2})}}, &comm);
    Ids out(2);
    parts.exchange({{"[\"a\",\n\"b\"]", Ids{1, 0}, out}});
    CHECK(out == Ids{10, 0} && parts.names() == std::vector<std::string>{R"(["a", "b"])"});
  });
}

TEST(a_partitioned_store_reports_its_options_and_dtypes) {
  on_two_ranks([](const Communicator& comm) {
    for (const bool mapped : {false, true}) {
      const PartitionedStore parts = connect(comm, mapped);
      const PartitionedStore imported = PartitionedStore::from_handle(parts.export_handle());
      const rowfeed_partitioned_options options = imported.options();
      CHECK(options.map_same_host == int{mapped} && options.encrypt == 1);
      CHECK(options.partition == comm.rank() &&
            std::string(options.listen) == parts.info().address);
      CHECK(parts.dtype("x").code == ROWFEED_DTYPE_INT && parts.dtype("x").bits == 64);
      parts.exchange({});
    }
  });
}

TEST(a_vector_of_tables_outlives_the_stores_and_books_that_made_it) {
  std::vector<PartitionedStore::Table> tables;
  tables.push_back({"x", store_of({1, 0}), Book::owners(Ids{0, 0})});
  {
    const rowfeed::Store store = store_of({2});
    const Book book = Book::ranges({2, 3});
    tables.emplace_back("y", store, book);
  }
  Ids x(1), y(1);
  PartitionedStore(tables, nullptr).exchange({{"x", Ids{1}, x}, {"y", Ids{2}, y}});
  CHECK(x[0] == 10 && y[0] == 20);
}

TEST(a_queue_gives_the_tag_of_each_fetch_that_is_over) {
  on_two_ranks([](const Communicator& comm) {
    const PartitionedStore parts = connect(comm, false);
    const rowfeed::FetchQueue queue;
    std::vector<rowfeed::Fetch> fetches;
    for (int64_t id = 0; id < 6; ++id) {
      fetches.push_back(parts.fetch("x", Ids{id}));
      queue.add(fetches.back(), static_cast<uint64_t>(id));
    }
    Ids rows(6, -1), row(1);
    uint64_t tag = 0;
    for (size_t i = 0; i < fetches.size(); ++i) {
      CHECK(queue.take(60, tag) && fetches.at(tag).poll());
      fetches[tag].read(row);
      rows[tag] = row[0];
    }
    CHECK(rows == Ids{0, 10, 20, 30, 40, 50} && !queue.take(0, tag));
    parts.exchange({});
  });
}
