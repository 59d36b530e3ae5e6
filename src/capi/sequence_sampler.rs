//! The sequence sampler, whose slots each play a scene in order. Shims over `SequenceSampler`.

use std::ffi::c_char;

use super::array::{self, rowfeed_array};
use super::guard::guard;
use super::sampler::{ROWFEED_ORDER_DEFAULT, order_code, sampler_options};
use super::status::rowfeed_status;
use super::{handle, ptr, sized};
use crate::sampler::{SamplerOptions, SequenceOptions, SequenceSampler};

/// An endless run of batches in which each position plays pieces of recorded scenes, frame by
/// frame. It communicates nothing.
pub struct rowfeed_sequence_sampler(pub(super) SequenceSampler);

/// Options of rowfeed_sequence_sampler_new. All but the rank must be the same on every rank.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_sequence_sampler_options {
    /// Set by rowfeed_sequence_sampler_options_init.
    pub struct_size: usize,
    /// Samples in one rank's batch. Default 1.
    pub batch_size: i64,
    /// The number of ranks. Default 1.
    pub world_size: i64,
    /// The rank whose samples to give. Default 0.
    pub rank: i64,
    /// The reference order uses only its low 32 bits. Default 0.
    pub seed: u64,
    /// Into how many pieces a group is cut after warm-up, if it has that many frames. Default 2.
    pub pieces: i64,
    /// The same during warm-up. Default 11.
    pub warmup_pieces: i64,
    /// The steps that warm-up lasts. Default 4000.
    pub warmup_steps: i64,
    /// A ROWFEED_ORDER_. Default ROWFEED_ORDER_DEFAULT.
    pub order: i64,
    /// If not 0, and there are fewer groups than batch_size * world_size, the longest are split into
    /// runs of consecutive frames until there are enough. Default 0.
    pub split_groups: i64,
    /// The reference order draws its cuts from seed + cut_seed_offset + rank. This may differ between
    /// ranks, as it does when StreamPETR's ranks are given different seeds. If it is not 0,
    /// ROWFEED_ORDER_DEFAULT is the reference order. Default 0.
    pub cut_seed_offset: u64,
}

// SAFETY: `repr(C)`, and all fields are 8-byte integers.
unsafe impl sized::Versioned for rowfeed_sequence_sampler_options {}

impl sized::Options for rowfeed_sequence_sampler_options {
    const DEFAULT: Self = Self {
        struct_size: size_of::<Self>(),
        batch_size: 1,
        world_size: 1,
        rank: 0,
        seed: 0,
        pieces: 2,
        warmup_pieces: 11,
        warmup_steps: 4000,
        order: ROWFEED_ORDER_DEFAULT,
        split_groups: 0,
        cut_seed_offset: 0,
    };
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sequence_sampler_options_init(
    options: *mut rowfeed_sequence_sampler_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Makes a sampler. `flags[i]`, of any integer dtype, is the group (the scene) of sample i. There
/// are at least batch_size * world_size groups, unless split_groups is set. For the reference order
/// they are numbered from 0 without gaps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sequence_sampler_new(
    flags: *const rowfeed_array,
    options: *const rowfeed_sequence_sampler_options,
    sampler: *mut *mut rowfeed_sequence_sampler,
) -> rowfeed_status {
    handle::new(sampler, "sampler", || {
        let options = sized::read(options)?;
        let shared = SamplerOptions::new(options.batch_size, options.world_size, options.rank)?;
        let shared = sampler_options(shared, options.order, options.seed)?;
        let own = SequenceOptions {
            pieces: options.pieces,
            warmup_pieces: options.warmup_pieces,
            warmup_steps: options.warmup_steps,
            split_groups: options.split_groups != 0,
            cut_seed_offset: options.cut_seed_offset,
        };
        SequenceSampler::new(array::input(flags, "flags")?, own, shared)
            .map(rowfeed_sequence_sampler)
    })
}

/// Frees a sequence sampler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sequence_sampler_free(sampler: *mut rowfeed_sequence_sampler) {
    handle::free(sampler);
}

/// The options that the sampler was made with, and as their order the one in force. Set
/// `options->struct_size` first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sequence_sampler_get_options(
    sampler: *const rowfeed_sequence_sampler,
    options: *mut rowfeed_sequence_sampler_options,
) -> rowfeed_status {
    guard(|| {
        let sampler = &handle::get(sampler, "sampler")?.0;
        let shared = sampler.options();
        let cuts = sampler.cuts();
        let value = rowfeed_sequence_sampler_options {
            struct_size: 0,
            batch_size: shared.layout.batch_size as i64,
            world_size: shared.layout.world_size as i64,
            rank: shared.layout.rank as i64,
            seed: shared.seed,
            pieces: cuts.pieces as i64,
            warmup_pieces: cuts.warmup_pieces as i64,
            warmup_steps: cuts.warmup_steps as i64,
            order: order_code(sampler.order()),
            split_groups: sampler.splits_groups().into(),
            cut_seed_offset: cuts.seed_offset,
        };
        sized::write(options, "options", value)
    })
}

/// Writes this rank's next batch to `indices`, int64 of shape `[batch_size]`, or its next n batches
/// if the shape is `[n, batch_size]`. A call that fails takes no step.
///
/// `starts` is NULL, or bool of the same shape. It marks the frames that start a piece, at which a
/// temporal model resets its memory.
///
/// Calls from several threads take turns. A forked child goes on from its parent's step, on its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sequence_sampler_next(
    sampler: *const rowfeed_sequence_sampler,
    indices: *const rowfeed_array,
    starts: *const rowfeed_array,
) -> rowfeed_status {
    guard(|| {
        let indices = array::output(indices, "indices")?;
        let starts = array::optional_output(starts, "starts")?;
        handle::get(sampler, "sampler")?.0.next(indices, starts)
    })
}

/// The step of the next batch: the number given so far, unless the sampler has been moved.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sequence_sampler_get_step(
    sampler: *const rowfeed_sequence_sampler,
    step: *mut i64,
) -> rowfeed_status {
    guard(|| ptr::put(step, "step", handle::get(sampler, "sampler")?.0.step() as i64))
}

/// Makes the next batch that of `step`, counted from 0, whether it is ahead or behind. The call that
/// takes that batch first replays the steps up to it, and can be interrupted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sequence_sampler_seek(
    sampler: *const rowfeed_sequence_sampler,
    step: i64,
) -> rowfeed_status {
    guard(|| handle::get(sampler, "sampler")?.0.seek(step))
}

/// The state of a job that has used `step` batches: a versioned JSON object of a few hundred bytes,
/// without a NUL. Sets `*size`, and fills `state` unless it is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sequence_sampler_save(
    sampler: *const rowfeed_sequence_sampler,
    step: i64,
    state: *mut c_char,
    capacity: usize,
    size: *mut usize,
) -> rowfeed_status {
    guard(|| {
        let text = handle::get(sampler, "sampler")?.0.save(step)?;
        ptr::put_list(text.as_bytes(), state.cast(), capacity, (size, "size"))
    })
}

/// Seeks to the step of a saved state. Fails, naming the difference, unless this sampler gives the
/// order that the state is of. With ROWFEED_ORDER_DEFAULT, later calls give the state's order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sequence_sampler_restore(
    sampler: *const rowfeed_sequence_sampler,
    state: *const c_char,
    size: usize,
) -> rowfeed_status {
    guard(|| handle::get(sampler, "sampler")?.0.restore(ptr::list(state.cast(), size, "state")?))
}
