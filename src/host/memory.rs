//! Allocations whose size comes from a caller or a file. They fail; they never abort.
//!
//! A large one is first compared with the free memory, and filling it can be interrupted. The second
//! half of the file makes such vectors from callers' arrays, and borrows where it can.

use std::borrow::Cow;

use bytemuck::Zeroable;

use super::{interrupt, limits};
use crate::array::Array;
use crate::dtype::{DType, Element};
use crate::error::{Error, Result, ensure, error};

/// `len` zeros. `purpose` completes "bytes for ...".
pub(crate) fn zeroed<T: Zeroable>(len: usize, purpose: &str) -> Result<Vec<T>> {
    let bytes = len.saturating_mul(size_of::<T>());
    limits::ensure_memory(bytes, purpose)?;
    bytemuck::try_zeroed_vec(len).map_err(|()| exhausted(bytes, purpose))
}

fn exhausted(bytes: usize, purpose: &str) -> Error {
    error!(OutOfMemory, "cannot allocate {bytes} bytes for {purpose}")
}

/// Makes room for `more` items. Like `Vec::reserve`, it at least doubles a vector that must grow.
pub(crate) fn reserve<T>(values: &mut Vec<T>, more: usize, purpose: &str) -> Result<()> {
    let needed = values.len().saturating_add(more);
    if needed <= values.capacity() {
        return Ok(());
    }
    limits::ensure_memory(more.saturating_mul(size_of::<T>()), purpose)?;
    values.try_reserve(more).map_err(|_| exhausted(needed.saturating_mul(size_of::<T>()), purpose))
}

/// An empty vector with room for `len` items.
pub(crate) fn with_capacity<T>(len: usize, purpose: &str) -> Result<Vec<T>> {
    let mut values = Vec::new();
    reserve(&mut values, len, purpose)?;
    Ok(values)
}

/// Looks for an interrupt while a large vector is filled. A small one may be made under a lock.
fn check_after(done: usize) -> Result<()> {
    if done == 0 { Ok(()) } else { interrupt::check_at(done) }
}

/// `len` copies of `value`.
pub(crate) fn filled<T: Clone>(value: T, len: usize, purpose: &str) -> Result<Vec<T>> {
    let mut values = with_capacity(len, purpose)?;
    while values.len() < len {
        check_after(values.len())?;
        values.resize(len.min(values.len() + interrupt::STEPS), value.clone());
    }
    Ok(values)
}

/// The items as a vector.
pub(crate) fn collect<T>(items: impl IntoIterator<Item = T>, purpose: &str) -> Result<Vec<T>> {
    let mut items = items.into_iter();
    let (least, most) = items.size_hint();
    let mut values = with_capacity(least, purpose)?;
    if most == Some(least) {
        for done in (0..least).step_by(interrupt::STEPS) {
            check_after(done)?;
            values.extend(items.by_ref().take(interrupt::STEPS));
        }
        return Ok(values);
    }
    for item in items {
        check_after(values.len())?;
        reserve(&mut values, 1, purpose)?;
        values.push(item);
    }
    Ok(values)
}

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
    use crate::error::Kind;

    fn ids_of<T: Element>(values: &[T]) -> Result<Vec<i64>> {
        ids(&Array::from_slice("ids", values, &[values.len()])).map(Cow::into_owned)
    }

    #[test]
    fn ids_of_any_integer_type_keep_their_values() {
        assert_eq!(ids_of(&[-1i8, 127]).unwrap(), [-1, 127]);
        assert_eq!(ids_of(&[u32::MAX]).unwrap(), [(1 << 32) - 1]);
        assert_eq!(ids_of(&[i64::MAX as u64]).unwrap(), [i64::MAX]);
        assert!(ids_of::<f64>(&[]).unwrap().is_empty());
        assert_eq!(ids_of(&[1.0f32]).unwrap_err().kind, Kind::BadDtype);
        assert_eq!(
            ids_of(&[0, 1u64 << 63]).unwrap_err().message,
            "ids[1] is 9223372036854775808, which does not fit int64"
        );
    }

    #[test]
    fn more_than_any_machine_has_is_an_error() {
        assert_eq!(zeroed::<u64>(usize::MAX / 4, "a test").unwrap_err().kind, Kind::OutOfMemory);
        assert_eq!(filled(1u8, 1 << 60, "a test").unwrap_err().kind, Kind::OutOfMemory);
    }
}
