//! Turns stored elements of any real type into `f32`, in plain loops that the compiler vectorises.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::dispatch::kernel;
use crate::dtype::DType;

/// Whether [`to_f32`] takes it.
pub(crate) fn is_convertible(dtype: DType) -> bool {
    use DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    matches!(dtype, F32 | F16 | BF16 | F64 | Bool | I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64)
}

kernel! {
    /// `bytes`, at any alignment, holds `out.len()` elements of a type that [`is_convertible`].
    /// Each is rounded to the nearest `f32`.
    pub(crate) fn to_f32(_, dtype: DType, bytes: &[u8], out: &mut [f32]) {
        match dtype {
            DType::F32 => bytemuck::cast_slice_mut(out).copy_from_slice(bytes),
            DType::F64 => each(bytes, out, |b| f64::from_ne_bytes(b) as f32),
            DType::F16 => match bytemuck::try_cast_slice::<u8, f16>(bytes) {
                Ok(halves) => halves.convert_to_f32_slice(out),
                Err(_) => each(bytes, out, |b| f16::from_ne_bytes(b).to_f32()),
            },
            DType::BF16 => {
                each(bytes, out, |b| f32::from_bits(u32::from(u16::from_ne_bytes(b)) << 16));
            }
            DType::U8 => each(bytes, out, |b| u8::from_ne_bytes(b).into()),
            DType::I8 => each(bytes, out, |b| i8::from_ne_bytes(b).into()),
            DType::U16 => each(bytes, out, |b| u16::from_ne_bytes(b).into()),
            DType::I16 => each(bytes, out, |b| i16::from_ne_bytes(b).into()),
            DType::U32 => each(bytes, out, |b| u32::from_ne_bytes(b) as f32),
            DType::I32 => each(bytes, out, |b| i32::from_ne_bytes(b) as f32),
            DType::U64 => each(bytes, out, |b| u64::from_ne_bytes(b) as f32),
            DType::I64 => each(bytes, out, |b| i64::from_ne_bytes(b) as f32),
            DType::Bool => each(bytes, out, |[b]| u8::from(b != 0).into()),
            other => unreachable!("{other} is not convertible"),
        }
    }
}

#[inline(always)]
fn each<const N: usize>(bytes: &[u8], out: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
    for (out, &element) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = convert(element);
    }
}
