// Adds up the exact sums of several GPUs, and turns the totals into the next centroids. The host
// does the same in src/cluster/updater.rs, and gets the same bytes.
#include "cluster.cuh"

struct AddArgs {
  u64* totals;
  const u64* parts;
  u64 count;
};

extern "C" __global__ void means_add(const AddArgs args) {
  for_each_in_grid(args.count, [&](u64 i) { args.totals[i] += args.parts[i]; });
}

// Turns the limbs of `sign` times a sum into digits that are not negative, from the lowest up, and
// calls `visit(limb, digit)` with each. Returns the carry out of the top, which has the sum's sign.
template <class Visit>
__device__ i64 normalise(const FixedPointArgs& format, const i64* limbs, u64 stride, i64 sign,
                         Visit visit) {
  const i64 mask = (1ll << format.bits) - 1;
  i64 carry = 0;
#pragma unroll 1
  for (i64 limb = 0; limb < format.limbs; ++limb) {
    // In two parts, since a full limb has no room for the carry.
    const i64 count = sign * limbs[limb * stride];
    const i64 low = (count & mask) + carry;
    visit(limb, low & mask);
    carry = (count >> format.bits) + (low >> format.bits);
  }
  return carry;
}

// The sum whose limb i is limbs[i * stride], rounded once, ties to even.
__device__ double round_sum(const FixedPointArgs& format, const i64* limbs, u64 stride) {
  const i64 sign = normalise(format, limbs, stride, 1, [](i64, u64) {}) < 0 ? -1 : 1;
  // The digits so far are leading * 2^exponent. A set last bit stands for all that lies below.
  u64 leading = 0;
  i64 exponent = -64;
  const auto prepend = [&](i64 limb, u64 digit) {
    if (digit == 0) return;
    const int zeros = __clzll(digit);
    const i64 shift = limb * format.bits - zeros - exponent;
    const u64 kept = shift < 64 ? leading >> shift : 0;
    const u64 lost = shift < 64 ? leading << (64 - shift) : leading;
    leading = digit << zeros | kept | (lost != 0);
    exponent += shift;
  };
  prepend(format.limbs, normalise(format, limbs, stride, sign, prepend));
  const double magnitude = __ull2double_rn(leading) * power_of_two(format.low + exponent);
  return sign < 0 ? -magnitude : magnitude;
}

struct UpdateArgs {
  const i64* totals;  // for each centroid [columns.limbs][dim], then [weight.limbs]; then the tail
  float* centroids;
  u64 k;
  u64 dim;
  FixedPointArgs columns;
  FixedPointArgs weight;
  u64 tail;  // words
  u64 spherical;
  u32 frozen;   // whether the centroids stay as they are
  float limit;  // of a mean's magnitude
  // The rest is in the host's memory.
  double* weights;
  i64* tail_out;
  u64* moved;  // set if a centroid changes
};

// What src/distance/norm.rs gives as the length of a centroid's sums.
__device__ double length_of_sums(const UpdateArgs& args, const i64* limbs) {
  return length(args.dim, [&](u64 j) { return round_sum(args.columns, limbs + j, args.dim); });
}

extern "C" __global__ void means_update(const UpdateArgs args) {
  const u64 width = args.columns.limbs * args.dim + args.weight.limbs;
  for_each_in_grid(args.tail, [&](u64 i) { args.tail_out[i] = args.totals[args.k * width + i]; });
  bool moved = false;
  for_each_in_team(args.k, [&](u64 label) {
    const i64* limbs = args.totals + label * width;
    const double weight = round_sum(args.weight, limbs + args.columns.limbs * args.dim, 1);
    if (lane() == 0) args.weights[label] = weight;
    const double divisor = args.spherical ? length_of_sums(args, limbs) : weight;
    if (divisor == 0 || args.frozen) return;
    float* centroid = args.centroids + label * args.dim;
#pragma unroll 1
    for (u64 j = lane(); j < args.dim; j += kLanes) {
      const double sum = round_sum(args.columns, limbs + j, args.dim);
      const float mean = fminf(fmaxf(__double2float_rn(sum / divisor), -args.limit), args.limit);
      moved |= centroid[j] != mean;
      centroid[j] = mean;
    }
  });
  if (__syncthreads_or(moved) && threadIdx.x == 0) *args.moved = 1;
}
