// rowfeed_mpi.h under `mpirun -n 3`. Every rank runs every test.

#include <mpi.h>
#include <stdlib.h>  // NOLINT(modernize-deprecated-headers): as rowfeed_mpi.h names it

#include <rowfeed/comm.hpp>

static bool has_memory = true;
static void* scarce_malloc(size_t bytes) { return has_memory ? malloc(bytes) : nullptr; }
#define malloc scarce_malloc

// Small, so that every collective goes in pieces. mpi_large.c has the real size.
#define ROWFEED_MPI_PIECE_BYTES 4096
#include <rowfeed_mpi.h>
#undef malloc

#include <algorithm>
#include <cmath>

#include "check.hpp"

namespace {

constexpr int64_t kRows = 600, kDim = 7;

std::vector<float> table() {
  std::vector<float> values(kRows * kDim);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = std::sin(static_cast<float>(i * i % 1009)) * static_cast<float>(100 + i);
  }
  return values;
}

// The middle rank has no rows, and the first has fewer than there are centroids.
rowfeed::Tensor shard(const std::vector<float>& values, int32_t rank) {
  const int64_t edges[] = {0, 5, 5, kRows};
  return rowfeed::Tensor(
      rowfeed::Array(values.data() + edges[rank] * kDim, {edges[rank + 1] - edges[rank], kDim}));
}

bool sums_fail = false;

}  // namespace

// MPI's profiling interface lets a program stand between its libraries and MPI.
int MPI_Iallreduce(const void* send, void* receive, int count, MPI_Datatype type, MPI_Op op,
                   MPI_Comm comm, MPI_Request* request) {
  return PMPI_Iallreduce(send, receive, sums_fail ? -1 : count, type, op, comm, request);
}

TEST(every_collective_carries_its_bytes_in_place_and_through_copies) {
  for (const double timeout : {HUGE_VAL, 60.0}) {
    const rowfeed::Communicator comm = rowfeed::from_mpi(MPI_COMM_WORLD, timeout);
    for (const size_t bytes : {0u, 1u, 1000u, 4096u, 100003u}) comm.check(bytes);
    CHECK(comm.world_size() == 3);
    CHECK(comm.sync_random_seed(UINT64_MAX - static_cast<uint64_t>(comm.rank())) == UINT64_MAX);
    int32_t number = 7 + comm.rank();
    std::vector<int32_t> all(comm.rank() == 0 ? 3 : 0);
    comm.gather(&number, sizeof(number), all.data(), all.size() * sizeof(number));
    comm.broadcast(&number, sizeof(number));
    CHECK(number == 7 && (comm.rank() > 0 || all == std::vector<int32_t>{7, 8, 9}));
  }
}

TEST(ranks_give_the_bytes_of_one_process) {
  const std::vector<float> values = table();
  const rowfeed::Tensor whole(rowfeed::Array(values.data(), {kRows, kDim}));
  const rowfeed::Communicator comm = rowfeed::from_mpi(MPI_COMM_WORLD);
  const rowfeed::Tensor mine = shard(values, comm.rank());
  rowfeed::KMeansOptions options;
  options.iterations = 5;
  const std::vector<float> centroids = rowfeed::KMeans(whole, 40, options).centroids();
  options.comm = comm.get();
  CHECK(rowfeed::KMeans(mine, 40, options).centroids() == centroids);

  rowfeed::AssignerOptions shared;
  shared.comm = comm.get();
  const rowfeed::Assigner assigner(mine, shared);
  const rowfeed::Array given(centroids.data(), {40, kDim});
  const rowfeed::Assignment ours = assigner.assign(given);
  const rowfeed::Assignment alone = rowfeed::Assigner(whole).assign(given);
  CHECK(assigner.count() == kRows && ours.sums == alone.sums && ours.counts == alone.counts);
  CHECK(std::equal(ours.labels.begin(), ours.labels.end(),
                   alone.labels.begin() + (comm.rank() == 0 ? 0 : 5)));
}

