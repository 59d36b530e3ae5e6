//! Allocations whose size comes from a caller or a file. They fail; they never abort.
//!
//! A large one is first compared with the free memory, and filling it can be interrupted.

use bytemuck::Zeroable;

use super::{interrupt, limits};
use crate::error::{Error, Result, error};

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
pub(super) fn check_after(done: usize) -> Result<()> {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    #[test]
    fn more_than_any_machine_has_is_an_error() {
        assert_eq!(
            zeroed::<u64>(usize::MAX / 4, "a test").unwrap_err().kind,
            ErrorKind::OutOfMemory
        );
        assert_eq!(filled(1u8, 1 << 60, "a test").unwrap_err().kind, ErrorKind::OutOfMemory);
    }
}
