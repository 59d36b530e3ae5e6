//! The one handle of all samplers that have epochs. Shims over `Sampler`.

use std::ffi::c_char;
use std::sync::Arc;

use super::array::{self, rowfeed_array};
use super::guard::guard;
use super::status::rowfeed_status;
use super::{handle, ptr, sized};
use crate::error::{Result, error};
use crate::sampler::{Order, Place, Sampler, SamplerKind, SamplerOptions};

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
    options: SamplerOptions,
    order: i64,
    seed: u64,
) -> Result<SamplerOptions> {
    let order = match order {
        ROWFEED_ORDER_REFERENCE => Some(Order::Reference),
        ROWFEED_ORDER_ELASTIC => Some(Order::Elastic),
        ROWFEED_ORDER_DEFAULT => None,
        _ => return Err(error!(InvalidArgument, "order is {order}, but must be a ROWFEED_ORDER_")),
    };
    Ok(SamplerOptions { order, seed, ..options })
}

pub(super) fn order_code(order: Order) -> i64 {
    match order {
        Order::Reference => ROWFEED_ORDER_REFERENCE,
        Order::Elastic => ROWFEED_ORDER_ELASTIC,
    }
}

/// From rowfeed_group_sampler_new or rowfeed_group_sampler_new_count.
pub const ROWFEED_SAMPLER_GROUP: i64 = 0;
/// From rowfeed_sampler_new_weighted.
pub const ROWFEED_SAMPLER_WEIGHTED: i64 = 1;
/// From rowfeed_sampler_new_mixture or rowfeed_sampler_new_mixture_sizes.
pub const ROWFEED_SAMPLER_MIXTURE: i64 = 2;
/// From rowfeed_sampler_new_token.
pub const ROWFEED_SAMPLER_TOKEN: i64 = 3;

/// A rowfeed_sampler. The two are one type, whose tag is the name of its first kind.
pub struct rowfeed_group_sampler(pub(super) Arc<Sampler>);

/// Deals epochs of batches to ranks: a group, weighted, mixture or token sampler. It communicates
/// nothing. Take batch after batch from its cursor, or ask for any part of any epoch.
pub type rowfeed_sampler = rowfeed_group_sampler;

impl From<Sampler> for rowfeed_sampler {
    fn from(sampler: Sampler) -> Self {
        Self(Arc::new(sampler))
    }
}

/// A place in a sampler's epochs. To make one, set the epoch and the step, and leave the rest 0.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_sampler_place {
    /// Counted from 0.
    pub epoch: u64,
    /// The batches of that epoch before the place.
    pub step: i64,
    /// This rank's samples of the next batch that are before it too. For a token sampler it is 0.
    pub offset: i64,
    /// Not 0 only after restoring a state of another global batch, and only for the rest of that
    /// epoch. It moves the steps along the global stream, so that nothing is repeated or lost.
    pub shift: i64,
}

impl From<Place> for rowfeed_sampler_place {
    fn from(Place { epoch, step, offset, shift }: Place) -> Self {
        Self { epoch, step: step as i64, offset: offset as i64, shift }
    }
}

/// A negative field becomes too large, and the sampler refuses it.
unsafe fn read_place(place: *const rowfeed_sampler_place) -> Result<Place> {
    let rowfeed_sampler_place { epoch, step, offset, shift } = *ptr::get(place, "place")?;
    Ok(Place { epoch, step: step as u64, offset: offset as u64, shift })
}