TEST(a_bad_argument_on_one_rank_fails_all_and_the_next_call_works) {
  const rowfeed::Communicator comm = rowfeed::from_mpi(MPI_COMM_WORLD);
  const rowfeed::Tensor mine = shard(table(), comm.rank());
  const bool odd = comm.rank() == 1;
  rowfeed::KMeansOptions options;
  options.comm = comm.get();
  rowfeed::AssignerOptions shared;
  shared.comm = comm.get();
  const rowfeed::Assigner assigner(mine, shared);
  const std::vector<int64_t> ids{599};
  std::vector<float> row(kDim);
  const rowfeed::Array out(row.data(), {1, kDim});
  rowfeed_kmeans* kmeans = nullptr;
  const auto refused = [](const std::string& part, rowfeed_status status) {
    CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "rank 1: " + part, rowfeed::check(status));
  };

  refused("rows is NULL",
          rowfeed_kmeans_new(odd ? nullptr : mine.get(), 4, &options, &kmeans, nullptr));
  refused("kmeans is NULL",
          rowfeed_kmeans_new(mine.get(), 4, &options, odd ? nullptr : &kmeans, nullptr));
  options.init = odd ? 9 : 0;
  refused("init is 9", rowfeed_kmeans_new(mine.get(), 4, &options, &kmeans, nullptr));
  shared.metric = odd ? 9 : 0;
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "rank 1: metric", rowfeed::Assigner(mine, shared));
  refused("out is NULL", rowfeed_assigner_subset(assigner.get(), rowfeed::Array(ids).get(),
                                                 odd ? nullptr : out.get(), nullptr));
  refused("centroids is NULL",
          rowfeed_assigner_assign(assigner.get(), odd ? nullptr : out.get(), nullptr, nullptr,
                                  nullptr, nullptr, nullptr));
  options.init = 0;
  CHECK_ERROR(ROWFEED_ERROR_CANCELLED, "rank 1: the progress callback",
              rowfeed::KMeans(mine, 4, options, [&](const rowfeed_kmeans_stats&) { return !odd; }));
  CHECK_ERROR(ROWFEED_ERROR_NOT_FOUND, "no-such-shard", comm.agree([&] {
    if (odd) rowfeed::Tensor::open("no-such-shard.npy");
  }));

  assigner.subset(ids, out);
  CHECK(std::equal(row.rbegin(), row.rend(), table().rbegin()));
}

TEST(what_cannot_be_a_communicator_is_refused) {
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "MPI_COMM_NULL", rowfeed::from_mpi(MPI_COMM_NULL));
  CHECK_ERROR(ROWFEED_ERROR_INVALID_ARGUMENT, "timeout", rowfeed::from_mpi(MPI_COMM_WORLD, 0));
}

TEST(an_error_of_mpi_is_returned_although_the_programs_handler_would_abort) {
  const rowfeed::Communicator comm = rowfeed::from_mpi(MPI_COMM_WORLD);
  sums_fail = true;
  CHECK_ERROR(ROWFEED_ERROR_PEER, "MPI_ERR_COUNT", comm.sync_random_seed(1));
  sums_fail = false;
}

TEST(a_late_rank_times_the_others_out_and_can_touch_no_freed_memory) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Barrier(MPI_COMM_WORLD);
  const rowfeed::Communicator comm = rowfeed::from_mpi(MPI_COMM_WORLD, 2);
  if (rank != 1) {
    CHECK_ERROR(ROWFEED_ERROR_TIMEOUT, "rank 1 did not arrive", comm.sync_random_seed(1));
    CHECK_ERROR(ROWFEED_ERROR_PEER, "is broken", comm.sync_random_seed(1));
  }
  MPI_Barrier(MPI_COMM_WORLD);
  // This completes the collective that the others gave up, while they wait in the barrier.
  if (rank == 1)
    CHECK_ERROR(ROWFEED_ERROR_TIMEOUT, "another rank has given up", comm.sync_random_seed(1));
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST(a_rank_without_memory_says_so_and_the_others_do_not_wait_for_it) {
  const rowfeed::Communicator comm = rowfeed::from_mpi(MPI_COMM_WORLD, 1000);
  has_memory = comm.rank() != 1;
  CHECK_ERROR(has_memory ? ROWFEED_ERROR_TIMEOUT : ROWFEED_ERROR_PEER, "no memory", comm.check());
  has_memory = false;
  CHECK_ERROR(ROWFEED_ERROR_OUT_OF_MEMORY, "no memory", rowfeed::from_mpi(MPI_COMM_WORLD));
  has_memory = true;
}

int main() {
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &level);
  const rowfeed::Communicator survivor = rowfeed::from_mpi(MPI_COMM_WORLD);
  for (const test::Case* next = test::Case::first(); next != nullptr; next = next->next) {
    try {
      next->body();
    } catch (const std::exception& error) {
      std::printf("FAILED %s: %s\n", next->name, error.what());
      MPI_Abort(MPI_COMM_WORLD, 1);
    }
  }
  MPI_Finalize();
  CHECK_ERROR(ROWFEED_ERROR_PEER, "MPI is finalized", survivor.check());
  if (survivor.rank() == 0) std::printf("passed on 3 MPI ranks\n");
}
