//! Structs that start with `struct_size`, so that programs built against older and newer headers
//! keep working.
//!
//! Only that many bytes are read or written. A shorter struct gets the defaults for what it lacks,
//! and a longer one is accepted if the fields that we do not know are zero.

use std::slice;

use super::guard::guard;
use super::ptr;
use super::status::rowfeed_status;
use crate::error::{Result, ensure};

const MAX_SIZE: usize = 4096;

/// # Safety
/// The type is `repr(C)`, starts with `struct_size: usize`, has no padding, and is valid with any
/// bits.
pub(super) unsafe trait Versioned: Copy {}

/// A [`Versioned`] struct that callers fill.
pub(super) trait Options: Versioned {
    const DEFAULT: Self;
}

fn check(size: usize, name: &str) -> Result<()> {
    ensure!(
        size.is_multiple_of(size_of::<usize>()) && (1..=MAX_SIZE).contains(&size),
        InvalidArgument,
        "{name} has a struct_size of {size}; it must be the struct's sizeof"
    );
    Ok(())
}

/// Writes the first `size` bytes of `*out`: as much of `value` as fits, then zeros.
unsafe fn store<T: Versioned>(out: *mut T, size: usize, value: T) {
    let out = out.cast::<u8>();
    out.write_bytes(0, size);
    out.copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>()));
    out.cast::<usize>().write(size);
}

/// The whole body of an `_options_init` export.
pub(super) unsafe fn init<T: Options>(options: *mut T, size: usize) -> rowfeed_status {
    guard(|| {
        check(size, "options")?;
        ptr::put(options.cast(), "options", size)?;
        store(options, size, T::DEFAULT);
        Ok(())
    })
}

/// The caller's options, with defaults for NULL and for the fields that a shorter struct lacks.
pub(super) unsafe fn read<T: Options>(options: *const T) -> Result<T> {
    let mut value = T::DEFAULT;
    if let Some(&size) = options.cast::<usize>().as_ref() {
        check(size, "options")?;
        let bytes = slice::from_raw_parts(options.cast::<u8>(), size);
        let (known, newer) = bytes.split_at(size.min(size_of::<T>()));
        ensure!(
            newer.iter().all(|&byte| byte == 0),
            InvalidArgument,
            "options sets fields past byte {}, which this rowfeed does not know; upgrade it",
            known.len()
        );
        (&raw mut value).cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len());
    }
    Ok(value)
}

/// Fills a result struct up to the `struct_size` that the caller set in it.
pub(super) unsafe fn write<T: Versioned>(out: *mut T, name: &str, value: T) -> Result<()> {
    let size = *ptr::get(out.cast::<usize>(), name)?;
    check(size, name)?;
    store(out, size, value);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The size, and two fields whose defaults are 1 and 2.
    type TestOptions = [usize; 3];

    // SAFETY: integers, without padding.
    unsafe impl Versioned for TestOptions {}

    impl Options for TestOptions {
        const DEFAULT: Self = [0, 1, 2];
    }

    fn read_words(words: [usize; 4]) -> Result<TestOptions> {
        // SAFETY: no test gives a valid size that is over these 32 bytes.
        unsafe { read(words.as_ptr().cast()) }
    }

    #[test]
    fn a_shorter_struct_gets_defaults_and_a_longer_one_must_end_in_zeros() {
        assert_eq!(read_words([16, 7, 8, 9]).unwrap(), [16, 7, 2]);
        assert_eq!(read_words([32, 7, 8, 0]).unwrap(), [32, 7, 8]);
        assert!(read_words([32, 7, 8, 9]).unwrap_err().message.contains("past byte 24"));
        for size in [0, 12, MAX_SIZE + 8] {
            assert!(read_words([size, 7, 8, 9]).unwrap_err().message.contains("struct_size"));
        }
    }

    #[test]
    fn a_result_fills_exactly_the_callers_size() {
        for (size, expected) in [(16, [16, 5, 9, 9]), (32, [32, 5, 6, 0])] {
            let mut words: [usize; 4] = [size, 9, 9, 9];
            // SAFETY: the array has at least `size` bytes.
            unsafe { write::<TestOptions>(words.as_mut_ptr().cast(), "out", [0, 5, 6]) }.unwrap();
            assert_eq!(words, expected);
        }
    }
}
