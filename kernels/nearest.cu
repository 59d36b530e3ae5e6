// Labels rows with their nearest centroids, and moves them between the centroids' exact sums.
//
// A block scores 128 rows against 128 centroids at a time, 8 by 8 in each thread's registers. The
// scores, the norms and the margin are those of src/distance/tiles.rs, operation for operation, so
// its proof holds here: score + offset <= canonical cost. No score leaves the registers. A thread's
// 8 centroids are a group, and for each of its rows it keeps only the least score of any group,
// which group that was, and the least of the other groups. The canonical form then decides among
// the groups that this cannot rule out.
#include "cluster.cuh"

constexpr u32 kTile = 128;
constexpr u32 kGroup = 8;
constexpr u32 kDepth = 8;  // columns in shared memory at a time: one float4 for each thread
constexpr u32 kUnlabelled = 0xffffffff;

struct CentroidsArgs {
  const float* values;  // [k][dim]
  float* centre;        // [dim]; zeros for the inner product
  float* factors;       // [tiles][steps * kDepth][kTile]; zero where there is no value
  float* biases;        // [tiles][kTile]
  u64 k;
  u64 dim;
  u64 inner_product;
  float e;
  float tiny;

  __device__ u32 tiles() const { return (k + kTile - 1) / kTile; }
  __device__ u64 steps() const { return (dim + kDepth - 1) / kDepth; }
};

struct NearestArgs {
  RowsArgs rows;
  CentroidsArgs centroids;
  float* panels;  // [blocks][steps * kDepth][kTile]; zero where there is no value
  u32* labels;    // those of the last pass, then the new ones
  float* distances;
  u64* sums;  // for each centroid [columns.limbs][dim], then [weight.limbs]; or null
  FixedPointArgs columns;
  FixedPointArgs weight;
  const u32* stop;
};

// Writes `factor` times the centred row down a column of a tile, and returns its squared norm.
__device__ float transpose(const CentroidsArgs& centroids, Row row, float factor, float* out) {
  float sum = 0;
#pragma unroll 2
  for (u64 j = lane(); j < centroids.dim; j += kLanes) {
    const float value = row[j] - centroids.centre[j];
    out[j * kTile] = factor * value;
    sum = fmaf(value, value, sum);
  }
  return total(sum);
}

// Each column's median over a few evenly spaced centroids. It affects the speed alone.
extern "C" __global__ void nearest_centre(const CentroidsArgs args) {
  const u32 count = min(args.k, static_cast<u64>(kLanes));
  const u64 label = min(lane(), count - 1) * (args.k / count);
  for_each_in_team(args.dim, [&](u64 j) {
    const float mine = args.values[label * args.dim + j];
    u32 before = 0;
#pragma unroll 1
    for (u32 source = 0; source < count; ++source) {
      const float other = from_lane(mine, source);
      before += other < mine || (other == mine && source < lane());
    }
    if (lane() < count && before == count / 2) args.centre[j] = mine;
  });
}

extern "C" __global__ void nearest_pack(const CentroidsArgs args) {
  for_each_in_team(static_cast<u64>(args.tiles()) * kTile, [&](u64 label) {
    // A group is four places in each half of the tile, so that a team's loads meet no bank twice.
    const u64 tile = label / kTile;
    const u32 place = label % kTile / kGroup * 4 + label % 4 + (label & 4 ? kTile / 2 : 0);
    float bias = infinity();
    if (label < args.k) {
      float* out = args.factors + tile * args.steps() * kDepth * kTile + place;
      const Row centroid = {args.values + label * args.dim, kF32};
      const float norm = transpose(args, centroid, args.inner_product ? -1.0f : -2.0f, out);
      bias = args.inner_product ? -args.e * sqrtf(norm + args.tiny) : (1.0f - args.e) * norm;
    }
    if (lane() == 0) args.biases[tile * kTile + place] = bias;
  });
}

// Shortlists are here and not in registers, so that two blocks fit a multiprocessor.
struct Shared {
  float4 rows[2][kThreads];
  float4 factors[2][kThreads];
  float4 biases[2][kTile / 4];
  float4 scales[kTile / 4];
  float offsets[kTile];
  float least[kGroup][kThreads];
  float second[kGroup][kThreads];
  u32 leader[kGroup][kThreads];  // the tile of the least
};

struct Eight {
  float at[kGroup];

  __device__ Eight(float4 a, float4 b) : at{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w} {}
};

