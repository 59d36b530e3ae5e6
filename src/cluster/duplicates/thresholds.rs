//! The thresholds of one search, as limits on the canonical squared distance.
//!
//! The first decides the result. The rule is applied for the others at the same time, so whatever
//! is known of a row or a pair is a set of thresholds, with a bit for each.

/// Bit `i` stands for threshold `i`.
pub(super) type ThresholdSet = u8;

/// The threshold that decides the result.
pub(super) const MAIN: ThresholdSet = 1;

pub(super) struct Thresholds {
    limits: Vec<f32>,
}

impl Thresholds {
    pub(super) const MAX_COUNT: usize = ThresholdSet::BITS as usize;

    /// There are from 1 to [`Self::MAX_COUNT`] limits.
    pub(super) fn new(limits: Vec<f32>) -> Self {
        Self { limits }
    }

    pub(super) fn count(&self) -> usize {
        self.limits.len()
    }

    pub(super) fn all(&self) -> ThresholdSet {
        ThresholdSet::MAX >> (Self::MAX_COUNT - self.count())
    }

    /// The largest distance between duplicates at the main threshold.
    pub(super) fn radius(&self) -> f32 {
        self.limits[0].sqrt()
    }

    /// Those at which two rows with this cost are duplicates.
    pub(super) fn met_by(&self, cost: f32) -> ThresholdSet {
        let bits = self.limits.iter().enumerate();
        bits.fold(0, |set, (i, &limit)| set | ThresholdSet::from(cost <= limit) << i)
    }

    /// The largest limit in the set.
    pub(super) fn loosest(&self, set: ThresholdSet) -> f32 {
        members(set).map(|i| self.limits[i]).fold(0.0, f32::max)
    }
}

/// The numbers of the thresholds in a set.
pub(super) fn members(set: ThresholdSet) -> impl Iterator<Item = usize> {
    (0..(ThresholdSet::BITS - set.leading_zeros()) as usize).filter(move |i| set >> i & 1 == 1)
}
