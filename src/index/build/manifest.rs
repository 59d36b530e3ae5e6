//! A manifest names the settings and inputs of a stage, as pairs of texts.
//!
//! It gives the key of the stage's results. The work folder also stores it, so that when a rerun
//! differs, the error can say what was and what is.

use std::fmt::Debug;

use super::record::RecordKey;
use crate::comm::Communicator;
use crate::error::Result;

/// The name and value of each thing that decides a stage's result.
#[derive(Clone, Default)]
pub(super) struct StageManifest(pub(super) Vec<(String, String)>);

impl StageManifest {
    /// Collective. Folders hold this text, so it must not change.
    pub(super) fn new(comm: &dyn Communicator, settings: &[(&str, &dyn Debug)]) -> Result<Self> {
        comm.ensure_same(settings)?;
        let each = settings.iter().map(|(name, value)| (name.to_string(), format!("{value:?}")));
        Ok(Self(each.collect()))
    }

    pub(super) fn key(&self, before: RecordKey) -> RecordKey {
        self.0.iter().fold(before, |key, (name, value)| key.with(format_args!("{name}={value};")))
    }

    pub(super) fn differences(&self, saved: &Self) -> Vec<String> {
        let pairs = self.0.iter().zip(&saved.0).filter(|(now, then)| now != then);
        pairs
            .map(|((name, now), (_, then))| format!("{name} was {then} and is now {now}"))
            .collect()
    }
}
