//! What each kind of sampler with epochs implements, and how it describes itself.

use super::options::Order;
use super::place::Place;
use super::stream::GlobalStream;
use crate::error::Result;

/// The part of an epoch that a call asks for. An output that is not wanted is empty, and otherwise
/// they have the same length.
pub(super) struct EpochSlice<'a> {
    pub(super) order: Order,
    pub(super) place: Place,
    pub(super) indices: &'a mut [i64],
    pub(super) padding: &'a mut [u8],
}

/// One rank's batches, as a pure function of the epoch. Places and lengths have been checked.
pub(super) trait EpochOrder: Send + Sync {
    /// The batches in an epoch. It is the same for all ranks and epochs, and at least 1.
    fn steps(&self) -> usize;

    /// The global stream, if the order is one whose states fit any world.
    fn stream(&self) -> Option<GlobalStream>;

    fn write(&self, part: EpochSlice) -> Result<()>;

    /// The sizes of the batches from `place` on, unless all have the layout's `batch_size`.
    fn batch_sizes(&self, _place: Place) -> Result<Option<Box<dyn Iterator<Item = usize> + '_>>> {
        Ok(None)
    }
}

/// A kind of sampler, with the options that only it has.
#[derive(Clone, Copy)]
pub(crate) enum SamplerKind {
    Group(GroupOptions),
    Weighted { replacement: bool },
    Mixture,
    Token { max_tokens: i64, max_batch_size: Option<i64> },
}

/// The options that only [`Sampler::group`](crate::Sampler::group) has.
///
/// ```
/// use rowfeed::{GroupOptions, Sampler, SamplerOptions};
///
/// let mut in_order = GroupOptions::default();
/// in_order.shuffle = false;
/// let sampler = Sampler::group_of_count(6, in_order, SamplerOptions::new(3, 1, 0)?)?;
/// assert_eq!(sampler.next()?.indices(), [0, 1, 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupOptions {
    /// Whether each epoch has an order of its own. The default is `true`.
    pub shuffle: bool,
    /// Each group is cut down to whole global batches, instead of being padded.
    pub drop_last: bool,
}

impl Default for GroupOptions {
    fn default() -> Self {
        Self { shuffle: true, drop_last: false }
    }
}

/// The options that only [`Sampler::token`](crate::Sampler::token) has.
///
/// ```
/// use rowfeed::{Sampler, SamplerOptions, TokenOptions};
///
/// let mut pairs = TokenOptions::default();
/// pairs.max_batch_size = Some(2);
/// let sampler = Sampler::token(&[5; 8], 100, pairs, SamplerOptions::new(1, 1, 0)?)?;
/// assert_eq!(sampler.steps(), 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct TokenOptions {
    /// The most samples in a batch, however short they are.
    pub max_batch_size: Option<i64>,
}

/// What a sampler reports about itself, beside its options.
#[derive(Clone, Copy)]
pub(crate) struct SamplerShape {
    pub(crate) kind: SamplerKind,
    /// In an epoch, over all ranks, without padding.
    pub(crate) samples: usize,
    /// The samples in the largest batch of one rank.
    pub(crate) largest_batch: usize,
}
