//! The group sampler, whose batches are each of one group. Shims over `GroupSampler`.

use std::ffi::c_char;
use std::sync::Arc;

use super::array::{self, rowfeed_array};
use super::guard::guard;
use super::status::rowfeed_status;
use super::{handle, ptr, sized};
use crate::error::{Result, error};
use crate::sampler::{BatchLayout, GroupSampler, Order, SamplerOptions};

/// The order of the tool that a sampler replaces, index for index: MMDetection's
/// DistributedGroupSampler, or StreamPETR's InfiniteGroupEachSampleInBatchSampler.
pub const ROWFEED_ORDER_REFERENCE: i64 = 0;
/// An order whose global batches do not depend on how they are split over ranks. Its state restores
/// on any rank of any world with the same batch_size * world_size.
pub const ROWFEED_ORDER_ELASTIC: i64 = 1;
/// The elastic order, until a state of the reference order is restored: the sampler then goes on in
/// the order of that state.
pub const ROWFEED_ORDER_DEFAULT: i64 = 2;

pub(super) fn sampler_options(
    layout: BatchLayout,
    order: i64,
    seed: u64,
) -> Result<SamplerOptions> {
    let order = match order {
        ROWFEED_ORDER_REFERENCE => Some(Order::Reference),
        ROWFEED_ORDER_ELASTIC => Some(Order::Elastic),
        ROWFEED_ORDER_DEFAULT => None,
        _ => return Err(error!(InvalidArgument, "order is {order}, but must be a ROWFEED_ORDER_")),
    };
    Ok(SamplerOptions { layout, order, seed })
}

/// Deals shuffled epochs to ranks, so that each batch comes from one group. It communicates
/// nothing, and keeps no place: the epoch and the position in it are the caller's.
pub struct rowfeed_group_sampler(pub(super) Arc<GroupSampler>);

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
    };
}

impl rowfeed_group_sampler_options {
    fn sampler_options(self) -> Result<SamplerOptions> {
        sampler_options(
            BatchLayout::new(self.batch_size, self.world_size, self.rank)?,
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

/// Makes a sampler. `flags[i]` is the group of sample i: a bool, or a non-negative integer of any
/// dtype and size. There must be at least one sample.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_group_sampler_new(
    flags: *const rowfeed_array,
    options: *const rowfeed_group_sampler_options,
    sampler: *mut *mut rowfeed_group_sampler,
) -> rowfeed_status {
    handle::new(sampler, "sampler", || {
        let sampler_options = sized::read(options)?.sampler_options()?;
        GroupSampler::new(&array::input(flags, "flags")?, sampler_options)
            .map(|sampler| rowfeed_group_sampler(Arc::new(sampler)))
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
        GroupSampler::new_count(samples, sized::read(options)?.sampler_options()?)
            .map(|sampler| rowfeed_group_sampler(Arc::new(sampler)))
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
    guard(|| ptr::put(length, "length", handle::get(sampler, "sampler")?.0.length() as i64))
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
        sampler.epoch(epoch, indices, padding)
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
        handle::get(sampler, "sampler")?.0.slice(epoch, position, indices, padding)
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
        let text = handle::get(sampler, "sampler")?.0.save(epoch, position)?;
        ptr::put_list(text.as_bytes(), state.cast(), capacity, (size, "size"))
    })
}

/// Gives the epoch, and this rank's position in it, at which a saved job goes on. Fails, naming the
/// difference, unless this sampler gives the order that the state is of. With ROWFEED_ORDER_DEFAULT,
/// later calls give the state's order.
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
        let (saved_epoch, saved_position) = handle::get(sampler, "sampler")?.0.restore(state)?;
        ptr::put(epoch, "epoch", saved_epoch)?;
        ptr::put(position, "position", saved_position)
    })
}
