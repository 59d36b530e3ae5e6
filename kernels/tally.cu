// The passes of clustering that read each row once: its check, and its share of the objective.
#include "cluster.cuh"

// Each field only grows, and starts at zero.
struct CheckResult {
  u64 refused;  // the complement of the first row with a value over the limit
  u64 largest;  // the bits of the largest magnitude of weight times value
  u64 depth;    // each of those is a multiple of 2^(128 - depth)
};

struct CheckArgs {
  RowsArgs rows;
  u64 first;  // the number of row 0
  u64 limit;  // the bits of a float
  CheckResult* result;
};

extern "C" __global__ void tally_check(const CheckArgs args) {
  u64 refused = 0;
  u32 largest = 0, depth = 0;
  for_each_in_team(args.rows.count, [&](u64 i) {
    const Row row = args.rows[i];
    const float weight = args.rows.weight(i);
#pragma unroll 2
    for (u64 j = lane(); j < args.rows.dim; j += kLanes) {
      const float value = row[j];
      if ((__float_as_uint(value) & 0x7fffffff) > args.limit)
        refused = max(refused, ~(args.first + i));
      const u32 bits = __float_as_uint(value * weight) & 0x7fffffff;
      largest = max(largest, bits);
      // Bit 0 of the significand is worth 2^(exponent - 150), and __ffs counts from 1.
      if (bits != 0) depth = max(depth, 128 + 151 - max(bits >> 23, 1u) - __ffs(bits | 1 << 23));
    }
  });
  raise_to_largest(&args.result->refused, refused);
  raise_to_largest(&args.result->largest, largest);
  raise_to_largest(&args.result->depth, depth);
}

struct ObjectiveArgs {
  RowsArgs rows;
  const float* distances;
  FixedPointArgs grid;
  u64* limbs;
};

// Adds weight times distance. A team takes kLanes rows at a time, and a block adds up its own.
extern "C" __global__ void tally_objective(const ObjectiveArgs args) {
  // Limbs of one bit would span the 554 binary places of a product of two floats.
  __shared__ u64 limbs[576];
  for (u32 limb = threadIdx.x; limb < args.grid.limbs; limb += kThreads) limbs[limb] = 0;
  __syncthreads();
  for_each_in_team((args.rows.count + kLanes - 1) / kLanes, [&](u64 batch) {
    const u64 i = batch * kLanes + lane();
    const bool real = i < args.rows.count;
    const double term = real ? static_cast<double>(args.rows.weight(i)) * args.distances[i] : 0.0;
    args.grid.split(term, [&](u64 limb, u64 count) {
      count = total(count);
      if (lane() == 0) add_to_limb(limbs + limb, count);
    });
  });
  __syncthreads();
  for (u32 limb = threadIdx.x; limb < args.grid.limbs; limb += kThreads) {
    add_to_limb(args.limbs + limb, limbs[limb]);
  }
}
