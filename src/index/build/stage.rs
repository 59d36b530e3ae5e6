//! The stages of a build. A stage's name is what the progress callback hears and what its
//! checkpoint is called, and its number keys its random choices.

use std::ffi::CStr;

use crate::random::{KeyedRng, Purpose};

#[derive(Clone, Copy)]
pub(crate) enum BuildStage {
    Rotation,
    Centroids,
    Codebooks,
    Add,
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