// Fills the block's panel, and the terms of this team's rows, which are `first` and the next 7.
__device__ void prepare(const NearestArgs& args, u64 first, float* panel, Shared& shared) {
  const CentroidsArgs& centroids = args.centroids;
#pragma unroll 1
  for (u32 i = 0; i < kGroup; ++i) {
    const u32 place = team() * kGroup + i;
    const Row row = args.rows[min(first + i, args.rows.count - 1)];
    const float norm = transpose(centroids, row, 1.0f, panel + place);
    shared.least[i][threadIdx.x] = shared.second[i][threadIdx.x] = infinity();
    shared.leader[i][threadIdx.x] = 0;
    if (lane() == 0) {
      const bool ip = centroids.inner_product;
      const float offset = ip ? -centroids.tiny : (1.0f - centroids.e) * norm - centroids.tiny;
      reinterpret_cast<float*>(shared.scales)[place] = ip ? sqrtf(norm + centroids.tiny) : 1.0f;
      shared.offsets[place] = offset;
    }
  }
}

// Runs all centroids past the panel. Each step's operands are fetched during the step before.
__device__ void shortlist(const CentroidsArgs& centroids, const float* panel, Shared& shared) {
  const u32 tiles = centroids.tiles(), steps = centroids.steps();
  const float4* rows = reinterpret_cast<const float4*>(panel) + threadIdx.x;
  const float4* factors = reinterpret_cast<const float4*>(centroids.factors) + threadIdx.x;
  const u32 place = threadIdx.x % kTile;
  const auto bias_of = [&](u32 tile) {
    return __ldg(centroids.biases + static_cast<u64>(min(tile, tiles - 1)) * kTile + place);
  };
  float4 next_rows = *rows, next_factors = __ldg(factors);
  float next_bias = bias_of(0);
  u32 side = 0;
  if (threadIdx.x < kTile) reinterpret_cast<float*>(shared.biases[0])[place] = next_bias;
  __syncthreads();

#pragma unroll 1
  for (u32 tile = 0; tile < tiles; ++tile) {
    next_bias = bias_of(tile + 1);
    const Eight scales(shared.scales[2 * team()], shared.scales[2 * team() + 1]);
    const Eight biases(shared.biases[tile % 2][lane()], shared.biases[tile % 2][kLanes + lane()]);
    float scores[kGroup][kGroup];
#pragma unroll
    for (u32 n = 0; n < kGroup * kGroup; ++n) {
      scores[n / kGroup][n % kGroup] = scales.at[n / kGroup] * biases.at[n % kGroup];
    }
#pragma unroll 1
    for (u32 left = steps; left > 0; --left, side ^= 1) {
      shared.rows[side][threadIdx.x] = next_rows;
      shared.factors[side][threadIdx.x] = next_factors;
      if (left == 1 && threadIdx.x < kTile) {
        reinterpret_cast<float*>(shared.biases[(tile + 1) % 2])[place] = next_bias;
      }
      __syncthreads();
      if (left > 1 || tile + 1 < tiles) factors += kThreads;
      next_rows = rows[static_cast<u64>(left > 1 ? steps - left + 1 : 0) * kThreads];
      next_factors = __ldg(factors);
#pragma unroll
      for (u32 column = 0; column < kDepth; ++column) {
        const float4* a = shared.rows[side] + column * kTile / 4 + 2 * team();
        const float4* b = shared.factors[side] + column * kTile / 4 + lane();
        const Eight x(a[0], a[1]), c(b[0], b[kLanes]);
#pragma unroll
        for (u32 n = 0; n < kGroup * kGroup; ++n) {
          float& score = scores[n / kGroup][n % kGroup];
          score = fmaf(x.at[n / kGroup], c.at[n % kGroup], score);
        }
      }
    }
#pragma unroll
    for (u32 i = 0; i < kGroup; ++i) {
      float score = scores[i][0];
#pragma unroll
      for (u32 n = 1; n < kGroup; ++n) score = fminf(score, scores[i][n]);
      const float least = shared.least[i][threadIdx.x];
      shared.second[i][threadIdx.x] = fminf(shared.second[i][threadIdx.x], fmaxf(least, score));
      if (score < least) {
        shared.least[i][threadIdx.x] = score;
        shared.leader[i][threadIdx.x] = tile;
      }
    }
  }
}

struct Best {
  float cost;
  u32 label;
};

