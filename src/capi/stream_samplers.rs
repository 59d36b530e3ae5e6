//! How to make the weighted, mixture and token samplers, whose epochs are global streams.

use super::array::{self, rowfeed_array};
use super::sampler::rowfeed_sampler;
use super::status::rowfeed_status;
use super::{handle, sized};
use crate::error::Result;
use crate::sampler::{MixtureOptions, Sampler, SamplerOptions, TokenOptions, WeightedOptions};

fn shared_options(
    batch_size: i64,
    world_size: i64,
    rank: i64,
    seed: u64,
) -> Result<SamplerOptions> {
    Ok(SamplerOptions { seed, ..SamplerOptions::new(batch_size, world_size, rank)? })
}

fn unless_zero(option: i64) -> Option<i64> {
    (option != 0).then_some(option)
}

/// Options of rowfeed_sampler_new_weighted. All but the rank must be the same on every rank.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_weighted_sampler_options {
    /// Set by rowfeed_weighted_sampler_options_init.
    pub struct_size: usize,
    /// Samples in one rank's batch. Default 1.
    pub batch_size: i64,
    /// The number of ranks. Default 1.
    pub world_size: i64,
    /// The rank whose samples to give. Default 0.
    pub rank: i64,
    /// Default 0.
    pub seed: u64,
    /// The draws in an epoch over all ranks, up to 2^60. With 0, the default, there is one for each
    /// weight, or without replacement for each that is not 0.
    pub samples: i64,
    /// If 0, no sample is drawn twice in an epoch. Default 1.
    pub replacement: i64,
}

// SAFETY: `repr(C)`, and all fields are 8-byte integers.
unsafe impl sized::Versioned for rowfeed_weighted_sampler_options {}

impl sized::Options for rowfeed_weighted_sampler_options {
    const DEFAULT: Self = Self {
        struct_size: size_of::<Self>(),
        batch_size: 1,
        world_size: 1,
        rank: 0,
        seed: 0,
        samples: 0,
        replacement: 1,
    };
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_weighted_sampler_options_init(
    options: *mut rowfeed_weighted_sampler_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Makes a sampler that draws sample i with a probability in proportion to `weights[i]`. The weights
/// are finite numbers from 0, of any real dtype and any range. A weight of 0 is never drawn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sampler_new_weighted(
    weights: *const rowfeed_array,
    options: *const rowfeed_weighted_sampler_options,
    sampler: *mut *mut rowfeed_sampler,
) -> rowfeed_status {
    handle::new(sampler, "sampler", || {
        let options = sized::read(options)?;
        let shared =
            shared_options(options.batch_size, options.world_size, options.rank, options.seed)?;
        let weights = array::input(weights, "weights")?;
        let own = WeightedOptions {
            samples: unless_zero(options.samples),
            replacement: options.replacement != 0,
        };
        Sampler::weighted(weights, own, shared).map(Into::into)
    })
}

/// Options of a mixture sampler. All but the rank must be the same on every rank.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_mixture_sampler_options {
    /// Set by rowfeed_mixture_sampler_options_init.
    pub struct_size: usize,
    /// Samples in one rank's batch. Default 1.
    pub batch_size: i64,
    /// The number of ranks. Default 1.
    pub world_size: i64,
    /// The rank whose samples to give. Default 0.
    pub rank: i64,
    /// Default 0.
    pub seed: u64,
    /// The draws in an epoch over all ranks, up to 2^60. With 0, the default, they are as many as the
    /// groups have samples.
    pub samples: i64,
}

// SAFETY: `repr(C)`, and all fields are 8-byte integers.
unsafe impl sized::Versioned for rowfeed_mixture_sampler_options {}

