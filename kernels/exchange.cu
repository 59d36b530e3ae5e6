// The steps of an exchange that read ids, so that those never leave the GPU.
//
// A row's source is the local store, the store of a mapped rank, or a remote rank, numbered in that
// order. `exchange_route` finds each id's source and counts it. Once the host has made room for
// those counts, `exchange_place` puts the ids into one list for each source. When the rows have
// come, `exchange_number` says where each id's row is. `exchange_check` runs on the rank that is
// asked. src/partitioned/exchange/gpu/kernels.rs has these structs.
#include "table.cuh"

constexpr u32 kWarp = 32;
constexpr u32 kAllLanes = ~0U;

// In place of a source.
constexpr u32 kBad = ~0U;
constexpr u32 kAbsent = ~1U;
constexpr u32 kRepeat = ~2U;

enum BookKind : u32 { kBookOwners, kBookRanges, kBookHashed, kBookSparse };

// As in src/partitioned/book.rs.
struct BookArguments {
  u64 kind;
  IdArguments entries;  // owners, bounds or buckets
  TableArguments ids;   // of a sparse book
};

// An id's place in the list of its source. For kRepeat, the position of another copy of the id.
struct alignas(8) Slot {
  u32 source;
  u32 index;
};

struct RouteArguments {
  IdArguments ids;
  BookArguments book;
  const TableArguments* stores;
  u64 store_count;
  const u32* source_of_partition;  // kBad if no rank holds it
  u64 partition_count;
  u64 may_be_absent;
  u32* seen;  // a hash table of positions plus one, zero at first and at most half full
  u64 seen_mask;
  u32* counts;   // for each source, zero at first
  u32* any_bad;  // zero at first
  Slot* slots;
};

// Where the ids and the rows of one source go.
struct Destination {
  i64* descriptor;  // in a request, if the source is remote and has ids
  u64 count;
  i64* ids;
  u64 first_row;
  const u8* held;  // in a reply, if that says which ids are held
};

struct PlaceArguments {
  IdArguments ids;
  const Slot* slots;
  const Destination* destinations;
  u64 source_count;
  i64 table_word;
  i64* numbers;
};

// What another rank asks of one table.
struct Asked {
  TableArguments store;
  IdArguments ids;
  u8* held;  // if the reply is to say which ids are held
};

struct CheckArguments {
  const Asked* asked;
  u64 count;
  u32* any_lacking;  // zero at first
};

__device__ inline u64 thread_number() {
  return static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x;
}

__device__ inline u64 thread_count() { return static_cast<u64>(gridDim.x) * blockDim.x; }

// SplitMix64's finaliser.
__device__ inline u64 mixed(u64 x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

__device__ inline bool holds(const TableArguments& store, i64 id) {
  return row_of(store, id) < store.rows;
}

// Negative for none.
__device__ inline i64 owner_of(const BookArguments& book, i64 id) {
  const IdArguments& entries = book.entries;
  if (book.kind == kBookRanges) {
    u64 low = 0;
    for (u64 count = entries.count; count > 1; count -= count / 2) {
      if (entries[low + count / 2] <= id) low += count / 2;
    }
    return entries[low] <= id && low + 1 < entries.count ? static_cast<i64>(low) : -1;
  }
  const u64 entry = book.kind == kBookHashed   ? mixed(id) % entries.count
                    : book.kind == kBookSparse ? row_of(book.ids, id)
                                               : id;
  return entry < entries.count ? entries[entry] : -1;
}

// The same choices as in src/partitioned/plan.rs.
__device__ inline u32 source_of(const RouteArguments& args, i64 id) {
  if (args.ids.overflows(id)) return kBad;
  if (holds(args.stores[0], id)) return 0;
  const u32 lacking = args.may_be_absent ? kAbsent : kBad;
  const i64 owner = owner_of(args.book, id);
  if (owner < 0) return lacking;
  if (owner >= args.partition_count) return kBad;
  const u32 source = args.source_of_partition[owner];
  return source < args.store_count && !holds(args.stores[source], id) ? lacking : source;
}

// The one position that stands for all those that have this id.
__device__ inline u32 representative(const RouteArguments& args, u32 position, i64 id) {
  // The high bits, since a hashed book gives a rank only ids that agree in the low ones.
  for (u64 at = mixed(id) >> 32;; ++at) {
    const u32 earlier = atomicCAS(args.seen + (at & args.seen_mask), 0, position + 1);
    if (earlier == 0) return position;
    if (args.ids[earlier - 1] == id) return earlier - 1;
  }
}

extern "C" __global__ void exchange_route(const RouteArguments args) {
  const u32 lane = threadIdx.x % kWarp;
  // All lanes of a warp make the same turns, since they count together.
  for (u64 first = thread_number() - lane; first < args.ids.count; first += thread_count()) {
    const u64 position = first + lane;
    Slot slot = {kAbsent, 0};
    if (position < args.ids.count) {
      const i64 id = args.ids[position];
      slot.source = source_of(args, id);
      if (slot.source == kBad) atomicExch(args.any_bad, 1);
      if (slot.source >= args.store_count && slot.source < kRepeat) {
        const u32 other = representative(args, position, id);
        if (other != position) slot = {kRepeat, other};
      }
    }

    // There are few counters, so the lanes of one source share one addition.
    const u32 alike = __match_any_sync(kAllLanes, slot.source);
    const u32 leader = 31 - __clz(alike);
    const bool is_listed = slot.source < kRepeat;
    u32 start = 0;
    if (is_listed && lane == leader) start = atomicAdd(args.counts + slot.source, __popc(alike));
    start = __shfl_sync(kAllLanes, start, leader);
    if (is_listed) slot.index = start + __popc(alike & ((1U << lane) - 1));
    if (position < args.ids.count) args.slots[position] = slot;
  }
}

extern "C" __global__ void exchange_place(const PlaceArguments args) {
  for (u64 source = thread_number(); source < args.source_count; source += thread_count()) {
    const Destination& to = args.destinations[source];
    if (!to.descriptor) continue;
    to.descriptor[0] = args.table_word;
    to.descriptor[1] = to.count;
  }
  for (u64 position = thread_number(); position < args.ids.count; position += thread_count()) {
    const Slot slot = args.slots[position];
    if (slot.source < kRepeat) args.destinations[slot.source].ids[slot.index] = args.ids[position];
  }
}

// Numbers the rows through all sources. An absent id gets -1.
extern "C" __global__ void exchange_number(const PlaceArguments args) {
  for (u64 position = thread_number(); position < args.ids.count; position += thread_count()) {
    Slot slot = args.slots[position];
    if (slot.source == kRepeat) slot = args.slots[slot.index];
    i64 number = -1;
    if (slot.source < kRepeat) {
      const Destination& from = args.destinations[slot.source];
      if (!from.held || from.held[slot.index]) number = from.first_row + slot.index;
    }
    args.numbers[position] = number;
  }
}

extern "C" __global__ void exchange_check(const CheckArguments args) {
  for (u64 request = 0; request < args.count; ++request) {
    const Asked& asked = args.asked[request];
    for (u64 i = thread_number(); i < asked.ids.count; i += thread_count()) {
      const bool is_held = holds(asked.store, asked.ids[i]);
      if (asked.held) {
        asked.held[i] = is_held;
      } else if (!is_held) {
        atomicExch(args.any_lacking, 1);
      }
    }
  }
}