// Gives the group that starts at `first` its canonical costs. Past the end, the last repeats.
__device__ void rescore_group(const CentroidsArgs& centroids, Row row, u64 first, Best& best) {
  if (first >= centroids.k) return;
  const u32 last = min(centroids.k - first, static_cast<u64>(kGroup)) - 1;
  const bool ip = centroids.inner_product;
  const float* values = centroids.values + first * centroids.dim;
  float sums[kGroup] = {};
#pragma unroll 1
  for (u64 j = lane(); j < centroids.dim; j += kLanes) {
    const float x = row[j];
#pragma unroll
    for (u32 n = 0; n < kGroup; ++n) {
      const float c = __ldg(values + min(n, last) * centroids.dim + j);
      sums[n] = ip ? fmaf(x, c, sums[n]) : fmaf(x - c, x - c, sums[n]);
    }
  }
#pragma unroll
  for (u32 n = 0; n < kGroup; ++n) {
    const float sum = total(sums[n]), cost = ip ? 0.0f - sum : sum;
    const u32 label = first + min(n, last);
    if (cost < best.cost || (cost == best.cost && label < best.label)) best = {cost, label};
  }
}

// The nearest centroid of the team's row `i`. A row that has become NaN gets label 0.
__device__ Best nearest_in_shortlist(const CentroidsArgs& centroids, Row row, u32 i,
                                     const Shared& shared) {
  const float least = shared.least[i][threadIdx.x], second = shared.second[i][threadIdx.x];
  const float offset = shared.offsets[team() * kGroup + i];
  const u32 leader = shared.leader[i][threadIdx.x];
  Best best = {infinity(), 0};
  // The lanes take turns from the least score up, which tightens the bound soonest.
  for (bool waiting = true;;) {
    const float mine = waiting ? least : infinity();
    const float lowest = fold(mine, [](float a, float b) { return fminf(a, b); });
    const u32 lanes = lanes_where(waiting && least == lowest && least <= best.cost - offset);
    if (lanes == 0) return best;
    const u32 turn = __ffs(lanes) - 1, named = from_lane(leader, turn);
    const float runner_up = from_lane(second, turn);
    waiting &= lane() != turn;
    // A lane names only its best group. If another is close too, all of its groups are tried.
#pragma unroll 1
    for (u32 tile = named;;) {
      rescore_group(centroids, row, static_cast<u64>(tile) * kTile + turn * kGroup, best);
      tile = tile + 1 == centroids.tiles() ? 0 : tile + 1;
      if (tile == named || !(runner_up <= best.cost - offset)) break;
    }
  }
}

// Sums are exact, so moving a row gives the bits of adding all up afresh.
__device__ void move(const NearestArgs& args, Row row, float weight, u32 from, u32 to) {
  const u64 dim = args.rows.dim, width = args.columns.limbs * dim + args.weight.limbs;
  const auto transfer = [&](u64 limb, u64 count) {
    add_to_limb(args.sums + to * width + limb, count);
    if (from != kUnlabelled) add_to_limb(args.sums + from * width + limb, 0 - count);
  };
#pragma unroll 1
  for (u64 j = lane(); j < dim; j += kLanes) {
    args.columns.split(row[j] * weight, [&](u64 limb, u64 n) { transfer(limb * dim + j, n); });
  }
  if (lane() == 0) {
    args.weight.split(weight,
                      [&](u64 limb, u64 n) { transfer(args.columns.limbs * dim + limb, n); });
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) nearest(const NearestArgs args) {
  __shared__ Shared shared;
  if (is_stopped(args.stop)) return;
  float* panel = args.panels + blockIdx.x * args.centroids.steps() * kDepth * kTile;
  const u64 stride = static_cast<u64>(gridDim.x) * kTile;
  for (u64 start = static_cast<u64>(blockIdx.x) * kTile; start < args.rows.count; start += stride) {
    const u64 first = start + team() * kGroup;
    prepare(args, first, panel, shared);
    __syncthreads();
    shortlist(args.centroids, panel, shared);
#pragma unroll 1
    for (u64 i = first; i < min(first + kGroup, args.rows.count); ++i) {
      const Row row = args.rows[i];
      const u32 old = from_lane(lane() == 0 ? args.labels[i] : 0, 0);
      const Best best = nearest_in_shortlist(args.centroids, row, i - first, shared);
      if (args.sums && best.label != old) move(args, row, args.rows.weight(i), old, best.label);
      if (lane() == 0) {
        args.labels[i] = best.label;
        args.distances[i] = args.centroids.inner_product ? 0.0f - best.cost : best.cost;
      }
    }
    __syncthreads();
  }
}
