//! Rows of floats in fewer bits. `kernels/decode.cuh` decodes them to the same bytes on a GPU.

use half::bf16;

use super::copy::{CACHE_LINE, LINES_AHEAD, STREAM_UNIT, finish_streaming};
use super::copy::{prefetch, prefetch_row, stream_units};
use super::dispatch::kernel;
use super::lanes::{LANES, Simd};
use crate::dtype::DType;

/// How a compressed table holds its rows. A gather decodes them to the dtype that the table had.
///
/// ```
/// use rowfeed::{Storage, Store, StoreOptions, Tensor};
///
/// let mut options = StoreOptions::default();
/// options.storage = Some(Storage::F16);
/// let store = Store::new(&Tensor::new(&[0.5f32; 100])?, &options)?;
/// assert_eq!(store.stats()?.shared_bytes, 200);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Storage {
    // The numbers are those of the C ABI and of the GPU's kernels.
    /// IEEE half precision.
    F16 = 1,
    /// bfloat16, which has the range of `f32`.
    BF16 = 2,
    /// An f32 scale, then each value as a multiple of it, from -127 to 127.
    Int8 = 3,
}

pub(crate) const SCALE_BYTES: usize = size_of::<f32>();
const LARGEST_CODE: f32 = 127.0;

impl Storage {
    /// The least magnitude that would become infinite.
    pub(crate) fn overflow(self) -> f32 {
        match self {
            Self::F16 => 65520.0,
            Self::BF16 => f32::from_bits(0x7f7f_8000),
            Self::Int8 => f32::INFINITY,
        }
    }
}

kernel! {
    /// Fills `out` with one compressed row. Returns whether every value is a number of less than
    /// [`Storage::overflow`]; if not, an `Int8` row is of no use.
    pub(crate) fn encode(simd, storage: Storage, values: &[f32], out: &mut [u8]) -> bool {
        // As bits, NaNs come after infinity.
        let largest = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
        match storage {
            Storage::F16 => {
                for (values, out) in values.chunks(LANES).zip(out.chunks_mut(2 * LANES)) {
                    match <&[f32; LANES]>::try_from(values) {
                        Ok(whole) => out.copy_from_slice(&simd.store_f16(simd.load(whole))),
                        Err(_) => {
                            let halves = simd.store_f16(simd.load_partial(values));
                            out.copy_from_slice(&halves[..out.len()]);
                        }
                    }
                }
            }
            Storage::BF16 => {
                for (&value, out) in values.iter().zip(out.as_chunks_mut().0) {
                    *out = bf16::from_f32(value).to_le_bytes();
                }
            }
            Storage::Int8 => quantise(values, f32::from_bits(largest), out),
        }
        largest < storage.overflow().to_bits()
    }
}

#[inline(always)]
fn quantise(values: &[f32], largest: f32, out: &mut [u8]) {
    /// A sum with this has the other term, rounded to an integer, in its low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let mut scale = largest / LARGEST_CODE;
    if (scale * LARGEST_CODE).is_infinite() {
        scale = scale.next_down();
    }
    let (head, codes) = out.split_at_mut(SCALE_BYTES);
    head.copy_from_slice(&scale.to_le_bytes());
    let divisor = if scale > 0.0 { scale } else { 1.0 };
    for (&value, code) in values.iter().zip(codes) {
        // Only a subnormal scale is coarse enough to need the clamp.
        *code = ((value / divisor).clamp(-LARGEST_CODE, LARGEST_CODE) + ROUNDER).to_bits() as u8;
    }
}

kernel! {
    /// Fills `out` with the compressed `rows`, as `dtype`. With `streaming` it writes past the
    /// cache if `out` is aligned for that.
    pub(crate) fn decode(
        simd,
        storage: Storage,
        dtype: DType,
        rows: &[&[u8]],
        out: &mut [u8],
        streaming: bool,
    ) {
        let job = DecodeJob { rows, out, streaming };
        // Each arm has constants for arguments, and so a loop of its own.
        match (storage, dtype) {
            (Storage::F16, DType::F32) => job.run::<32, 64>(simd, Storage::F16, DType::F32),
            (Storage::F16, DType::F64) => job.run::<32, 128>(simd, Storage::F16, DType::F64),
            (Storage::BF16, DType::F32) => job.run::<32, 64>(simd, Storage::BF16, DType::F32),
            (Storage::BF16, DType::F64) => job.run::<32, 128>(simd, Storage::BF16, DType::F64),
            (Storage::Int8, DType::F32) => job.run::<16, 64>(simd, Storage::Int8, DType::F32),
            (Storage::Int8, DType::F64) => job.run::<16, 128>(simd, Storage::Int8, DType::F64),
            (Storage::Int8, DType::F16) => job.run::<16, 32>(simd, Storage::Int8, DType::F16),
            (Storage::Int8, DType::BF16) => job.run::<16, 32>(simd, Storage::Int8, DType::BF16),
            _ => unreachable!("{storage:?} does not hold {dtype}"),
        }
    }
}

