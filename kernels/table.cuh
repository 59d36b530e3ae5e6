// Finds the row of an id, and where that row lives. src/table/gpu/arguments.rs has these structs.
#pragma once

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

enum Tier : u32 { kLocal, kPeer, kPinned, kStaged, kTiers };
enum Map : u32 { kRowNumbers, kDense32, kDense64, kSparse };

// Row first + i is at base + i * stride, up to the next segment's first.
struct Segment {
  u64 first;
  u64 base;
  i64 stride;
  u64 tier;
};

struct TableArguments {
  u64 rows;
  u64 row_bytes;
  const Segment* segments;
  u64 segment_count;
  u64 map_kind;
  const void* map;
  u64 map_length;
  // With a selection, the table's row i is row selection[i] of the segments.
  const i64* selection;
  u64 selected_rows;
  // The row of rank r < hot_rows is row r / hot_part_count of part r % hot_part_count. A part with
  // no base is out of reach. Without hot_ranks, a row's rank is its number.
  u64 hot_rows;
  const u32* hot_ranks;
  const Segment* hot_parts;
  u64 hot_part_count;
};

struct IdArguments {
  const char* first;
  i64 stride;
  u64 width;
  u64 is_unsigned;
  u64 count;

  __device__ i64 operator[](u64 i) const {
    const char* id = first + static_cast<i64>(i) * stride;
    if (width == 8) return *reinterpret_cast<const i64*>(id);
    const u64 bits = width == 4   ? *reinterpret_cast<const u32*>(id)
                     : width == 2 ? *reinterpret_cast<const unsigned short*>(id)
                                  : *reinterpret_cast<const u8*>(id);
    const u64 sign = is_unsigned ? 0 : 1ULL << (8 * width - 1);
    return (bits ^ sign) - sign;
  }

  // Whether an id is past int64, and so only looks negative.
  __device__ bool overflows(i64 id) const { return is_unsigned && id < 0; }
};

// The same hash table as in src/table/id_map.rs: pairs of an id and its row plus one.
__device__ inline u64 sparse_row(const i64* slots, u64 length, i64 id) {
  u64 hash = id;
  hash = (hash ^ (hash >> 30)) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ (hash >> 27)) * 0x94d049bb133111eb;
  u64 slot = __umul64hi(hash ^ (hash >> 31), length);
  for (u64 tries = 0; tries < length; ++tries) {
    const longlong2 entry = reinterpret_cast<const longlong2*>(slots)[slot];
    if (entry.y == 0 || entry.x == id) return entry.y - 1;
    if (++slot == length) slot = 0;
  }
  return ~0ULL;
}

__device__ inline u64 mapped_row(const TableArguments& table, i64 id) {
  if (table.map_kind == kRowNumbers) return id;
  const i64* words = static_cast<const i64*>(table.map);
  if (table.map_kind == kSparse) return sparse_row(words, table.map_length, id);
  if (static_cast<u64>(id) >= table.map_length) return ~0ULL;
  return table.map_kind == kDense32 ? static_cast<const int*>(table.map)[id] : words[id];
}

// The row of the segments, or at least table.rows for a bad id.
__device__ inline u64 row_of(const TableArguments& table, i64 id) {
  const u64 row = mapped_row(table, id);
  if (!table.selection) return row;
  return row < table.selected_rows ? table.selection[row] : ~0ULL;
}

struct Location {
  u64 address;  // of no use for kStaged
  u32 tier;
};

__device__ inline Location locate(const TableArguments& table, u64 row) {
  const u64 rank = table.hot_ranks ? table.hot_ranks[row] : row;
  if (rank < table.hot_rows) {
    const u32 parts = table.hot_part_count;
    const Segment part = table.hot_parts[static_cast<u32>(rank) % parts];
    const u64 offset = (static_cast<u32>(rank) / parts) * table.row_bytes;
    if (part.base) return {part.base + offset, static_cast<u32>(part.tier)};
  }
  u64 low = 0;
  for (u64 count = table.segment_count; count > 1; count -= count / 2) {
    if (table.segments[low + count / 2].first <= row) low += count / 2;
  }
  const Segment segment = table.segments[low];
  return {segment.base + (row - segment.first) * segment.stride, static_cast<u32>(segment.tier)};
}