/// A sampler's options, and the size of its epochs.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_sampler_info {
    /// Set this to sizeof(rowfeed_sampler_info).
    pub struct_size: usize,
    /// A ROWFEED_SAMPLER_.
    pub kind: i64,
    /// Samples in one rank's batch. For a token sampler, in the largest batch of any epoch and rank.
    pub batch_size: i64,
    /// The number of ranks.
    pub world_size: i64,
    /// The rank whose samples it gives.
    pub rank: i64,
    /// As it was given.
    pub seed: u64,
    /// The order in force: ROWFEED_ORDER_ELASTIC, or for a group sampler ROWFEED_ORDER_REFERENCE.
    pub order: i64,
    /// The batches in an epoch. It is the same for all ranks and epochs.
    pub steps: i64,
    /// The samples in an epoch over all ranks, without padding.
    pub samples: i64,
    /// A group sampler's option, as 0 or 1. Otherwise 1.
    pub shuffle: i64,
    /// A group sampler's option, as 0 or 1. Otherwise 0.
    pub drop_last: i64,
    /// A weighted sampler's option, as 0 or 1. Otherwise 0.
    pub replacement: i64,
    /// A token sampler's budget. Otherwise 0.
    pub max_tokens: i64,
    /// A token sampler's option. Otherwise 0.
    pub max_batch_size: i64,
}

// SAFETY: `repr(C)`, and all fields are 8-byte integers.
unsafe impl sized::Versioned for rowfeed_sampler_info {}

fn describe(sampler: &Sampler) -> rowfeed_sampler_info {
    let SamplerOptions { layout, seed, .. } = sampler.options();
    let shape = sampler.shape();
    let mut info = rowfeed_sampler_info {
        struct_size: 0,
        kind: ROWFEED_SAMPLER_GROUP,
        batch_size: shape.largest_batch as i64,
        world_size: layout.world_size as i64,
        rank: layout.rank as i64,
        seed,
        order: order_code(sampler.order()),
        steps: sampler.steps() as i64,
        samples: shape.samples as i64,
        shuffle: 1,
        drop_last: 0,
        replacement: 0,
        max_tokens: 0,
        max_batch_size: 0,
    };
    match shape.kind {
        SamplerKind::Group(options) => {
            info.shuffle = options.shuffle.into();
            info.drop_last = options.drop_last.into();
        }
        SamplerKind::Weighted { replacement } => {
            info.kind = ROWFEED_SAMPLER_WEIGHTED;
            info.replacement = replacement.into();
        }
        SamplerKind::Mixture => info.kind = ROWFEED_SAMPLER_MIXTURE,
        SamplerKind::Token { max_tokens, max_batch_size } => {
            info.kind = ROWFEED_SAMPLER_TOKEN;
            info.max_tokens = max_tokens;
            info.max_batch_size = max_batch_size.unwrap_or(0);
        }
    }
    info
}

/// Frees a sampler of any kind.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sampler_free(sampler: *mut rowfeed_sampler) {
    handle::free(sampler);
}

/// The sampler's options, and the size of its epochs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sampler_get_info(
    sampler: *const rowfeed_sampler,
    info: *mut rowfeed_sampler_info,
) -> rowfeed_status {
    guard(|| sized::write(info, "info", describe(&handle::get(sampler, "sampler")?.0)))
}

/// Writes the batch at the cursor, and moves the cursor on. After an epoch's last batch, that is to
/// the first of the next epoch. The cursor starts at step 0 of epoch 0.
///
/// `indices` is int64 of shape `[n]`, where n is at least the info's batch_size. The batch fills its
/// first `*count` elements. `padding` is NULL, or bool of the same shape. It marks the repeats that
/// only fill a step. A call that fails takes no step.
///
/// Calls from several threads take turns. A forked child goes on from its parent's place, on its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sampler_next(
    sampler: *const rowfeed_sampler,
    indices: *const rowfeed_array,
    padding: *const rowfeed_array,
    count: *mut i64,
) -> rowfeed_status {
    guard(|| {
        array::ensure_apart(&[(indices, "indices"), (padding, "padding")], &[])?;
        let indices = array::output(indices, "indices")?;
        let padding = array::optional_output(padding, "padding")?;
        ptr::put(count, "count", 0)?;
        let size = handle::get(sampler, "sampler")?.0.next_into(indices, padding)?;
        ptr::put(count, "count", size as i64)
    })
}

