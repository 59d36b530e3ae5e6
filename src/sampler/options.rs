//! The options that all samplers have, and their checks: how a global batch is divided among the
//! ranks, which order to give, and the seed.

use crate::error::{Result, ensure, error};

/// Which order a group sampler or a sequence sampler gives.
///
/// ```
/// use rowfeed::{GroupOptions, Order, Sampler, SamplerOptions};
///
/// let mut options = SamplerOptions::new(2, 1, 0)?;
/// options.order = Some(Order::Reference);
/// let sampler = Sampler::group(&[0, 0, 1, 1], GroupOptions::default(), options)?;
/// assert_eq!(sampler.order(), Order::Reference);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// MMDetection's or StreamPETR's order, index for index.
    Reference,
    /// The same global batches on any number of ranks, so a job can resume on another number.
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

/// The options that all samplers have. All but the rank must be the same on every rank.
///
/// ```
/// use rowfeed::SamplerOptions;
///
/// let mut options = SamplerOptions::new(32, 8, 3)?;
/// options.seed = 7;
/// assert_eq!(options.world_size(), 8);
/// assert!(SamplerOptions::new(32, 8, 8).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SamplerOptions {
    pub(crate) layout: BatchLayout,
    /// `None` is the elastic order, or that of the last state restored.
    pub order: Option<Order>,
    /// Decides the order, together with the epoch.
    pub seed: u64,
}

impl SamplerOptions {
    /// The options of rank `rank` of `world_size`, each of which takes `batch_size` samples at a
    /// step. The seed is 0.
    pub fn new(batch_size: i64, world_size: i64, rank: i64) -> Result<Self> {
        Ok(Self { layout: BatchLayout::new(batch_size, world_size, rank)?, order: None, seed: 0 })
    }

    /// The samples in one rank's batch.
    pub fn batch_size(&self) -> usize {
        self.layout.batch_size
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.layout.world_size
    }

    /// The rank whose samples are given.
    pub fn rank(&self) -> usize {
        self.layout.rank
    }

    /// For a kind of sampler that has only the elastic order.
    pub(super) fn ensure_elastic(&self, kind: &str) -> Result<()> {
        ensure!(
            self.order != Some(Order::Reference),
            InvalidArgument,
            "order is the reference order, but a {kind} sampler has only the elastic order"
        );
        Ok(())
    }
}

/// How a global batch is divided among the ranks, and which of them this is.
#[derive(Clone, Copy, Debug)]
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
