// Sorts a batch's positions by the address of their host rows, to within one of kBuckets ranges:
// count, scan, place. Reads over PCIe that stay near each other miss far fewer address
// translations.
#include "table.cuh"

constexpr u32 kBuckets = 16384;
constexpr u32 kScanThreads = 256;

struct SortArguments {
  TableArguments table;
  IdArguments ids;
  u32* counts;  // kBuckets, zero at first
  u32* order;   // ids.count
  u64 shift;    // row >> shift < kBuckets
};

// Other rows are dealt evenly, a warp's worth at a time, so that they overlap the slow reads.
__device__ u32 bucket(const SortArguments& args, u64 position) {
  const u64 row = row_of(args.table, args.ids[position]);
  const bool on_host = row < args.table.rows && locate(args.table, row).tier == kPinned;
  return on_host ? row >> args.shift : position / 32 % kBuckets;
}

template <class Visit>
__device__ void for_each_position(const SortArguments& args, Visit visit) {
  const u64 threads = static_cast<u64>(gridDim.x) * blockDim.x;
  const u64 thread = static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x;
  for (u64 position = thread; position < args.ids.count; position += threads) {
    visit(position, atomicAdd(args.counts + bucket(args, position), 1));
  }
}

extern "C" __global__ void order_count(const SortArguments args) {
  for_each_position(args, [](u64, u32) {});
}

// Turns each count into the sum of those before it. One block of kScanThreads.
extern "C" __global__ void order_scan(const SortArguments args) {
  constexpr u32 kEach = kBuckets / kScanThreads;
  __shared__ u32 totals[kScanThreads];
  u32* mine = args.counts + threadIdx.x * kEach;
  u32 total = 0;
  for (u32 i = 0; i < kEach; ++i) total += mine[i];
  totals[threadIdx.x] = total;
  __syncthreads();
  u32 before = 0;
  for (u32 thread = 0; thread < threadIdx.x; ++thread) before += totals[thread];
  for (u32 i = 0; i < kEach; ++i) {
    const u32 count = mine[i];
    mine[i] = before;
    before += count;
  }
}

extern "C" __global__ void order_place(const SortArguments args) {
  // Ids that a caller overwrites meanwhile no longer match the counts, and must not fault the GPU.
  for_each_position(args, [&](u64 position, u32 place) {
    if (place < args.ids.count) args.order[place] = position;
  });
}
