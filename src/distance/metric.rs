//! The metric as callers name it. Kernels know no cosine: it is the inner product of rows that
//! have been scaled to length one.

use super::canonical::CostMetric;

/// How two rows are compared. An index takes all three. An [`Assigner`](crate::Assigner) takes the
/// first two, and [`Duplicates`](crate::Duplicates) the first and the last.
///
/// ```
/// use rowfeed::{DuplicatesOptions, Duplicates, Metric, Tensor};
///
/// // These point the same way, but are far apart.
/// let rows = Tensor::from_owner(vec![1.0f32, 0.0, 9.0, 0.0], &[2, 2])?;
/// let mut options = DuplicatesOptions::default();
/// assert_eq!(Duplicates::find(&rows, 0.9, &options)?.keep, [0, 0]);
/// options.metric = Metric::L2;
/// assert_eq!(Duplicates::find(&rows, 0.9, &options)?.keep, [0, 1]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Metric {
    /// The least Euclidean distance wins.
    L2,
    /// The largest dot product wins.
    InnerProduct,
    /// The largest cosine wins.
    Cosine,
}

impl From<CostMetric> for Metric {
    fn from(metric: CostMetric) -> Self {
        match metric {
            CostMetric::L2 => Self::L2,
            CostMetric::InnerProduct => Self::InnerProduct,
        }
    }
}

impl Metric {
    /// What compares rows once they have been scaled, and what an index file stores.
    pub(crate) fn stored(self) -> CostMetric {
        match self {
            Self::L2 => CostMetric::L2,
            Self::InnerProduct | Self::Cosine => CostMetric::InnerProduct,
        }
    }
}
