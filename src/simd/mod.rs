//! Vector kernels, each written once and compiled for AVX-512, AVX2 and any other processor.

mod canonical;
mod convert;
pub(crate) mod copy;
mod costs;
mod dispatch;
mod fixed;
mod lanes;
mod linear;
mod lookup;
mod narrow;
mod nearest;
mod scan;
mod screen;
mod sieve;
mod sphere;
mod storage;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use canonical::{Metric, cost_of};
pub(crate) use convert::{is_convertible, to_f32};
pub(crate) use costs::{costs_of_all, costs_of_some};
pub(crate) use dispatch::InstructionSet;
pub(crate) use fixed::{Grid, Span, add_row, power_of_two, round_row, span};
pub(crate) use lanes::{LANES, Line};
pub(crate) use linear::{Linear, add_by_label, tally};
pub(crate) use lookup::{Term, add_entries, fill_table};
pub(crate) use narrow::Narrow;
pub(crate) use nearest::{
    MAX_COLUMNS, Nearest, Scratch, TILE_ROWS, median_of_a_few, tile_margins, value_limit,
};
pub(crate) use scan::{StoredRows, costs_of_stored, decode_stored};
pub(crate) use screen::{Batch, Coding, Effort, Groups, Screen, Sheet};
pub(crate) use sieve::{Sieve, SieveRoom};
pub(crate) use sphere::{length, normalise};
pub(crate) use storage::{SCALE_BYTES, Storage, decode, encode};
