//! The options of one lookup, in any kind of table.

use std::num::NonZero;

use super::array::rowfeed_dtype;
use super::sized::{self, Options, Versioned};
use super::status::rowfeed_status;
use crate::error::Result;
use crate::table::GatherOptions;

/// What a lookup makes of the rows that it copies.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_gather_options {
    /// Set by rowfeed_gather_options_init.
    pub struct_size: usize,
    /// The dtype of the result. With 0 bits, the default, it is the table's. Otherwise it and the
    /// table's are float16, bfloat16, float32 or float64. Values are rounded to the nearest, by way
    /// of float32, and may become infinite.
    pub dtype: rowfeed_dtype,
    /// Unless it is 0, the default, an id that has no row is no error. A negative row number is such
    /// an id too. Its row is filled with `missing`.
    pub fill_missing: i32,
    /// A value that the result's dtype has, or for a float can be rounded to. The default is 0.
    pub missing: f64,
    /// The most streaming multiprocessors that a gather into a GPU occupies, so that slow reads over
    /// PCIe leave the others to training. The default, 0, is all of them. The host ignores it.
    pub max_sms: u64,
}

// SAFETY: numbers, without padding.
unsafe impl Versioned for rowfeed_gather_options {}

impl Options for rowfeed_gather_options {
    const DEFAULT: Self = Self {
        struct_size: 0,
        dtype: rowfeed_dtype { code: 0, bits: 0, lanes: 0 },
        fill_missing: 0,
        missing: 0.0,
        max_sms: 0,
    };
}

pub(super) unsafe fn read(options: *const rowfeed_gather_options) -> Result<GatherOptions> {
    let options = sized::read(options)?;
    Ok(GatherOptions {
        dtype: (options.dtype.bits != 0).then(|| options.dtype.parse()).transpose()?,
        missing: (options.fill_missing != 0).then_some(options.missing),
        max_sms: NonZero::new(options.max_sms as usize),
    })
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_gather_options_init(
    options: *mut rowfeed_gather_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}