struct DecodeJob<'a> {
    rows: &'a [&'a [u8]],
    out: &'a mut [u8],
    streaming: bool,
}

impl DecodeJob<'_> {
    /// A vector's worth of values has `IN` bytes when compressed, and `OUT` bytes when decoded.
    #[inline(always)]
    fn run<const IN: usize, const OUT: usize>(self, simd: impl Simd, from: Storage, to: DType) {
        let Self { rows, out, streaming } = self;
        let Some(stored) = rows.first().map(|row| row.len()) else { return };
        let bytes = out.len() / rows.len();
        let ahead = LINES_AHEAD.div_ceil(stored / CACHE_LINE + 1);
        let streaming = streaming && (bytes | out.as_ptr() as usize).is_multiple_of(STREAM_UNIT);
        rows.iter().take(ahead).for_each(|row| prefetch_row(row.as_ptr(), stored));
        for (i, (row, out)) in rows.iter().zip(out.chunks_exact_mut(bytes)).enumerate() {
            let later = rows.get(i + ahead).unwrap_or(row).as_ptr();
            let (scale, values) = match row.split_first_chunk().filter(|_| from == Storage::Int8) {
                Some((&scale, codes)) => (f32::from_le_bytes(scale), codes),
                None => (1.0, *row),
            };
            let (whole, rest) = out.as_chunks_mut::<OUT>();
            let done = whole.len() * IN;
            for (at, (values, out)) in values.as_chunks::<IN>().0.iter().zip(whole).enumerate() {
                prefetch(later.wrapping_add(at * IN));
                let decoded = narrow::<OUT, _>(simd, to, widen(simd, from, values, scale));
                // SAFETY: `streaming` says that every row of `out` is aligned, `OUT` is a whole
                // number of units, and the fence follows.
                unsafe { put(&decoded, out, streaming) };
            }
            prefetch(later.wrapping_add(done));
            prefetch(later.wrapping_add(stored - 1));
            if rest.is_empty() {
                continue;
            }
            // The last values, at the end of a vector.
            let mut padded = [0; IN];
            let last = values.last_chunk().unwrap_or_else(|| {
                padded[IN - values.len()..].copy_from_slice(values);
                &padded
            });
            let decoded = narrow::<OUT, _>(simd, to, widen(simd, from, last, scale));
            let spare = OUT - rest.len();
            match bytes >= OUT && !streaming {
                true => out[bytes - OUT..].copy_from_slice(&decoded),
                // SAFETY: as above; the row is a whole number of units, and so is its rest.
                false => unsafe { put(&decoded[spare..], rest, streaming) },
            }
        }
        if streaming {
            finish_streaming();
        }
    }
}

/// # Safety
/// With `streaming`, that of [`stream_units`].
#[inline(always)]
unsafe fn put(from: &[u8], to: &mut [u8], streaming: bool) {
    match streaming {
        // SAFETY: the caller's promise.
        true => unsafe { stream_units(from, to) },
        false => to.copy_from_slice(from),
    }
}

#[inline(always)]
fn widen<const IN: usize, S: Simd>(
    simd: S,
    storage: Storage,
    values: &[u8; IN],
    scale: f32,
) -> S::Vector {
    match storage {
        Storage::F16 => simd.load_f16(bytemuck::pod_read_unaligned(values)),
        Storage::BF16 => simd.load_bf16(bytemuck::pod_read_unaligned(values)),
        Storage::Int8 => {
            simd.mul(simd.load_i8(bytemuck::pod_read_unaligned(values)), simd.splat(scale))
        }
    }
}

#[inline(always)]
fn narrow<const OUT: usize, S: Simd>(simd: S, dtype: DType, vector: S::Vector) -> [u8; OUT] {
    let values = simd.store(vector);
    let mut out = [0; OUT];
    match dtype {
        DType::F16 => out.copy_from_slice(&simd.store_f16(vector)),
        DType::F32 => out.copy_from_slice(bytemuck::cast_slice(&values)),
        DType::BF16 => {
            for (value, out) in values.into_iter().zip(out.as_chunks_mut().0) {
                *out = bf16::from_f32(value).to_le_bytes();
            }
        }
        _ => {
            for (value, out) in values.into_iter().zip(out.as_chunks_mut().0) {
                *out = f64::from(value).to_le_bytes();
            }
        }
    }
    out
}
