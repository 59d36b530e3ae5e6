// Decodes compressed rows and converts between float types. It writes the same bytes as
// src/simd/storage.rs and src/simd/convert.rs.
#pragma once

#include "table.cuh"

using u16 = unsigned short;

enum Storage : u32 { kPlain, kStoredF16, kStoredBf16, kStoredInt8, kStoredF32, kStoredF64 };
enum Decoded : u32 { kF32, kF64, kF16, kBf16 };

struct Decoding {
  u64 storage;
  u64 table_dtype;  // to which the product of a code and its scale is first rounded
  u64 dtype;        // of the output
  u64 values;       // in a row
  u64 row_bytes;    // in the output
};

constexpr u32 kScaleBytes = 4;

// A GPU's conversions need not keep a NaN's bits, as a CPU's do.
__device__ inline float from_f16(u32 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(bits)));
  const u32 nan = (bits & 0x8000) << 16 | 0x7fc00000 | (bits & 0x3ff) << 13;
  return (bits & 0x7fff) > 0x7c00 ? __uint_as_float(nan) : value;
}

__device__ inline u64 to_f64(float value) {
  const u64 bits = __float_as_uint(value);
  const u64 nan = (bits >> 31) << 63 | 0x7ff8ULL << 48 | (bits & 0x7fffff) << 29;
  return (bits & 0x7fffffff) > 0x7f800000 ? nan : __double_as_longlong(value);
}

__device__ inline float from_f64(u64 bits) {
  const u32 nan = (bits >> 63) << 31 | 0x7fc00000 | (bits >> 29 & 0x7fffff);
  const bool is_nan = bits << 1 > 0x7ffULL << 53;
  return is_nan ? __uint_as_float(nan) : __double2float_rn(__longlong_as_double(bits));
}

__device__ inline u32 to_16_bits(float value, u32 dtype) {
  const u32 bits = __float_as_uint(value);
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  if (dtype == kBf16) return is_nan ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return is_nan ? (bits >> 16 & 0x8000) | 0x7e00 | (bits >> 13 & 0x3ff) : half;
}

__device__ inline float from_16_bits(u32 bits, bool is_f16) {
  return is_f16 ? from_f16(bits) : __uint_as_float(bits << 16);
}

// Value i of up to four, which are 16-bit floats, or codes in x with their scale in y.
__device__ inline float decode(uint2 loaded, const Decoding& codec, int i) {
  if (codec.storage != kStoredInt8) {
    const u32 bits = (i < 2 ? loaded.x : loaded.y) >> 16 * (i % 2) & 0xffff;
    return from_16_bits(bits, codec.storage == kStoredF16);
  }
  const float value = static_cast<signed char>(loaded.x >> 8 * i) * __uint_as_float(loaded.y);
  if (codec.table_dtype < kF16 || codec.table_dtype == codec.dtype) return value;
  return from_16_bits(to_16_bits(value, codec.table_dtype), codec.table_dtype == kF16);
}

// One value at a time, from rows at any alignment.
struct DecodeOne {
  using Loaded = uint2;
  const Decoding codec;

  __device__ u64 units() const { return codec.values; }
  __device__ u64 out_row_bytes() const { return codec.row_bytes; }
  __device__ u32 out_unit_bytes() const {
    return codec.dtype == kF32 ? 4 : codec.dtype == kF64 ? 8 : 2;
  }

  __device__ Loaded load(u64 row, u64 unit) const {
    const auto byte = [=](u64 at) -> u32 { return __ldg(reinterpret_cast<const u8*>(row) + at); };
    const auto word = [=](u64 at) {
      return byte(at) | byte(at + 1) << 8 | byte(at + 2) << 16 | byte(at + 3) << 24;
    };
    if (codec.storage == kStoredInt8) return {byte(kScaleBytes + unit), word(0)};
    if (codec.storage == kStoredF32) return {word(4 * unit), 0};
    if (codec.storage == kStoredF64) return {word(8 * unit), word(8 * unit + 4)};
    return {byte(2 * unit) | byte(2 * unit + 1) << 8, 0};
  }

  __device__ void store(u64 to, Loaded loaded) const {
    const float value = codec.storage == kStoredF32   ? __uint_as_float(loaded.x)
                        : codec.storage == kStoredF64 ? from_f64(u64{loaded.y} << 32 | loaded.x)
                                                      : decode(loaded, codec, 0);
    if (codec.dtype == kF32) {
      *reinterpret_cast<float*>(to) = value;
    } else if (codec.dtype == kF64) {
      *reinterpret_cast<u64*>(to) = to_f64(value);
    } else {
      *reinterpret_cast<u16*>(to) = to_16_bits(value, codec.dtype);
    }
  }
};

// Four values at a time, where rows and their targets are aligned for that.
struct DecodeFour : DecodeOne {
  __device__ u64 units() const { return codec.values / 4; }
  __device__ u32 out_unit_bytes() const { return 4 * DecodeOne::out_unit_bytes(); }

  __device__ Loaded load(u64 row, u64 unit) const {
    if (codec.storage != kStoredInt8) return __ldg(reinterpret_cast<const uint2*>(row) + unit);
    const u32* words = reinterpret_cast<const u32*>(row);
    return {__ldg(words + 1 + unit), __ldg(words)};
  }

  __device__ void store(u64 to, Loaded loaded) const {
    store_values(to, {decode(loaded, codec, 0), decode(loaded, codec, 1), decode(loaded, codec, 2),
                      decode(loaded, codec, 3)});
  }

  __device__ void store_values(u64 to, float4 v) const {
    const u32 dtype = codec.dtype;
    if (dtype == kF32) {
      *reinterpret_cast<float4*>(to) = v;
    } else if (dtype == kF64) {
      reinterpret_cast<ulonglong2*>(to)[0] = {to_f64(v.x), to_f64(v.y)};
      reinterpret_cast<ulonglong2*>(to)[1] = {to_f64(v.z), to_f64(v.w)};
    } else {
      *reinterpret_cast<uint2*>(to) = {to_16_bits(v.x, dtype) | to_16_bits(v.y, dtype) << 16,
                                       to_16_bits(v.z, dtype) | to_16_bits(v.w, dtype) << 16};
    }
  }
};

// The same from float32.
struct DecodeFourFloats : DecodeFour {
  using Loaded = uint4;

  __device__ Loaded load(u64 row, u64 unit) const {
    return __ldg(reinterpret_cast<const uint4*>(row) + unit);
  }

  __device__ void store(u64 to, Loaded loaded) const {
    store_values(to, {__uint_as_float(loaded.x), __uint_as_float(loaded.y),
                      __uint_as_float(loaded.z), __uint_as_float(loaded.w)});
  }
};
