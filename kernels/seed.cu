// Draws rows to put centroids on, as src/cluster/odds.rs describes.
//
// A run is consecutive rows on one GPU. Each run has a slot, and slots are in the order of the
// rows. A run writes only to its own, so adding the arrays of all GPUs gives each GPU every slot.
#include "cluster.cuh"

constexpr u32 kDrawBlock = 512;  // rows whose odds, of 53 bits each, are added up in one word
constexpr float kFarthest = 3.402823466e38f;

// What src/distance/norm.rs multiplies the row by: infinity for zeros.
__device__ double inverse_length(Row row, u64 dim) {
  return 1.0 / length(dim, [&](u64 j) { return static_cast<double>(row[j]); });
}

// Column j of the row's direction. That of zeros is the first axis.
__device__ float direction(float value, u64 j, double scale) {
  if (scale == infinity()) return j == 0 ? 1.0f : value;
  return __double2float_rn(value * scale);
}

struct LowerArgs {
  RowsArgs rows;
  const float* centroids;
  u64 count;          // of centroids
  const u32* labels;  // the one centroid to measure each row from, or null for the nearest
  u64 spherical;      // whether a row stands for its direction
  float* distances;   // NaN at first
  const u32* stop;
};

extern "C" __global__ void seed_lower(const LowerArgs args) {
  if (is_stopped(args.stop)) return;
  for_each_in_team(args.rows.count, [&](u64 i) {
    const Row row = args.rows[i];
    const u64 dim = args.rows.dim, first = args.labels ? args.labels[i] : 0;
    const double scale = args.spherical ? inverse_length(row, dim) : 1.0;
    float nearest = infinity();
#pragma unroll 1
    for (u64 label = first; label < (args.labels ? first + 1 : args.count); ++label) {
      float sum = 0;
#pragma unroll 2
      for (u64 j = lane(); j < dim; j += kLanes) {
        const float value = args.spherical ? direction(row[j], j, scale) : row[j];
        const float difference = value - args.centroids[label * dim + j];
        sum = fmaf(difference, difference, sum);
      }
      nearest = fminf(nearest, total(sum));
    }
    if (lane() == 0) args.distances[i] = fminf(args.distances[i], nearest);
  });
}

struct OddsArgs {
  RowsArgs rows;  // of one run
  const float* distances;
  u64 slot;
  u64 slots;
  u64* largest;  // [slots]: the bits of the largest mass
  u64* totals;   // [slots][2]: the sums of the blocks' low halves, and of their high halves
  u64* blocks;   // the sum of the odds of each kDrawBlock rows

  __device__ double mass(u64 i) const {
    return static_cast<double>(rows.weight(i)) * fminf(distances[i], kFarthest);
  }

  __device__ u64 block_count() const { return (rows.count + kDrawBlock - 1) / kDrawBlock; }

  // Gives the largest mass of all 53 bits before the point.
  __device__ double scale() const {
    u64 bits = 0;
#pragma unroll 1
    for (u64 other = 0; other < slots; ++other) bits = max(bits, largest[other]);
    return bits == 0 ? 0.0 : power_of_two(52 + 1023 - static_cast<i64>(bits >> 52));
  }

  __device__ u64 odds(u64 i, double scale) const { return __double2ull_rz(mass(i) * scale); }
};

// Numbers that are not negative sort as their bits do.
extern "C" __global__ void seed_largest(const OddsArgs args) {
  u64 largest = 0;
  for_each_in_grid(args.rows.count, [&](u64 i) {
    largest = max(largest, static_cast<u64>(__double_as_longlong(args.mass(i))));
  });
  raise_to_largest(args.largest + args.slot, largest);
}

extern "C" __global__ void seed_odds(const OddsArgs args) {
  const double scale = args.scale();
  u64 low = 0, high = 0;
  for_each_in_team(args.block_count(), [&](u64 block) {
    const u64 end = min((block + 1) * kDrawBlock, args.rows.count);
    u64 sum = 0;
#pragma unroll 4
    for (u64 i = block * kDrawBlock + lane(); i < end; i += kLanes) sum += args.odds(i, scale);
    sum = total(sum);
    if (lane() == 0) args.blocks[block] = sum;
    low += sum & 0xffffffff;
    high += sum >> 32;
  });
  if (lane() == 0) {
    add_to_limb(args.totals + 2 * args.slot, low);
    add_to_limb(args.totals + 2 * args.slot + 1, high);
  }
}

// An unsigned integer of 128 bits.
struct Wide {
  u64 low;
  u64 high;

  __device__ bool operator<(Wide other) const {
    return high < other.high || (high == other.high && low < other.low);
  }

  __device__ Wide operator+(Wide other) const {
    return {low + other.low, high + other.high + (low + other.low < low)};
  }

