//! The stages of a build. A stage's name is what the progress callback hears and what its
//! checkpoint is called, and its number keys its random choices.

use std::ffi::CStr;

use crate::random::{KeyedRng, Purpose};

/// The stages of an index build, in their order.
///
/// ```
/// use rowfeed::{BuildStage, IndexBuilderOptions};
///
/// // This build is cancelled once it has been trained.
/// let mut options = IndexBuilderOptions::default();
/// options.progress = Box::new(|stage, _done, _total| stage != BuildStage::Add);
/// assert!((options.progress)(BuildStage::Centroids, 0, 10));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BuildStage {
    /// OPQ's rotation is trained.
    Rotation,
    /// k-means finds the centroids of the lists.
    Centroids,
    /// The quantiser of the rows is trained.
    Codebooks,
    /// The rows are encoded.
    Add,
    /// The file is written.
    Write,
}

impl BuildStage {
    /// Also that of its checkpoint.
    pub(crate) fn name(self) -> &'static CStr {
        match self {
            Self::Rotation => c"rotation",
            Self::Centroids => c"centroids",
            Self::Codebooks => c"codebooks",
            Self::Add => c"add",
            Self::Write => c"write",
        }
    }

    pub(super) fn file(self) -> &'static str {
        self.name().to_str().expect("names are ASCII")
    }

    /// The stage's random choices. The order of the stages is part of every result.
    pub(super) fn rng(self, seed: u64) -> KeyedRng {
        KeyedRng::new(seed, Purpose::Index).branch(self as usize)
    }
}

/// Hears how much of a stage is done, and of how much. Returns whether to go on.
pub(crate) type BuildProgress = dyn Fn(BuildStage, usize, usize) -> bool + Send;
