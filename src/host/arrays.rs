//! Gives a caller's array as a plain slice: its elements, its ids as i64, or its numbers as f64.
//!
//! The array's own memory is lent where it has that form. Otherwise the copy is made like any other
//! large allocation, so it can fail and can be interrupted.

use std::borrow::Cow;

use bytemuck::Zeroable;

use super::interrupt;
use super::memory::{check_after, zeroed};
use crate::array::Array;
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure, error};

/// An array's elements in row-major order, copied only if they are strided or misaligned.
pub(crate) fn elements<'a, T: Element>(array: &Array<'a>) -> Result<Cow<'a, [T]>> {
    if let Some(values) = array.as_slice() {
        return Ok(Cow::Borrowed(values));
    }
    if array.dtype() != T::DTYPE {
        let name = array.name;
        let dtype = array.dtype();
        return Err(error!(BadDtype, "{name} has dtype {dtype}, but must be {}", T::DTYPE));
    }
    let mut values = zeroed(array.len(), array.name)?;
    // By whole rows, and enough of them to read a transposed array by cache lines.
    let rows = array.shape().first().copied().unwrap_or(1);
    let row_len = (array.len() / rows.max(1)).max(1);
    let step = (interrupt::STEPS / row_len).max(64);
    for (first, out) in (0..).step_by(step).zip(values.chunks_mut(step * row_len)) {
        if first > 0 {
            interrupt::check()?;
        }
        array.copy_rows(first..first + out.len() / row_len, bytemuck::cast_slice_mut(out));
    }
    Ok(Cow::Owned(values))
}

/// A copy of an array of `T`, with each element converted.
pub(crate) fn converted<T: Element, U: Zeroable>(
    array: &Array,
    convert: impl Fn(T) -> U,
) -> Result<Vec<U>> {
    let values = elements::<T>(array)?;
    let mut out = zeroed(values.len(), array.name)?;
    let pieces = out.chunks_mut(interrupt::STEPS).zip(values.chunks(interrupt::STEPS));
    for (number, (out, values)) in pieces.enumerate() {
        check_after(number * interrupt::STEPS)?;
        out.iter_mut().zip(values).for_each(|(out, &value)| *out = convert(value));
    }
    Ok(out)
}

pub(crate) fn ensure_id_dtype(name: &str, dtype: DType) -> Result<()> {
    use DType::{I8, I16, I32, I64, U8, U16, U32, U64};
    let fits = matches!(dtype, I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64);
    ensure!(fits, BadDtype, "{name} has dtype {dtype}, but must be integers");
    Ok(())
}

/// Ids as i64, in place if they are that already.
pub(crate) fn ids<'a>(array: &Array<'a>) -> Result<Cow<'a, [i64]>> {
    // An array made from an empty list has whatever dtype is its library's default.
    if array.len() == 0 {
        return Ok(Cow::Borrowed(&[]));
    }
    ensure_id_dtype(array.name, array.dtype())?;
    match array.dtype() {
        DType::I8 => converted::<i8, _>(array, i64::from).map(Cow::Owned),
        DType::I16 => converted::<i16, _>(array, i64::from).map(Cow::Owned),
        DType::I32 => converted::<i32, _>(array, i64::from).map(Cow::Owned),
        DType::U8 => converted::<u8, _>(array, i64::from).map(Cow::Owned),
        DType::U16 => converted::<u16, _>(array, i64::from).map(Cow::Owned),
        DType::U32 => converted::<u32, _>(array, i64::from).map(Cow::Owned),
        DType::U64 => signed_ids(array),
        _ => elements(array),
    }
}

/// An array of u64 as i64, if each fits.
fn signed_ids<'a>(array: &Array<'a>) -> Result<Cow<'a, [i64]>> {
    let values = elements::<u64>(array)?;
    if let Some(position) = values.iter().position(|&id| id > i64::MAX as u64) {
        let id = values[position];
        return Err(error!(BadId, "{}[{position}] is {id}, which does not fit int64", array.name));
    }
    Ok(match values {
        Cow::Borrowed(values) => Cow::Borrowed(bytemuck::cast_slice(values)),
        Cow::Owned(values) => Cow::Owned(bytemuck::cast_vec(values)),
    })
}

/// An array of any real type as f64.
pub(crate) fn numbers(array: &Array) -> Result<Vec<f64>> {
    match array.dtype() {
        DType::I8 => converted::<i8, _>(array, f64::from),
        DType::I16 => converted::<i16, _>(array, f64::from),
        DType::I32 => converted::<i32, _>(array, f64::from),
        DType::I64 => converted::<i64, _>(array, |value| value as f64),
        DType::U8 => converted::<u8, _>(array, f64::from),
        DType::U16 => converted::<u16, _>(array, f64::from),
        DType::U32 => converted::<u32, _>(array, f64::from),
        DType::U64 => converted::<u64, _>(array, |value| value as f64),
        DType::F16 => converted::<half::f16, _>(array, f64::from),
        DType::BF16 => converted::<half::bf16, _>(array, f64::from),
        DType::F32 => converted::<f32, _>(array, f64::from),
        DType::F64 => converted::<f64, _>(array, f64::from),
        other => {
            Err(error!(BadDtype, "{} has dtype {other}, but must be real numbers", array.name))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    fn ids_of<T: Element>(values: &[T]) -> Result<Vec<i64>> {
        ids(&Array::from_slice("ids", values, &[values.len()])).map(Cow::into_owned)
    }

    #[test]
    fn ids_of_any_integer_type_keep_their_values() {
        assert_eq!(ids_of(&[-1i8, 127]).unwrap(), [-1, 127]);
        assert_eq!(ids_of(&[u32::MAX]).unwrap(), [(1 << 32) - 1]);
        assert_eq!(ids_of(&[i64::MAX as u64]).unwrap(), [i64::MAX]);
        assert!(ids_of::<f64>(&[]).unwrap().is_empty());
        assert_eq!(ids_of(&[1.0f32]).unwrap_err().kind, ErrorKind::BadDtype);
        assert_eq!(
            ids_of(&[0, 1u64 << 63]).unwrap_err().message,
            "ids[1] is 9223372036854775808, which does not fit int64"
        );
    }
}
