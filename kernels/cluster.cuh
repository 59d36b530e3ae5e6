// What the clustering kernels share: rows of any type, the canonical form of
// src/distance/canonical.rs, and the exact sums of src/distance/exact_sum.rs.
// src/cluster/gpu/arguments.rs has these structs.
//
// A row is handled by a team, which is half a warp. Lane j of it has the columns j, j + 16, and so
// on, and so holds partial sum j of the canonical form.
#pragma once

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 kThreads = 256;
constexpr u32 kLanes = 16;
constexpr u32 kTeams = kThreads / kLanes;

enum Type : u32 { kF32, kF16, kBf16, kF64, kU8, kI8 };

__device__ inline float infinity() { return __int_as_float(0x7f800000); }
__device__ inline double power_of_two(i64 exponent) {
  return __longlong_as_double((exponent + 1023) << 52);
}
__device__ inline u32 lane() { return threadIdx.x % kLanes; }
__device__ inline u32 team() { return threadIdx.x / kLanes; }
__device__ inline u32 team_mask() { return 0xffffu << (threadIdx.x & kLanes); }

// The lanes of this team for which `flag` holds.
__device__ inline u32 lanes_where(bool flag) {
  return __ballot_sync(team_mask(), flag) >> (threadIdx.x & kLanes) & 0xffff;
}

template <class T>
__device__ T from_lane(T value, u32 source) {
  return __shfl_sync(team_mask(), value, source, kLanes);
}

// Combines the team's values by halves. Every lane gets the result.
template <class T, class Combine>
__device__ T fold(T value, Combine combine) {
#pragma unroll
  for (u32 half = kLanes / 2; half > 0; half /= 2) {
    value = combine(value, __shfl_xor_sync(team_mask(), value, half));
  }
  return value;
}

template <class T>
__device__ T total(T value) {
  return fold(value, [](T a, T b) { return a + b; });
}

// Calls `visit` with each number under `count` that falls to this team.
template <class Visit>
__device__ void for_each_in_team(u64 count, Visit visit) {
  const u64 teams = static_cast<u64>(gridDim.x) * kTeams;
  for (u64 i = static_cast<u64>(blockIdx.x) * kTeams + team(); i < count; i += teams) visit(i);
}

// Calls `visit` with each number under `count` that falls to this thread.
template <class Visit>
__device__ void for_each_in_grid(u64 count, Visit visit) {
  const u64 threads = static_cast<u64>(gridDim.x) * kThreads;
#pragma unroll 1
  for (u64 i = static_cast<u64>(blockIdx.x) * kThreads + threadIdx.x; i < count; i += threads) {
    visit(i);
  }
}

// Whether the host has called off the queued work. The whole block asks, and gets one answer.
__device__ inline bool is_stopped(const volatile u32* stop) {
  return __syncthreads_or(threadIdx.x == 0 && *stop != 0);
}

// The Euclidean length of the team's `dim` values, in the order of src/distance/norm.rs.
template <class Value>
__device__ double length(u64 dim, Value value_at) {
  double part = 0, sum = 0;
#pragma unroll 1
  for (u64 j = lane(); j < dim; j += kLanes) {
    const double value = value_at(j);
    part += value * value;
  }
  for (u32 source = 0; source < kLanes; ++source) sum += from_lane(part, source);
  return sqrt(sum);
}

__device__ inline void raise_to(u64* field, u64 value) {
  if (value > *static_cast<volatile u64*>(field)) atomicMax(field, value);
}

// Raises the field to the largest of the team's values.
__device__ inline void raise_to_largest(u64* field, u64 value) {
  value = fold(value, [](u64 a, u64 b) { return max(a, b); });
  if (lane() == 0) raise_to(field, value);
}

struct Row {
  const void* start;
  u32 type;

  template <class T>
  __device__ T at(u64 column) const {
    return __ldg(static_cast<const T*>(start) + column);
  }

  __device__ float operator[](u64 column) const {
    if (type == kF32) return at<float>(column);
    if (type == kF64) return __double2float_rn(at<double>(column));
    if (type == kU8) return at<unsigned char>(column);
    if (type == kI8) return at<signed char>(column);
    const unsigned short bits = at<unsigned short>(column);
    if (type == kBf16) return __uint_as_float(static_cast<u32>(bits) << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

// Row i is at base + i * stride, or with picks at base + picks[i] * stride.
struct RowsArgs {
  const char* base;
  i64 stride;
  const i64* picks;
  const float* weights;  // null for ones
  u64 count;
  u64 dim;
  u64 type;

  __device__ Row operator[](u64 i) const {
    return {base + (picks ? picks[i] : static_cast<i64>(i)) * stride, static_cast<u32>(type)};
  }

  __device__ float weight(u64 i) const { return weights ? weights[i] : 1.0f; }
};

// Limb i counts units of 2^(low + i * bits).
struct FixedPointArgs {
  i64 low;
  i64 bits;
  i64 limbs;

  // Calls `add(limb, count)` for each limb, with counts that make up exactly `term`.
  template <class Add>
  __device__ void split(double term, Add add) const {
#pragma unroll 1
    for (i64 limb = limbs - 1; limb >= 0; --limb) {
      // 1.5 * 2^52 units: adding it rounds to a whole number of them, which the low bits then show.
      const i64 rounder = (low + limb * bits + 52 + 1023) << 52 | 1ll << 51;
      const double shifted = term + __longlong_as_double(rounder);
      add(limb, static_cast<u64>(__double_as_longlong(shifted)) - rounder);
      term -= shifted - __longlong_as_double(rounder);
    }
  }
};

__device__ inline void add_to_limb(u64* limb, u64 count) {
  if (count != 0) atomicAdd(limb, count);
}
