//! Reads fields from bytes that may be cut short or wrong. It never copies more than is there.

use bytemuck::Pod;

use crate::error::{Result, ensure, error};
use crate::host::{interrupt, memory};
use crate::index::spec::MAX_DIM;

/// The bytes that are copied between looks for an interrupt.
const PIECE: usize = 1 << 24;

pub(super) struct FieldReader<'a> {
    bytes: &'a [u8],
    pub(super) at: usize,
}

impl<'a> FieldReader<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    /// The bytes of `count` things of `size` bytes.
    pub(super) fn take(&mut self, count: usize, size: usize, what: &str) -> Result<&'a [u8]> {
        let rest = &self.bytes[self.at..];
        let taken = count.checked_mul(size).and_then(|len| rest.get(..len)).ok_or_else(|| {
            error!(
                BadFormat,
                "it is cut short or damaged: {} bytes are needed for {what} at offset {}, but \
                 only {} are left",
                count as u128 * size as u128,
                self.at,
                rest.len()
            )
        })?;
        self.at += taken.len();
        Ok(taken)
    }

    pub(super) fn get<T: Pod>(&mut self, what: &str) -> Result<T> {
        self.take(1, size_of::<T>(), what).map(bytemuck::pod_read_unaligned)
    }

    pub(super) fn flag(&mut self, what: &str) -> Result<bool> {
        let byte: u8 = self.get(what)?;
        ensure!(byte <= 1, BadFormat, "{what} is {byte}, but must be 0 or 1");
        Ok(byte == 1)
    }

    pub(super) fn dimension(&mut self) -> Result<usize> {
        let dim: i32 = self.get("a dimension")?;
        usize::try_from(dim).ok().filter(|dim| (1..=MAX_DIM).contains(dim)).ok_or_else(|| {
            error!(BadFormat, "it has a dimension of {dim}, but that must be from 1 to {MAX_DIM}")
        })
    }

    /// A `u64` that the fields before it determine.
    pub(super) fn expect(&mut self, expected: usize, what: &str) -> Result<()> {
        same(self.get(what)?, expected, what)
    }

    /// The bytes of a `vec` whose elements have `size` bytes.
    pub(super) fn skip_vec(&mut self, size: usize, what: &str) -> Result<&'a [u8]> {
        let count = self.get(what)?;
        self.take(count, size, what)
    }

    pub(super) fn vec<T: Pod>(&mut self, what: &str) -> Result<Vec<T>> {
        copied(self.skip_vec(size_of::<T>(), what)?, what)
    }
}

/// Checks a number against what the rest of the file implies.
pub(super) fn same(found: usize, expected: usize, what: &str) -> Result<()> {
    ensure!(
        found == expected,
        BadFormat,
        "it is inconsistent: {what} is {found}, but the rest of the file makes it {expected}"
    );
    Ok(())
}

/// Trained values, which must be `count` finite numbers.
pub(super) fn trained(bytes: &[u8], count: usize, what: &str) -> Result<Vec<f32>> {
    same(bytes.len() / size_of::<f32>(), count, &format!("the number of values in {what}"))?;
    let values: Vec<f32> = copied(bytes, what)?;
    for (at, value) in values.iter().enumerate() {
        interrupt::check_at(at)?;
        ensure!(value.is_finite(), BadFormat, "value {at} of {what} is {value}");
    }
    Ok(values)
}

fn copied<T: Pod>(bytes: &[u8], what: &str) -> Result<Vec<T>> {
    let mut values = memory::zeroed(bytes.len() / size_of::<T>(), what)?;
    let pieces = bytemuck::cast_slice_mut(&mut values).chunks_mut(PIECE);
    for (to, from) in pieces.zip(bytes.chunks(PIECE)) {
        interrupt::check()?;
        to.copy_from_slice(from);
    }
    Ok(values)
}
