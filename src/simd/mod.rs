//! Vector instructions. A kernel is written once, over sixteen `f32` lanes, and compiled for
//! AVX-512, AVX2 and any other processor. The instruction set is chosen at run time.
//!
//! | File | What it has |
//! |---|---|
//! | `lanes` | The `Simd` trait, and its portable implementation |
//! | `x86` | Its implementations for AVX-512 and AVX2 |
//! | `dispatch` | The choice of instruction set, and the `kernel!` macro |
//! | `copy` | Prefetches, and copies that bypass the cache |
//! | `convert` | Conversion of any element type to `f32`, and between float types |
//! | `storage` | Encoding and decoding of compressed rows |

mod convert;
pub(crate) mod copy;
mod dispatch;
mod lanes;
mod storage;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

pub(crate) use convert::{convert_rows, is_convertible, to_f32};
pub(crate) use dispatch::{InstructionSet, kernel};
pub(crate) use lanes::{LANES, Line, Portable, Simd};
pub use storage::Storage;
pub(crate) use storage::{SCALE_BYTES, decode, encode};
