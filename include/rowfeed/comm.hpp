// Part of rowfeed.hpp: the communicator.
#ifndef ROWFEED_COMM_HPP
#define ROWFEED_COMM_HPP

#include <array>

#include "core.hpp"

namespace rowfeed {

// The bytes of an ncclUniqueId.
using NcclId = std::array<uint8_t, ROWFEED_NCCL_ID_BYTES>;

// One rank's end of the collectives between the ranks of a job. rowfeed_mpi.h makes one from MPI's.
class Communicator : public detail::Owner<rowfeed_comm, rowfeed_comm_free> {
 public:
  using Owner::Owner;

  // A communicator over collectives of your own. See rowfeed_comm_new.
  explicit Communicator(const rowfeed_collectives& collectives)
      : Owner(detail::create<rowfeed_comm>(rowfeed_comm_new, &collectives)) {}

  // A new id for nccl(). One rank makes it, and sends it to the others.
  static NcclId nccl_unique_id() {
    NcclId id{};
    rowfeed::check(rowfeed_comm_nccl_unique_id(id.data()));
    return id;
  }

  // Collective. Joins the ranks that pass the same id, each with its own GPU. See
  // rowfeed_comm_new_nccl.
  static Communicator nccl(const NcclId& id, int32_t rank, int32_t world_size, int32_t device,
                           double timeout = 600) {
    return Communicator(detail::create<rowfeed_comm>(rowfeed_comm_new_nccl, id.data(), rank,
                                                     world_size, device, timeout));
  }

  // A communicator around your own ncclComm_t, which must outlive its use. See
  // rowfeed_comm_from_nccl.
  static Communicator from_nccl(void* nccl_comm, double timeout = 600) {
    return Communicator(detail::create<rowfeed_comm>(rowfeed_comm_from_nccl, nccl_comm, timeout));
  }

  // The rank, the number of ranks and the traffic so far. See rowfeed_comm_get_stats.
  rowfeed_comm_stats stats() const {
    return detail::filled<rowfeed_comm_stats>(rowfeed_comm_get_stats, get());
  }

  // This rank's number, from 0.
  int32_t rank() const { return stats().rank; }

  // The number of ranks.
  int32_t world_size() const { return stats().world_size; }

  // Collective. Runs `work` on this rank. If it throws on any rank, this throws on all: the same
  // exception where there was one, and elsewhere an Error that names the rank. `work` must make no
  // collective call.
  template <class Work>
  void agree(Work work) const {
    or_tell_others(work);
    rowfeed::check(rowfeed_comm_agree(get(), ROWFEED_OK, nullptr));
  }

  // Collective. Rank 0's seed.
  uint64_t sync_random_seed(uint64_t seed) const {
    rowfeed::check(rowfeed_comm_sync_random_seed(get(), &seed));
    return seed;
  }

  // Collective. Replaces the bytes with rank 0's.
  void broadcast(void* data, size_t size) const {
    rowfeed::check(rowfeed_comm_broadcast(get(), data, size));
  }

  // Collective. Fills `all` on rank 0 with every rank's bytes. The other ranks leave it out.
  void gather(const void* mine, size_t size, void* all = nullptr, size_t all_size = 0) const {
    rowfeed::check(rowfeed_comm_gather(get(), mine, size, all, all_size));
  }

  // Collective. Tests the engine and its links.
  void check(size_t bytes = 65536) const { rowfeed::check(rowfeed_comm_check(get(), bytes)); }

 private:
  template <class Work>
  void or_tell_others(Work& work) const {
    try {
      work();
    } catch (const Error& error) {
      rowfeed_comm_agree(get(), error.status(), error.what());
      throw;
    } catch (const std::bad_alloc& error) {
      rowfeed_comm_agree(get(), ROWFEED_ERROR_OUT_OF_MEMORY, error.what());
      throw;
    } catch (const std::exception& error) {
      rowfeed_comm_agree(get(), ROWFEED_ERROR_CANCELLED, error.what());
      throw;
    } catch (...) {
      rowfeed_comm_agree(get(), ROWFEED_ERROR_CANCELLED, "an exception was thrown");
      throw;
    }
  }
};

}  // namespace rowfeed

#endif  // ROWFEED_COMM_HPP
