// out[i] = the row of ids[i], from this GPU, a peer or pinned host memory, in one launch.
// Rows are decoded or converted on the way. A bad id gives a row of `fill` and a record in `fault`.
//
// A warp takes a tile of ids. Each lane finds one row; then all lanes walk the tile's bytes
// together, so a narrow row takes only part of the warp and no lane idles at the end of a row.
#include "decode.cuh"
#include "table.cuh"

constexpr u32 kWarp = 32;
constexpr u32 kAllLanes = ~0U;
constexpr int kLoadsInFlight = 4;

// In pinned memory, where the host reads it without a wait.
struct Fault {
  u64 state;  // 0 for none, 1 while it is written, 2 once it is whole
  u64 position;
  i64 id;
};

struct GatherArguments {
  TableArguments table;
  IdArguments ids;
  u64 out;
  u64 out_stride;
  u64 fill[2];       // one value, repeated
  u64 tile;          // ids that a warp takes at once, at most kWarp
  const u32* order;  // the positions in the order to visit them, if any
  u64 staging;       // has each kStaged row at its position
  u64 first_position;
  Fault* fault;  // unless the ids are known to be good, or may be absent
  u64* hits;     // for each tier, if wanted
  Decoding codec;
  u64 max_sms;  // for the launch alone
};

// Moves rows as they are. The movers in decode.cuh have the same members.
template <class Unit>
struct Copy {
  using Loaded = Unit;
  const u64 row_bytes;

  __device__ u64 units() const { return row_bytes / sizeof(Unit); }
  __device__ u64 out_row_bytes() const { return row_bytes; }
  __device__ u32 out_unit_bytes() const { return sizeof(Unit); }
  __device__ Unit load(u64 row, u64 unit) const {
    return __ldg(reinterpret_cast<const Unit*>(row) + unit);
  }
  __device__ void store(u64 to, Unit value) const { *reinterpret_cast<Unit*>(to) = value; }
};

// The whole warp writes `fill` to the target of each lane that `is_absent`.
__device__ inline void fill_rows(const GatherArguments& args, bool is_absent, u64 target,
                                 u64 row_bytes) {
  const u32 lane = threadIdx.x % kWarp;
  const u8 byte = (lane % 16 < 8 ? args.fill[0] : args.fill[1]) >> 8 * (lane % 8);
  const u32 absent = __ballot_sync(kAllLanes, is_absent);
  for (u32 row = 0; row < kWarp; ++row) {
    if ((absent >> row & 1) == 0) continue;
    u8* to = reinterpret_cast<u8*>(__shfl_sync(kAllLanes, target, row));
#pragma unroll 1
    for (u64 at = lane; at < row_bytes; at += kWarp) to[at] = byte;
  }
}

template <class Mover>
__device__ void gather(const GatherArguments& args, const Mover mover) {
  const u32 lane = threadIdx.x % kWarp;
  const u64 warps = static_cast<u64>(gridDim.x) * (blockDim.x / kWarp);
  const u64 warp = static_cast<u64>(blockIdx.x) * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  const u64 row_bytes = args.table.row_bytes, units = mover.units();
  const u32 wrap = min(max(units, 1ULL), kWarp + 1ULL);
  const u32 rows_a_step = kWarp / wrap, units_a_step = kWarp % wrap;
  u64 hits = 0;  // lane t counts tier t

  for (u64 first = warp * args.tile; first < args.ids.count; first += warps * args.tile) {
    const u32 rows = min(args.tile, args.ids.count - first);
    Location source = {0, kTiers};
    u64 target = 0;
    if (lane < rows) {
      const u64 position =
          args.order ? min(u64{args.order[first + lane]}, args.ids.count - 1) : first + lane;
      const i64 id = args.ids[position];
      const u64 row = args.ids.overflows(id) ? ~0ULL : row_of(args.table, id);
      target = args.out + position * args.out_stride;
      if (row < args.table.rows) {
        source = locate(args.table, row);
        if (source.tier == kStaged) source.address = args.staging + position * row_bytes;
      } else if (args.fault && atomicCAS(&args.fault->state, 0, 1) == 0) {
        args.fault->position = args.first_position + position;
        args.fault->id = id;
        __threadfence_system();
        atomicExch(&args.fault->state, 2);
      }
    }
    for (u32 tier = 0; tier < kTiers; ++tier) {
      const u32 count = __popc(__ballot_sync(kAllLanes, source.tier == tier));
      if (lane == tier) hits += count;
    }

    // The loop below writes zeros for a row that has no source, and nothing without a target.
    if (args.fill[0] | args.fill[1]) {
      const bool is_absent = lane < rows && source.tier == kTiers;
      fill_rows(args, is_absent, target, mover.out_row_bytes());
      if (is_absent) target = 0;
    }

    u32 row = lane / wrap;
    u64 unit = lane % wrap;
    for (u64 done = 0; done < rows * units; done += kWarp * kLoadsInFlight) {
      typename Mover::Loaded values[kLoadsInFlight];
      u64 targets[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const u64 from = __shfl_sync(kAllLanes, source.address, row);
        const u64 to = __shfl_sync(kAllLanes, target, row);
        targets[i] = row < rows && to ? to + unit * mover.out_unit_bytes() : 0;
        values[i] = {};
        if (row < rows && from) values[i] = mover.load(from, unit);
        row += rows_a_step;
        unit += units_a_step;
        if (unit >= units) unit -= units, ++row;
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (targets[i]) mover.store(targets[i], values[i]);
      }
    }
  }
  if (args.hits && hits) atomicAdd(args.hits + lane, hits);
}

template <class Unit>
__device__ void copy(const GatherArguments& args) {
  gather(args, Copy<Unit>{args.table.row_bytes});
}

// A gather that is capped to some multiprocessors has the largest blocks.
#define KERNEL extern "C" __global__ void __launch_bounds__(1024)

// One for each alignment that all the addresses and the row size may have in common.
KERNEL gather_1(const GatherArguments args) { copy<u8>(args); }
KERNEL gather_2(const GatherArguments args) { copy<u16>(args); }
KERNEL gather_4(const GatherArguments args) { copy<u32>(args); }
KERNEL gather_8(const GatherArguments args) { copy<uint2>(args); }
KERNEL gather_16(const GatherArguments args) { copy<uint4>(args); }
KERNEL decode_1(const GatherArguments args) { gather(args, DecodeOne{args.codec}); }
KERNEL decode_4(const GatherArguments args) { gather(args, DecodeFour{{args.codec}}); }
KERNEL decode_4_floats(const GatherArguments args) {
  gather(args, DecodeFourFloats{{{args.codec}}});
}
