//! The sequence sampler: each place in the batch, a slot, plays pieces of recorded scenes frame by
//! frame, without end.
//!
//! The count of steps taken is the sampler's whole state. The [`Player`] is only a cache of where
//! those steps lead, so a forked child, which may have caught it halfway through a step, and a call
//! after a failure or a seek backwards all start a new one and replay.

mod elastic;
mod queues;
mod reference;
mod rota;
mod wheel;

use std::collections::TryReserveError;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::groups::Groups;
use super::share::{Deal, Order, Share, positive};
use super::state::Settings;
use crate::array::{Array, ArrayMut};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure, error};
use crate::host::fork::ProcessLocal;
use crate::host::{interrupt, memory};

/// Frames of all ranks played between two looks for an interrupt.
const STRETCH: usize = 1 << 18;

/// How groups are cut into pieces.
#[derive(Clone, Copy)]
pub(crate) struct Cuts {
    pieces: usize,
    warmup_pieces: usize,
    warmup_steps: u64,
    /// Added to the seed of the reference order's cut generator.
    seed_offset: u64,
}

impl Cuts {
    pub(crate) fn new(
        pieces: i64,
        warmup_pieces: i64,
        warmup_steps: i64,
        seed_offset: u64,
    ) -> Result<Self> {
        Ok(Self {
            pieces: positive("pieces", pieces)?,
            warmup_pieces: positive("warmup_pieces", warmup_pieces)?,
            warmup_steps: step_count("warmup_steps", warmup_steps)?,
            seed_offset,
        })
    }

    fn most(self) -> usize {
        self.at(0).max(self.pieces)
    }

    fn at(self, step: u64) -> usize {
        if step < self.warmup_steps { self.warmup_pieces } else { self.pieces }
    }
}

fn step_count(name: &str, value: i64) -> Result<u64> {
    value
        .try_into()
        .map_err(|_| error!(InvalidArgument, "{name} is {value}, but must be at least 0"))
}

/// One rank's slots after some steps.
trait Player: Send {
    fn steps(&self) -> u64;
    /// Takes steps whose frames nobody wants.
    fn skip(&mut self, sampler: &SequenceSampler, steps: u64) -> Result<()>;
    /// Writes each slot's next sample and, unless `starts` is empty, whether it starts a piece.
    fn step(
        &mut self,
        sampler: &SequenceSampler,
        batch: &mut [i64],
        starts: &mut [u8],
    ) -> Result<()>;
}

pub(crate) struct SequenceSampler {
    groups: Groups<usize>,
    deal: Deal,
    cuts: Cuts,
    settings: Settings,
    /// Written only under the player's lock.
    steps: AtomicU64,
    player: ProcessLocal<Mutex<Option<Box<dyn Player>>>>,
}

impl SequenceSampler {
    pub(crate) fn new(flags: &Array, deal: Deal, cuts: Cuts, split_groups: bool) -> Result<Self> {
        // Only the reference order has a seed of its own for the cuts.
        let implied = (cuts.seed_offset != 0).then_some(Order::Reference);
        let deal = Deal { order: deal.order.or(implied), ..deal };
        let is_reference = deal.order == Some(Order::Reference);
        let mut groups = Groups::new(flags)?;
        let (unused, largest) = (groups.first_unused_flag, groups.largest_flag);
        ensure!(
            unused > largest || !is_reference,
            InvalidArgument,
            "flags go up to {largest}, but no sample is in group {unused}; \
             number the groups from 0 without gaps, or use the elastic order"
        );
        ensure!(
            cuts.seed_offset == 0 || is_reference,
            InvalidArgument,
            "cut_seed_offset is {}, but the elastic order has one seed for all ranks",
            cuts.seed_offset
        );
        let settings = Settings::new("sequence", deal, groups.identity()?)
            .and("pieces", cuts.pieces)
            .and("warmup_pieces", cuts.warmup_pieces)
            .and("warmup_steps", cuts.warmup_steps)
            .and("cut_seed_offset", cuts.seed_offset);
        let Share { batch_size, world_size, global_batch, .. } = deal.share;
        let (what, count, or_else) = match split_groups {
            true => ("samples", groups.samples(), ""),
            false => ("groups", groups.count(), " or set split_groups"),
        };
        ensure!(
            count >= global_batch,
            InvalidArgument,
            "the number of {what} in flags is {count}, fewer than the global batch of \
             {global_batch} (batch_size {batch_size} times world_size {world_size}); \
             use a smaller batch{or_else}"
        );
        groups.split_into(global_batch)?;
        let (steps, player) = (AtomicU64::new(0), ProcessLocal::new());
        Ok(Self { groups, deal, cuts, settings, steps, player })
    }

