//! What the sequence sampler asks of an order. A player holds one rank's slots after some number of
//! steps, and only moves forward.

use super::cuts::Cuts;
use crate::error::Result;
use crate::sampler::groups::SampleGroups;
use crate::sampler::options::SamplerOptions;

/// What a player reads. It does not change while the sampler lives.
pub(super) struct SequenceInput {
    pub(super) groups: SampleGroups<usize>,
    pub(super) options: SamplerOptions,
    pub(super) cuts: Cuts,
}

/// One rank's slots after some steps.
pub(super) trait Player: Send {
    fn steps(&self) -> u64;
    /// Takes steps whose frames nobody wants.
    fn skip(&mut self, input: &SequenceInput, steps: u64) -> Result<()>;
    /// Writes each slot's next sample and, unless `starts` is empty, whether it starts a piece.
    fn step(&mut self, input: &SequenceInput, batch: &mut [i64], starts: &mut [u8]) -> Result<()>;
}