impl sized::Options for rowfeed_mixture_sampler_options {
    const DEFAULT: Self = Self {
        struct_size: size_of::<Self>(),
        batch_size: 1,
        world_size: 1,
        rank: 0,
        seed: 0,
        samples: 0,
    };
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_mixture_sampler_options_init(
    options: *mut rowfeed_mixture_sampler_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Makes a sampler in whose global stream each group is always within two samples of its share. A
/// group's samples come in a shuffled order, and are reshuffled when all have come. That goes on
/// across epochs.
///
/// `flags[i]` is the group of sample i, of any integer dtype. A negative flag leaves the sample out.
/// `shares[g]` is the part of group g: a finite number from 0, in any unit. A group without samples
/// needs a share of 0. If `shares` is NULL, all groups that have samples get the same.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sampler_new_mixture(
    flags: *const rowfeed_array,
    shares: *const rowfeed_array,
    options: *const rowfeed_mixture_sampler_options,
    sampler: *mut *mut rowfeed_sampler,
) -> rowfeed_status {
    handle::new(sampler, "sampler", || {
        let options = sized::read(options)?;
        let shared =
            shared_options(options.batch_size, options.world_size, options.rank, options.seed)?;
        let flags = array::input(flags, "flags")?;
        let shares = array::optional_input(shares, "shares")?;
        let own = MixtureOptions { shares, samples: unless_zero(options.samples) };
        Sampler::mixture(flags, &own, shared).map(Into::into)
    })
}

/// Makes the mixture sampler in which group 0 is the first `sizes[0]` samples, group 1 the next
/// `sizes[1]`, and so on. It takes no memory for a sample. The sizes add up to at most 2^60.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sampler_new_mixture_sizes(
    sizes: *const rowfeed_array,
    shares: *const rowfeed_array,
    options: *const rowfeed_mixture_sampler_options,
    sampler: *mut *mut rowfeed_sampler,
) -> rowfeed_status {
    handle::new(sampler, "sampler", || {
        let options = sized::read(options)?;
        let shared =
            shared_options(options.batch_size, options.world_size, options.rank, options.seed)?;
        let sizes = array::input(sizes, "sizes")?;
        let shares = array::optional_input(shares, "shares")?;
        let own = MixtureOptions { shares, samples: unless_zero(options.samples) };
        Sampler::mixture_of_sizes(sizes, &own, shared).map(Into::into)
    })
}

/// Options of rowfeed_sampler_new_token. All but the rank must be the same on every rank.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_token_sampler_options {
    /// Set by rowfeed_token_sampler_options_init.
    pub struct_size: usize,
    /// The number of ranks. Default 1.
    pub world_size: i64,
    /// The rank whose samples to give. Default 0.
    pub rank: i64,
    /// Default 0.
    pub seed: u64,
    /// The most samples in a batch, or 0, the default, for no limit.
    pub max_batch_size: i64,
}

// SAFETY: `repr(C)`, and all fields are 8-byte integers.
unsafe impl sized::Versioned for rowfeed_token_sampler_options {}

impl sized::Options for rowfeed_token_sampler_options {
    const DEFAULT: Self =
        Self { struct_size: size_of::<Self>(), world_size: 1, rank: 0, seed: 0, max_batch_size: 0 };
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_token_sampler_options_init(
    options: *mut rowfeed_token_sampler_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Makes a sampler of batches of similar length, whose count of samples times their longest length
/// is at most `max_tokens`. `lengths[i]` is that of sample i: an integer from 0 to `max_tokens`.
///
/// Every sample comes once in an epoch. The ranks take the batches in turn, and whole batches are
/// repeated as padding until all ranks have the same number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sampler_new_token(
    lengths: *const rowfeed_array,
    max_tokens: i64,
    options: *const rowfeed_token_sampler_options,
    sampler: *mut *mut rowfeed_sampler,
) -> rowfeed_status {
    handle::new(sampler, "sampler", || {
        let options = sized::read(options)?;
        let shared = shared_options(1, options.world_size, options.rank, options.seed)?;
        let own = TokenOptions { max_batch_size: unless_zero(options.max_batch_size) };
        Sampler::token(array::input(lengths, "lengths")?, max_tokens, own, shared).map(Into::into)
    })
}