    pub(crate) fn steps(&self) -> u64 {
        self.steps.load(Ordering::Relaxed)
    }

    /// The replay is left to the next batch, so that seeking only to save costs nothing.
    pub(crate) fn seek(&self, step: i64) -> Result<()> {
        let step = step_count("step", step)?;
        let _turn = self.player.lock();
        self.steps.store(step, Ordering::Relaxed);
        Ok(())
    }

    pub(crate) fn save(&self, step: i64) -> Result<String> {
        Ok(self.settings.save(&[("step", step_count("step", step)?)]))
    }

    pub(crate) fn restore(&self, state: &[u8]) -> Result<()> {
        let (state, order) = self.settings.restore(state)?;
        let step = state.number("step")?;
        ensure!(
            i64::try_from(step).is_ok(),
            BadFormat,
            "the state's step is {step}, which no sampler reaches"
        );
        let mut player = self.player.lock();
        if order != self.settings.order() {
            *player = None;
            self.settings.set_order(order);
        }
        self.steps.store(step, Ordering::Relaxed);
        Ok(())
    }

    /// Takes one step per batch of `indices`, which has one axis for a single batch and two for
    /// several. After a failure none has been taken.
    pub(crate) fn next(
        &self,
        indices: ArrayMut,
        starts: Option<ArrayMut>,
        shape: &[usize],
    ) -> Result<()> {
        let Share { batch_size, global_batch, .. } = self.deal.share;
        let shape = match *shape {
            [steps, _] => &[steps, batch_size][..],
            _ => &[batch_size],
        };
        let indices = indices.into_slice::<i64>(shape)?;
        let starts = starts.map(|out| out.into_bytes(DType::Bool, shape)).transpose()?;
        let starts = starts.unwrap_or_default();
        let stretch = STRETCH.div_ceil(global_batch);
        let mut may_pause = true;
        'attempt: loop {
            let mut cache = self.player.lock();
            let usable = cache.take().filter(|player| player.steps() <= self.steps());
            let mut player = usable.map_or_else(|| self.new_player(), Ok)?;
            let behind = self.steps() - player.steps();
            if behind > 0 {
                player.skip(self, behind.min(stretch as u64))?;
                *cache = Some(player);
                drop(cache);
                interrupt::check()?;
                continue;
            }
            let place = (self.steps(), self.settings.order());
            let mut starts = starts.chunks_exact_mut(batch_size);
            for (taken, batch) in indices.chunks_exact_mut(batch_size).enumerate() {
                if may_pause && taken > 0 && taken % stretch == 0 {
                    drop(cache);
                    interrupt::check()?;
                    cache = self.player.lock();
                    // Another thread has taken a turn. Next time this call keeps the lock, to end.
                    if place != (self.steps(), self.settings.order()) {
                        may_pause = false;
                        continue 'attempt;
                    }
                }
                player.step(self, batch, starts.next().unwrap_or_default())?;
            }
            self.steps.store(player.steps(), Ordering::Relaxed);
            *cache = Some(player);
            return Ok(());
        }
    }

    fn new_player(&self) -> Result<Box<dyn Player>> {
        Ok(match self.settings.order() {
            Order::Reference => Box::new(reference::Reference::new(self)?),
            Order::Elastic => Box::new(elastic::Elastic::new(self)?),
        })
    }
}

const PURPOSE: &str = "the sequence sampler's queues";

fn defaults<T: Default>(len: usize) -> Result<Vec<T>> {
    let mut items = memory::with_capacity(len, PURPOSE)?;
    items.resize_with(len, T::default);
    Ok(items)
}

fn no_memory(_: TryReserveError) -> Error {
    error!(OutOfMemory, "cannot allocate memory for {PURPOSE}")
}

/// The pieces of `frames` that start at `offsets`, the first of which is 0, in ascending order.
#[inline]
fn pieces(frames: Range<usize>, offsets: &mut [usize]) -> impl Iterator<Item = Range<usize>> {
    offsets[1..].sort_unstable();
    (0..offsets.len()).map(move |i| {
        let end = offsets.get(i + 1).map_or(frames.end, |next| frames.start + next);
        frames.start + offsets[i]..end
    })
}

fn count_up(room: &mut [usize]) -> &mut [usize] {
    room.iter_mut().enumerate().for_each(|(i, item)| *item = i);
    room
}
