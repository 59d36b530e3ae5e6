//! The sequence sampler. Each position in the batch, a *slot*, plays pieces of recorded scenes
//! frame by frame, without end. A scene is a group, and its frames are the group's samples.
//!
//! The number of steps taken is the sampler's whole state. A [`Player`] only caches where those
//! steps lead. After a failure, after a seek backwards and in a forked child, the next call starts
//! a new player and replays the steps.
//!
//! - `cuts`: how a scene is cut into pieces.
//! - `player`: what each order implements, and what it reads.
//! - `elastic` plays the elastic order, in which `schedule` gives each slot its scene.
//! - `reference` plays the reference order, in which slots take pieces from `piece_queues`.
//! - `calendar_queue`: tells both which slots need something new at a step.
//! - `allocate`: their allocations, which may fail.

mod allocate;
mod calendar_queue;
mod cuts;
mod elastic;
mod piece_queues;
mod player;
mod reference;
mod schedule;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

pub(crate) use self::cuts::Cuts;
use self::cuts::step_count;
use self::player::{Player, SequenceInput};
use super::groups::SampleGroups;
use super::options::{BatchLayout, Order, SamplerOptions};
use super::state::OrderSettings;
use crate::array::{Array, ArrayMut};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::host::fork::ProcessLocal;
use crate::host::interrupt;

/// Frames of all ranks played between two looks for an interrupt.
const INTERRUPT_INTERVAL: usize = 1 << 18;

/// The options that only a [`SequenceSampler`] has.
///
/// ```
/// use rowfeed::{SamplerOptions, SequenceOptions, SequenceSampler};
///
/// // One scene is too few for a batch of two, unless it is split.
/// let mut own = SequenceOptions::default();
/// let options = SamplerOptions::new(2, 1, 0)?;
/// assert!(SequenceSampler::new(&[0; 40], own, options).is_err());
/// own.split_groups = true;
/// SequenceSampler::new(&[0; 40], own, options)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SequenceOptions {
    /// Into how many pieces a scene is cut after warm-up, if it has that many frames. The default
    /// is 2.
    pub pieces: i64,
    /// The same during warm-up. The default is 11.
    pub warmup_pieces: i64,
    /// The steps that warm-up lasts. The default is 4,000.
    pub warmup_steps: i64,
    /// Whether the longest scenes are split, if there are fewer than a global batch has samples.
    pub split_groups: bool,
    /// The reference order draws its cuts from `seed + cut_seed_offset + rank`.
    pub cut_seed_offset: u64,
}

impl Default for SequenceOptions {
    fn default() -> Self {
        Self {
            pieces: 2,
            warmup_pieces: 11,
            warmup_steps: 4000,
            split_groups: false,
            cut_seed_offset: 0,
        }
    }
}

/// An endless run of batches in which each position plays pieces of recorded scenes, frame by
/// frame. It feeds models that carry a state from one step to the next.
///
/// ```
/// use rowfeed::{SamplerOptions, SequenceOptions, SequenceSampler};
///
/// let mut whole_scenes = SequenceOptions::default();
/// whole_scenes.pieces = 1;
/// whole_scenes.warmup_steps = 0;
/// let scenes = [0, 0, 0, 1, 1, 1];
/// let sampler = SequenceSampler::new(&scenes, whole_scenes, SamplerOptions::new(1, 1, 0)?)?;
///
/// let mut first = [0i64];
/// let mut second = [0i64];
/// sampler.next(&mut first, None)?;
/// sampler.next(&mut second, None)?;
/// assert_eq!(second[0], first[0] + 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct SequenceSampler {
    input: Arc<SequenceInput>,
    settings: OrderSettings,
    split_groups: bool,
    /// Written only under the player's lock.
    steps: AtomicU64,
    player: ProcessLocal<Mutex<Option<Box<dyn Player>>>>,
}