  __device__ Wide operator-(Wide other) const {
    return {low - other.low, high - other.high - (low < other.low)};
  }

  // By long division. The divisor is under 2^127.
  __device__ Wide operator%(Wide divisor) const {
    if (*this < divisor) return *this;
    Wide rest = {0, 0}, digits = *this;
#pragma unroll 1
    for (u32 bit = 0; bit < 128; ++bit) {
      rest = rest + rest + Wide{digits.high >> 63, 0};
      digits = digits + digits;
      if (!(rest < divisor)) rest = rest - divisor;
    }
    return rest;
  }
};

// The sum of the odds in the slots before `end`.
__device__ Wide odds_before(const OddsArgs& args, u64 end) {
  Wide sum = {0, 0};
#pragma unroll 1
  for (u64 slot = 0; slot < end; ++slot) {
    const u64 high = args.totals[2 * slot + 1];
    sum = sum + Wide{args.totals[2 * slot], 0} + Wide{high << 32, high >> 32};
  }
  return sum;
}

// Which of `count` lengths from `first` on, laid end to end, holds the point. The point becomes its
// place within that one. The whole block calls this, and each round narrows it to a thread's slice.
template <class Length>
__device__ u64 find(u64 first, u64 count, Wide& point, Wide* sums, Length length_of) {
  while (count > 1) {
    const u64 width = (count + kThreads - 1) / kThreads;
    const u64 end = min((threadIdx.x + 1) * width, count);
    Wide sum = {0, 0};
#pragma unroll 4
    for (u64 i = threadIdx.x * width; i < end; ++i) sum = sum + Wide{length_of(first + i), 0};
    sums[threadIdx.x] = sum;
    __syncthreads();
#pragma unroll 1
    for (u32 slice = 0; count > width && !(point < sums[slice]); ++slice) {
      point = point - sums[slice];
      first += width;
      count -= width;
    }
    count = min(count, width);
    __syncthreads();
  }
  return first;
}

struct LocateArgs {
  OddsArgs odds;
  u64 first;           // the global number of the run's row 0
  const Wide* points;  // each is taken modulo the sum of all odds
  u64 count;           // of points
  u64* drawn;          // for each point the global number of its row, or null
  float* centroid;     // for the row of a single point, or null
  u64 spherical;
};

// Writes the results of the points that fall in this run. If no row has odds, that is row 0 of all.
extern "C" __global__ void seed_locate(const LocateArgs args) {
  __shared__ Wide sums[kThreads];
  const OddsArgs& odds = args.odds;
  const double scale = odds.scale();
  const Wide all = odds_before(odds, odds.slots);
  const Wide start = odds_before(odds, odds.slot), end = odds_before(odds, odds.slot + 1);
  for (u64 draw = blockIdx.x; draw < args.count; draw += gridDim.x) {
    u64 i = 0;
    if (scale != 0) {
      Wide point = args.points[draw] % all;
      if (point < start || !(point < end)) continue;
      point = point - start;
      const auto block_odds = [&](u64 block) { return odds.blocks[block]; };
      const u64 first = find(0, odds.block_count(), point, sums, block_odds) * kDrawBlock;
      const u64 count = min(odds.rows.count - first, static_cast<u64>(kDrawBlock));
      i = find(first, count, point, sums, [&](u64 row) { return odds.odds(row, scale); });
    } else if (args.first != 0) {
      continue;
    }
    if (args.drawn && threadIdx.x == 0) args.drawn[draw] = args.first + i;
    if (args.centroid && team() == 0) {
      const Row row = odds.rows[i];
      const double inverse = args.spherical ? inverse_length(row, odds.rows.dim) : 1.0;
#pragma unroll 1
      for (u64 j = lane(); j < odds.rows.dim; j += kLanes) {
        args.centroid[j] = args.spherical ? direction(row[j], j, inverse) : row[j];
      }
    }
  }
}

struct Member {
  u64 key;
  u64 row;
};

struct MembersArgs {
  RowsArgs rows;
  const u32* labels;
  u64 first;        // the global number of row 0
  u64 rng;          // the key of a KeyedRng
  Member* members;  // for each cluster
  u64 settled;      // whether the keys are final, and their rows are to be named
};

// As in src/random.rs.
__device__ u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Finds the row of each cluster that draws the highest key. No two rows draw the same.
extern "C" __global__ void seed_members(const MembersArgs args) {
  for_each_in_grid(args.rows.count, [&](u64 i) {
    if (!(args.rows.weight(i) > 0)) return;
    const u64 key = mix(args.rng ^ mix((args.first + i + 1) * 0x9e3779b97f4a7c15));
    Member* member = args.members + args.labels[i];
    if (!args.settled) {
      raise_to(&member->key, key);
    } else if (member->key == key) {
      member->row = args.first + i;
    }
  });
}
