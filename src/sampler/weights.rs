//! Reads and checks a weighted sampler's weights, or a mixture's shares.

use super::interruptible;
use crate::array::Array;
use crate::error::{Result, ensure, error};
use crate::host::arrays;
use crate::random::mix;

/// Finite numbers from 0, of which at least one is positive.
pub(super) struct Weights {
    pub(super) values: Vec<f64>,
    /// The position of the first of the largest.
    pub(super) heaviest: usize,
    /// How many are not 0.
    pub(super) positive: usize,
    pub(super) fingerprint: u64,
}

impl Weights {
    pub(super) fn read(array: &Array) -> Result<Self> {
        let name = array.name;
        ensure!(array.vector_len()? > 0, InvalidArgument, "{name} is empty, but needs a value");
        Self::new(arrays::numbers(array)?, name)
    }

    pub(super) fn new(values: Vec<f64>, name: &str) -> Result<Self> {
        let mut first_bad = None;
        let mut heaviest = 0;
        let mut largest = 0.0;
        let mut positive = 0;
        let mut fingerprint = 0u64;
        interruptible::for_each(values.len(), |i| {
            let value = values[i];
            if !(0.0..f64::INFINITY).contains(&value) {
                first_bad.get_or_insert(i);
            }
            if value > largest {
                largest = value;
                heaviest = i;
            }
            positive += usize::from(value > 0.0);
            fingerprint = fingerprint.wrapping_add(mix(mix(i as u64) ^ value.abs().to_bits()));
        })?;
        if let Some(i) = first_bad {
            let value = values[i];
            return Err(error!(
                InvalidArgument,
                "{name}[{i}] is {value:?}, but must be a finite number from 0"
            ));
        }
        ensure!(
            positive > 0,
            InvalidArgument,
            "all {} {name} are 0, but at least one must be positive",
            values.len()
        );
        Ok(Self { values, heaviest, positive, fingerprint })
    }

    pub(super) fn largest(&self) -> f64 {
        self.values[self.heaviest]
    }
}
