//! The options that all samplers have, and their checks: how a global batch is divided among the
//! ranks, which order to give, and the seed.

use crate::error::{Result, ensure, error};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    Reference,
    Elastic,
}

impl Order {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Reference => "reference",
            Self::Elastic => "elastic",
        }
    }
}

/// The options that all samplers have.
#[derive(Clone, Copy)]
pub(crate) struct SamplerOptions {
    pub(crate) layout: BatchLayout,
    /// `None` is the elastic order, or that of the last state restored.
    pub(crate) order: Option<Order>,
    pub(crate) seed: u64,
}

/// How a global batch is divided among the ranks, and which of them this is.
#[derive(Clone, Copy)]
pub(crate) struct BatchLayout {
    pub(crate) batch_size: usize,
    pub(crate) world_size: usize,
    pub(crate) rank: usize,
    /// `batch_size * world_size`.
    pub(super) global_batch: usize,
}

impl BatchLayout {
    pub(crate) fn new(batch_size: i64, world_size: i64, rank: i64) -> Result<Self> {
        positive("batch_size", batch_size)?;
        positive("world_size", world_size)?;
        ensure!(
            (0..world_size).contains(&rank),
            InvalidArgument,
            "rank is {rank}, but must be from 0 to {} when world_size is {world_size}",
            world_size - 1
        );
        let global_batch = batch_size.checked_mul(world_size).ok_or_else(|| {
            error!(
                InvalidArgument,
                "batch_size {batch_size} times world_size {world_size} is too large to count"
            )
        })? as usize;
        Ok(Self {
            batch_size: batch_size as usize,
            world_size: world_size as usize,
            rank: rank as usize,
            global_batch,
        })
    }
}

pub(super) fn positive(name: &str, value: i64) -> Result<usize> {
    ensure!(value >= 1, InvalidArgument, "{name} is {value}, but must be at least 1");
    Ok(value as usize)
}