/// The cursor: the place of the batch that rowfeed_sampler_next gives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sampler_get_place(
    sampler: *const rowfeed_sampler,
    place: *mut rowfeed_sampler_place,
) -> rowfeed_status {
    guard(|| ptr::put(place, "place", handle::get(sampler, "sampler")?.0.place().into()))
}

/// Moves the cursor, ahead or back. The end of an epoch stands for the start of the next.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sampler_seek(
    sampler: *const rowfeed_sampler,
    place: *const rowfeed_sampler_place,
) -> rowfeed_status {
    guard(|| handle::get(sampler, "sampler")?.0.seek(read_place(place)?))
}

/// This rank's samples from `place` to the end of its epoch, padding included.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sampler_get_length(
    sampler: *const rowfeed_sampler,
    place: *const rowfeed_sampler_place,
    length: *mut i64,
) -> rowfeed_status {
    guard(|| {
        let samples = handle::get(sampler, "sampler")?.0.length(read_place(place)?)?;
        ptr::put(length, "length", samples as i64)
    })
}

/// Fills `sizes`, int64 of shape `[n]`, with the sizes of this rank's n batches from `place` on.
/// They must be in that epoch. The cursor does not move.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sampler_batch_sizes(
    sampler: *const rowfeed_sampler,
    place: *const rowfeed_sampler_place,
    sizes: *const rowfeed_array,
) -> rowfeed_status {
    guard(|| {
        let sizes = array::output(sizes, "sizes")?;
        handle::get(sampler, "sampler")?.0.batch_sizes(read_place(place)?, sizes)
    })
}

/// Writes this rank's n samples from `place` on, batch after batch. They must be in that epoch. The
/// cursor does not move. `indices` (int64) and `padding` (bool) have the shape `[n]`, or are NULL.
///
/// Time and memory follow n. But without replacement, the first call for an epoch draws all of it,
/// and the reference order shuffles the whole epoch for each call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sampler_slice(
    sampler: *const rowfeed_sampler,
    place: *const rowfeed_sampler_place,
    indices: *const rowfeed_array,
    padding: *const rowfeed_array,
) -> rowfeed_status {
    guard(|| {
        array::ensure_apart(&[(indices, "indices"), (padding, "padding")], &[])?;
        let indices = array::optional_output(indices, "indices")?;
        let padding = array::optional_output(padding, "padding")?;
        handle::get(sampler, "sampler")?.0.slice(read_place(place)?, indices, padding)
    })
}

/// The state of a job that goes on at `place`, or at the cursor if that is NULL: a versioned JSON
/// object of a few hundred bytes, without a NUL. Sets `*size`, and fills `state` unless it is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sampler_save(
    sampler: *const rowfeed_sampler,
    place: *const rowfeed_sampler_place,
    state: *mut c_char,
    capacity: usize,
    size: *mut usize,
) -> rowfeed_status {
    guard(|| {
        let sampler = &handle::get(sampler, "sampler")?.0;
        let place = if place.is_null() { sampler.place() } else { read_place(place)? };
        ptr::put_list(sampler.save(place)?.as_bytes(), state.cast(), capacity, (size, "size"))
    })
}

/// Moves the cursor to where a saved job goes on, and gives that place unless `place` is NULL. Fails,
/// naming the difference, unless this sampler gives the order that the state is of. A group sampler
/// with ROWFEED_ORDER_DEFAULT gives the state's order from then on.
///
/// The state of a weighted, mixture or token sampler fits any number of ranks and any batch_size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sampler_restore(
    sampler: *const rowfeed_sampler,
    state: *const c_char,
    size: usize,
    place: *mut rowfeed_sampler_place,
) -> rowfeed_status {
    guard(|| {
        let state = ptr::list(state.cast(), size, "state")?;
        let restored = handle::get(sampler, "sampler")?.0.restore(state)?;
        if place.is_null() { Ok(()) } else { ptr::put(place, "place", restored.into()) }
    })
}