impl SequenceSampler {
    /// A sampler of scenes. `flags[i]` is the scene of frame `i`.
    pub fn new<'a>(
        flags: impl Into<Array<'a>>,
        own: SequenceOptions,
        options: SamplerOptions,
    ) -> Result<Self> {
        let cuts = Cuts::new(own.pieces, own.warmup_pieces, own.warmup_steps, own.cut_seed_offset)?;
        Self::with_cuts(&flags.into().named("flags"), options, cuts, own.split_groups)
    }

    pub(crate) fn with_cuts(
        flags: &Array,
        options: SamplerOptions,
        cuts: Cuts,
        split_groups: bool,
    ) -> Result<Self> {
        // Only the reference order has a seed of its own for the cuts.
        let implied = (cuts.seed_offset != 0).then_some(Order::Reference);
        let options = SamplerOptions { order: options.order.or(implied), ..options };
        let is_reference = options.order == Some(Order::Reference);
        let mut groups = SampleGroups::new(flags)?;
        let unused = groups.first_unused_flag();
        let largest = groups.flags[groups.count() - 1];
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
        let settings = OrderSettings::new("sequence", options, groups.fingerprint()?)
            .with_field("pieces", cuts.pieces)
            .with_field("warmup_pieces", cuts.warmup_pieces)
            .with_field("warmup_steps", cuts.warmup_steps)
            .with_field("cut_seed_offset", cuts.seed_offset);
        let BatchLayout { batch_size, world_size, global_batch, .. } = options.layout;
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
        let steps = AtomicU64::new(0);
        let player = ProcessLocal::new();
        let input = Arc::new(SequenceInput { groups, options, cuts });
        Ok(Self { input, settings, split_groups, steps, player })
    }

    /// A sampler with the same order and step, which then moves on its own.
    pub(crate) fn copy(&self) -> Self {
        Self {
            input: self.input.clone(),
            settings: self.settings.copy(),
            split_groups: self.split_groups,
            steps: AtomicU64::new(self.step()),
            player: ProcessLocal::new(),
        }
    }

    pub(crate) fn batch_size(&self) -> usize {
        self.input.options.layout.batch_size
    }

    /// The options that the sampler was made with.
    pub fn options(&self) -> SamplerOptions {
        self.input.options
    }

    /// The order in force, which a restore may change.
    pub fn order(&self) -> Order {
        self.settings.order()
    }

    pub(crate) fn cuts(&self) -> Cuts {
        self.input.cuts
    }

    pub(crate) fn splits_groups(&self) -> bool {
        self.split_groups
    }

    /// The number of steps taken so far.
    pub fn step(&self) -> u64 {
        self.steps.load(Ordering::Relaxed)
    }

    /// Makes `step` the next step. The steps before it are replayed by the next call for a batch,
    /// so seeking only to save costs nothing.
    pub fn seek(&self, step: i64) -> Result<()> {
        let step = step_count("step", step)?;
        let _turn = self.player.lock();
        self.steps.store(step, Ordering::Relaxed);
        Ok(())
    }

    /// The state of a job that goes on at `step`, as a few hundred bytes of JSON.
    pub fn save(&self, step: i64) -> Result<String> {
        Ok(self.settings.save(&[("step", step_count("step", step)?)]))
    }

    /// Moves to the step of a state that [`save`](Self::save) gave.
    pub fn restore(&self, state: &[u8]) -> Result<()> {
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

    /// Takes one step for each batch of `indices`, which has one axis for a single batch and two
    /// for several. `starts`, of [`DType::Bool`], says which frames start a piece. After a failure
    /// no step has been taken.
    pub fn next<'a>(
        &self,
        indices: impl Into<ArrayMut<'a>>,
        starts: Option<ArrayMut>,
    ) -> Result<()> {
        let indices = indices.into().named("indices");
        let BatchLayout { batch_size, global_batch, .. } = self.input.options.layout;
        let shape = match *indices.shape() {
            [steps, _] => &[steps, batch_size][..],
            _ => &[batch_size],
        };
        let indices = indices.into_slice::<i64>(shape)?;
        let starts = starts.map(|out| out.into_bytes(DType::Bool, shape)).transpose()?;
        let starts = starts.unwrap_or_default();
        let interval = INTERRUPT_INTERVAL.div_ceil(global_batch);
        let mut may_pause = true;
        'attempt: loop {
            let mut cache = self.player.lock();
            let usable = cache.take().filter(|player| player.steps() <= self.step());
            let mut player = match usable {
                Some(player) => player,
                None => self.new_player()?,
            };
            let behind = self.step() - player.steps();
            if behind > 0 {
                player.skip(&self.input, behind.min(interval as u64))?;
                *cache = Some(player);
                drop(cache);
                interrupt::check()?;
                continue;
            }
            let place = (self.step(), self.settings.order());
            let mut starts = starts.chunks_exact_mut(batch_size);
            for (taken, batch) in indices.chunks_exact_mut(batch_size).enumerate() {
                if may_pause && taken > 0 && taken % interval == 0 {
                    drop(cache);
                    interrupt::check()?;
                    cache = self.player.lock();
                    // Another thread has taken a turn. Next time this call keeps the lock, to end.
                    if place != (self.step(), self.settings.order()) {
                        may_pause = false;
                        continue 'attempt;
                    }
                }
                player.step(&self.input, batch, starts.next().unwrap_or_default())?;
            }
            self.steps.store(player.steps(), Ordering::Relaxed);
            *cache = Some(player);
            return Ok(());
        }
    }

    fn new_player(&self) -> Result<Box<dyn Player>> {
        Ok(match self.settings.order() {
            Order::Reference => Box::new(reference::ReferencePlayer::new(&self.input)?),
            Order::Elastic => Box::new(elastic::ElasticPlayer::new(&self.input)?),
        })
    }
}
