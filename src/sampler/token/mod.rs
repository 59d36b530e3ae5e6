//! The token sampler: batches of similar length whose padded size stays within a budget.
//!
//! An epoch is a [`GlobalStream`] of batches, which the ranks take in turn. `plan` fixes each
//! batch's size, and the pool of samples that it is cut from. Each epoch shuffles the pools and the
//! batches anew. A pool's shuffle takes no memory, so a rank works out only its own batches.

mod plan;

use std::sync::Arc;

use self::plan::{BatchPlan, PlannedBatch};
use super::epoch_order::{EpochOrder, EpochSlice, SamplerKind, SamplerShape, TokenOptions};
use super::epochs::Sampler;
use super::groups::{InputFingerprint, Negatives};
use super::latest::Latest;
use super::options::{SamplerOptions, positive};
use super::place::Place;
use super::shuffle::shuffle_positions;
use super::sorted::SortedSamples;
use super::state::OrderSettings;
use super::stream::{GlobalStream, ITEMS_PER_TASK};
use crate::array::Array;
use crate::error::{Result, ensure, error};
use crate::host::{interrupt, memory, parallel};
use crate::random::{KeyedRng, Purpose};

struct TokenOrder {
    stream: GlobalStream,
    samples: SortedSamples,
    plan: BatchPlan,
    seed: u64,
    latest: Latest<ShuffledBundles>,
}

struct ShuffledBundles {
    epoch: u64,
    bundles: Vec<usize>,
}

impl Sampler {
    /// A sampler whose batches have samples of similar length, and as many as fit: their count
    /// times the longest is at most `max_tokens`.
    ///
    /// The `batch_size` of `options` must be 1, since a rank takes one batch at each step.
    pub fn token<'a>(
        lengths: impl Into<Array<'a>>,
        max_tokens: i64,
        own: TokenOptions,
        options: SamplerOptions,
    ) -> Result<Self> {
        options.ensure_elastic("token")?;
        ensure!(
            options.batch_size() == 1,
            InvalidArgument,
            "batch_size is {}, but must be 1 for a token sampler; set max_batch_size instead",
            options.batch_size()
        );
        let lengths = &lengths.into().named("lengths");
        let kind = SamplerKind::Token { max_tokens, max_batch_size: own.max_batch_size };
        let max_tokens = positive("max_tokens", max_tokens)? as u64;
        let max_size = positive("max_batch_size", own.max_batch_size.unwrap_or(i64::MAX))?;
        let samples = SortedSamples::new(lengths, Negatives::Refused("a length is from 0"))?;
        if let Some((sample, length)) = samples.first_from(max_tokens + 1) {
            return Err(error!(
                InvalidArgument,
                "lengths[{sample}] is {length}, but max_tokens is {max_tokens}; shorten the \
                 sample, or raise max_tokens to the longest length, {}",
                samples.key_at(samples.len() - 1)
            ));
        }
        let plan = BatchPlan::new(&samples, max_tokens, max_size)?;
        let stream = GlobalStream::new(plan.batches.len(), options.layout)?;
        let input =
            InputFingerprint { samples: samples.len(), fingerprint: samples.fingerprint()? };
        let settings = OrderSettings::of_stream("token", options, "lengths", input)
            .with_field("max_tokens", max_tokens)
            .with_field("max_batch_size", own.max_batch_size.unwrap_or(0));
        let largest_batch = plan.batches.iter().map(|batch| batch.size).max().unwrap_or(0);
        let shape = SamplerShape { kind, samples: samples.len(), largest_batch };
        let order = TokenOrder { stream, samples, plan, seed: options.seed, latest: Latest::new() };
        Ok(Self::new(Box::new(order), shape, settings))
    }
}

impl TokenOrder {
    fn bundles(&self, epoch: u64) -> Result<Arc<ShuffledBundles>> {
        let rng = KeyedRng::new(self.seed, Purpose::Bundles).branch(epoch as usize);
        self.latest.get(
            |shuffled| shuffled.epoch == epoch,
            || Ok(ShuffledBundles { epoch, bundles: self.plan.shuffled_bundles(rng)? }),
        )
    }

    /// This rank's batches from `skipped` after `place` to the end of the epoch, each with whether
    /// it is padding.
    fn batches(
        &self,
        shuffled: Arc<ShuffledBundles>,
        place: Place,
        skipped: usize,
    ) -> impl Iterator<Item = (PlannedBatch, bool)> {
        let left = self.steps() - place.step as usize - skipped;
        self.stream.items(place, skipped).take(left).map(move |(number, is_padding)| {
            (self.plan.batch(&shuffled.bundles, number), is_padding)
        })
    }

    /// Cuts `indices` between batches. Each part comes with the number of batches before it.
    fn tasks(
        batches: impl Iterator<Item = (PlannedBatch, bool)>,
        mut indices: &mut [i64],
    ) -> Result<Vec<(usize, &mut [i64])>> {
        let mut tasks = memory::with_capacity(indices.len() / ITEMS_PER_TASK + 1, "the batches")?;
        let mut first = 0;
        let mut len = 0;
        for (number, (batch, _)) in batches.enumerate() {
            if indices.is_empty() {
                break;
            }
            interrupt::check_at(number + 1)?;
            len = indices.len().min(len + batch.size);
            if len >= ITEMS_PER_TASK || len == indices.len() {
                tasks.push((first, indices.split_off_mut(..len).expect("it is that long")));
                first = number + 1;
                len = 0;
            }
        }
        Ok(tasks)
    }
}

impl EpochOrder for TokenOrder {
    fn steps(&self) -> usize {
        self.stream.steps()
    }

    fn stream(&self) -> Option<GlobalStream> {
        Some(self.stream)
    }

    fn batch_sizes(&self, place: Place) -> Result<Option<Box<dyn Iterator<Item = usize> + '_>>> {
        let batches = self.batches(self.bundles(place.epoch)?, place, 0);
        Ok(Some(Box::new(batches.map(|(batch, _)| batch.size))))
    }

    fn write(&self, part: EpochSlice) -> Result<()> {
        let EpochSlice { place, indices, mut padding, .. } = part;
        let shuffled = self.bundles(place.epoch)?;
        let batches = |skipped| self.batches(shuffled.clone(), place, skipped);
        for (batch, is_padding) in batches(0) {
            let Some(marks) = take_front(&mut padding, batch.size) else { break };
            marks.fill(is_padding.into());
        }
        let pools = KeyedRng::new(self.seed, Purpose::Pools).branch(place.epoch as usize);
        parallel::for_each(Self::tasks(batches(0), indices)?.into_iter(), |(skipped, places)| {
            let mut rest = &mut *places;
            for (batch, _) in batches(skipped) {
                let Some(out) = take_front(&mut rest, batch.size) else { break };
                let pool = &self.plan.pools[batch.pool];
                out.iter_mut().zip(batch.first as i64..).for_each(|(out, place)| *out = place);
                shuffle_positions(pools.branch(batch.pool), pool.len(), out);
                out.iter_mut().for_each(|place| *place += pool.start as i64);
            }
            self.samples.look_up(places);
            Ok(())
        })
    }
}

/// Splits off up to `most` items, unless there are none.
fn take_front<'a, T>(items: &mut &'a mut [T], most: usize) -> Option<&'a mut [T]> {
    items.split_off_mut(..most.min(items.len())).filter(|front| !front.is_empty())
}
