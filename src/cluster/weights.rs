//! Checks the rows' weights, and scales them so that their products with values do not underflow.
//!
//! All ranks multiply every weight by one power of two, which brings the largest close to
//! [`MAX_WEIGHT`]. That is exact, and it changes no mean.

use std::borrow::Cow;

use super::input;
use crate::array::Array;
use crate::comm::Communicator;
use crate::distance::power_of_two;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::host::{arrays, interrupt, memory};
use crate::simd::InstructionSet;

/// Times any value within `distance::value_limit`, this is finite in `f32`.
const MAX_WEIGHT: f32 = 1e19;
/// The binary exponent of the largest weight after scaling.
const TOP_EXPONENT: i32 = 62;

/// The exponent of the power of two by which the weights have been multiplied.
#[derive(Clone, Copy)]
pub(super) struct WeightScale(i32);

impl WeightScale {
    pub(super) const NONE: Self = Self(0);

    fn for_largest(weight: f64) -> Self {
        let exponent = (weight.to_bits() >> 52) as i32 - 1023;
        Self((TOP_EXPONENT - exponent).max(0))
    }

    /// A weight, or a sum of products with weights, in the caller's units.
    pub(super) fn undo(self, value: f64) -> f64 {
        times_power_of_two(value, -self.0)
    }

    /// The same, unless the caller's weights are so small that they would vanish in an `f32`.
    pub(super) fn undo_within_f32(self, value: f64) -> f64 {
        const MOST: i32 = TOP_EXPONENT + 149;
        if self.0 <= MOST { self.undo(value) } else { value }
    }
}

/// In two steps, since the power itself may be beyond an `f64`.
fn times_power_of_two(value: f64, exponent: i32) -> f64 {
    value * power_of_two(exponent / 2) * power_of_two(exponent - exponent / 2)
}

/// One rank's weights, as exact as the caller gave them.
enum UnscaledWeights<'a> {
    Single(Vec<f32>),
    Double(Cow<'a, [f64]>),
}

impl<'a> UnscaledWeights<'a> {
    /// Also returns the largest.
    fn read(set: InstructionSet, array: &Array<'a>, rows: usize) -> Result<(Self, f64)> {
        let name = array.name;
        let len = array.vector_len()?;
        ensure!(len == rows, InvalidArgument, "{name} has {len} values, but there are {rows} rows");
        let given = match array.dtype() {
            DType::F64 => Self::Double(arrays::elements(array)?),
            _ => Self::Single(input::floats(set, array)?),
        };
        let mut largest = 0.0f64;
        for i in 0..len {
            interrupt::check_at(i)?;
            let weight = match &given {
                Self::Single(weights) => f64::from(weights[i]),
                Self::Double(weights) => weights[i],
            };
            ensure!(
                weight >= 0.0 && weight as f32 <= MAX_WEIGHT,
                InvalidArgument,
                "{name}[{i}] is {weight:?}, but must be from 0 to {MAX_WEIGHT:e}"
            );
            largest = largest.max(weight.abs());
        }
        Ok((given, largest))
    }

    fn scaled(self, scale: WeightScale) -> Result<Vec<f32>> {
        // Without its sign, -0 sorts by its bits like the others.
        let convert = |weight: f64| times_power_of_two(weight.abs(), scale.0) as f32;
        match self {
            Self::Single(mut weights) => {
                for (i, weight) in weights.iter_mut().enumerate() {
                    interrupt::check_at(i)?;
                    *weight = convert(f64::from(*weight));
                }
                Ok(weights)
            }
            Self::Double(weights) => {
                memory::collect(weights.iter().copied().map(convert), "weights")
            }
        }
    }
}

/// Collective. The scaled weights of this rank's `rows`, unless no rank has any. A rank that gives
/// none has weights of 1.
pub(super) fn read(
    set: InstructionSet,
    array: Option<&Array>,
    rows: usize,
    comm: &dyn Communicator,
) -> Result<Option<(Vec<f32>, WeightScale)>> {
    let given = array.map(|array| UnscaledWeights::read(set, array, rows)).transpose();
    let summary = given.as_ref().map_err(Clone::clone).map(|given| match given {
        Some((_, largest)) => (true, *largest),
        None => (false, if rows > 0 { 1.0 } else { 0.0 }),
    });
    let summaries = comm.share(summary)?;
    if !summaries.iter().any(|&(weighted, _)| weighted) {
        return Ok(None);
    }
    let largest = summaries.iter().map(|&(_, largest)| largest).fold(0.0, f64::max);
    let scale = WeightScale::for_largest(largest);
    let weights = match given? {
        Some((given, _)) => given.scaled(scale),
        None => memory::filled(times_power_of_two(1.0, scale.0) as f32, rows, "weights"),
    };
    Ok(Some((comm.agree(weights)?, scale)))
}
