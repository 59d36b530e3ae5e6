//! The group sampler, whose batches are each of one group. How to make one, and the calls that
//! count its places in samples.

use std::ffi::c_char;

use super::array::{self, rowfeed_array};
use super::guard::guard;
use super::sampler::{ROWFEED_ORDER_DEFAULT, rowfeed_group_sampler, sampler_options};
use super::status::rowfeed_status;
use super::{handle, ptr, sized};
use crate::error::Result;
use crate::sampler::{GroupOptions, Sampler, SamplerOptions};

/// Options of rowfeed_group_sampler_new. All but the rank must be the same on every rank.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_group_sampler_options {
    /// Set by rowfeed_group_sampler_options_init.
    pub struct_size: usize,
    /// Samples in one rank's batch. Default 1.
    pub batch_size: i64,
    /// The number of ranks. Default 1.
    pub world_size: i64,
    /// The rank whose samples to give. Default 0.
    pub rank: i64,
    /// The reference order uses the low 32 bits of seed + epoch. Default 0.
    pub seed: u64,
    /// A ROWFEED_ORDER_. Default ROWFEED_ORDER_DEFAULT.
    pub order: i64,
    /// If 0, every epoch has the groups and their samples in ascending order. Only for the elastic
    /// order. Default 1.
    pub shuffle: i64,
    /// If not 0, each group is cut down to whole global batches instead of being padded. Only for the
    /// elastic order. Default 0.
    pub drop_last: i64,
}

// SAFETY: `repr(C)`, and all fields are 8-byte integers.
unsafe impl sized::Versioned for rowfeed_group_sampler_options {}

impl sized::Options for rowfeed_group_sampler_options {
    const DEFAULT: Self = Self {
        struct_size: size_of::<Self>(),
        batch_size: 1,
        world_size: 1,
        rank: 0,
        seed: 0,
        order: ROWFEED_ORDER_DEFAULT,
        shuffle: 1,
        drop_last: 0,
    };
}

impl rowfeed_group_sampler_options {
    fn group_options(self) -> GroupOptions {
        GroupOptions { shuffle: self.shuffle != 0, drop_last: self.drop_last != 0 }
    }

    fn sampler_options(self) -> Result<SamplerOptions> {
        sampler_options(
            SamplerOptions::new(self.batch_size, self.world_size, self.rank)?,
            self.order,
            self.seed,
        )
    }
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_group_sampler_options_init(
    options: *mut rowfeed_group_sampler_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Makes a sampler whose batches each come from one group. `flags[i]` is the group of sample i: a
/// bool, or a non-negative integer of any dtype and size. There must be at least one sample.
///
/// All rowfeed_sampler_ functions take it. The rowfeed_group_sampler_ ones take no other kind.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_group_sampler_new(
    flags: *const rowfeed_array,
    options: *const rowfeed_group_sampler_options,
    sampler: *mut *mut rowfeed_group_sampler,
) -> rowfeed_status {
    handle::new(sampler, "sampler", || {
        let options = sized::read(options)?;
        let shared = options.sampler_options()?;
        Sampler::group(&array::input(flags, "flags")?, options.group_options(), shared)
            .map(Into::into)
    })
}

/// Makes the sampler that `samples` equal flags would give, in constant memory. Its order is
/// always the elastic one, so ROWFEED_ORDER_REFERENCE is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_group_sampler_new_count(
    samples: i64,
    options: *const rowfeed_group_sampler_options,
    sampler: *mut *mut rowfeed_group_sampler,
) -> rowfeed_status {
    handle::new(sampler, "sampler", || {
        let options = sized::read(options)?;
        Sampler::group_of_count(samples, options.group_options(), options.sampler_options()?)
            .map(Into::into)
    })
}

/// Frees a group sampler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_group_sampler_free(sampler: *mut rowfeed_group_sampler) {
    handle::free(sampler);
}

/// The samples that a rank gets in an epoch, padding included. It is a multiple of batch_size, and
/// the same for all ranks and epochs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_group_sampler_get_length(
    sampler: *const rowfeed_group_sampler,
    length: *mut i64,
) -> rowfeed_status {
    guard(|| {
        let positions = handle::get(sampler, "sampler")?.0.positions()?;
        ptr::put(length, "length", positions.length() as i64)
    })
}

/// Writes this rank's part of an epoch. Each output has the shape `[length]`, and may be NULL.
///
/// `indices` (int64) gets the samples, batch after batch. `padding` (bool) marks the repeats that
/// fill each group up to whole global batches: over all ranks, every sample is unmarked once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_group_sampler_epoch(
    sampler: *const rowfeed_group_sampler,
    epoch: u64,
    indices: *const rowfeed_array,
    padding: *const rowfeed_array,
) -> rowfeed_status {
    guard(|| {
        let sampler = &handle::get(sampler, "sampler")?.0;
        let indices = array::optional_output(indices, "indices")?;
        let padding = array::optional_output(padding, "padding")?;
        sampler.positions()?.epoch(epoch, indices, padding)
    })
}

/// Writes n elements of what rowfeed_group_sampler_epoch would, from `position` on. Each output has
/// the shape `[n]`, and may be NULL. Step s starts at position s * batch_size.
///
/// In the elastic order, time and memory follow n. The reference order shuffles the whole epoch for
/// each call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_group_sampler_slice(
    sampler: *const rowfeed_group_sampler,
    epoch: u64,
    position: i64,
    indices: *const rowfeed_array,
    padding: *const rowfeed_array,
) -> rowfeed_status {
    guard(|| {
        let indices = array::optional_output(indices, "indices")?;
        let padding = array::optional_output(padding, "padding")?;
        let sampler = &handle::get(sampler, "sampler")?.0;
        sampler.slice(sampler.positions()?.place(epoch, position)?, indices, padding)
    })
}

/// The state of a job that has used `position` of this rank's samples in `epoch`: a versioned JSON
/// object of a few hundred bytes, without a NUL. Sets `*size`, and fills `state` unless it is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_group_sampler_save(
    sampler: *const rowfeed_group_sampler,
    epoch: u64,
    position: i64,
    state: *mut c_char,
    capacity: usize,
    size: *mut usize,
) -> rowfeed_status {
    guard(|| {
        let sampler = &handle::get(sampler, "sampler")?.0;
        let text = sampler.save(sampler.positions()?.place(epoch, position)?)?;
        ptr::put_list(text.as_bytes(), state.cast(), capacity, (size, "size"))
    })
}

/// As rowfeed_sampler_restore. It gives the epoch, and this rank's position in it, at which a saved
/// job goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_group_sampler_restore(
    sampler: *const rowfeed_group_sampler,
    state: *const c_char,
    size: usize,
    epoch: *mut u64,
    position: *mut i64,
) -> rowfeed_status {
    guard(|| {
        let state = ptr::list(state.cast(), size, "state")?;
        let sampler = &handle::get(sampler, "sampler")?.0;
        let positions = sampler.positions()?;
        let place = sampler.restore(state)?;
        ptr::put(epoch, "epoch", place.epoch)?;
        ptr::put(position, "position", positions.position(place))
    })
}
