//! The mixture sampler: one endless stream in which each group has its share of every prefix.
//!
//! `tree` gives each draw of the stream a group, and its number among that group's draws. A group's
//! draws walk through one shuffle of its samples after another. An epoch is the next `samples`
//! draws, so the walks go on across epochs. Any draw is found from its number alone.

mod tree;

use self::tree::{Draw, ShareTree};
use super::epoch_order::{EpochOrder, EpochSlice, SamplerKind, SamplerShape};
use super::epochs::Sampler;
use super::groups::{InputFingerprint, Negatives};
use super::options::{SamplerOptions, positive};
use super::shuffle::shuffle_positions;
use super::sorted::SortedSamples;
use super::state::OrderSettings;
use super::stream::{GlobalStream, MAX_ITEMS};
use super::weights::Weights;
use crate::array::Array;
use crate::error::{Result, ensure, error};
use crate::host::{arrays, interrupt, memory};
use crate::random::{KeyedRng, Purpose};

const PURPOSE: &str = "the groups of a mixture";

struct MixtureOrder {
    stream: GlobalStream,
    groups: SortedSamples,
    tree: ShareTree,
    /// The group of each of the tree's leaves.
    leaf_groups: Vec<usize>,
    walks: KeyedRng,
}

/// The options that only [`Sampler::mixture`] has.
///
/// ```
/// use rowfeed::{MixtureOptions, Sampler, SamplerOptions};
///
/// // The one sample of group 1 gets three quarters of the draws.
/// let mut mix = MixtureOptions::default();
/// mix.shares = Some((&[1, 3]).into());
/// let sampler = Sampler::mixture(&[0, 0, 0, 1], &mix, SamplerOptions::new(4, 1, 0)?)?;
/// assert_eq!(sampler.next()?.indices().iter().filter(|&&sample| sample == 3).count(), 3);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct MixtureOptions<'a> {
    /// `shares[g]` is group `g`'s part of the draws. By default, all groups that have samples get
    /// the same.
    pub shares: Option<Array<'a>>,
    /// The draws in an epoch, over all ranks. The default is the number of samples that are in a
    /// group.
    pub samples: Option<i64>,
}

impl MixtureOptions<'_> {
    fn read_shares(&self) -> Result<Option<Weights>> {
        self.shares.clone().map(|shares| Weights::read(&shares.named("shares"))).transpose()
    }
}

impl Sampler {
    /// A sampler that gives each group its share of every stretch of draws. `flags[i]` is the group
    /// of sample `i`, or negative to leave the sample out.
    pub fn mixture<'a>(
        flags: impl Into<Array<'a>>,
        own: &MixtureOptions,
        options: SamplerOptions,
    ) -> Result<Self> {
        let groups = SortedSamples::new(&flags.into().named("flags"), Negatives::LeftOut)?;
        let shares = own.read_shares()?;
        if let Some(count) = shares.as_ref().map(|shares| shares.values.len())
            && let Some((sample, flag)) = groups.first_from(count as u64)
        {
            return Err(error!(
                InvalidArgument,
                "flags[{sample}] is {flag}, but shares has only {count} values; give one for each \
                 flag from 0 to {}",
                groups.keys[groups.keys.len() - 1]
            ));
        }
        Self::of_groups(groups, shares, own.samples, options)
    }

    /// As if the first `sizes[0]` samples had flag 0, the next `sizes[1]` flag 1, and so on. It
    /// takes no memory for a sample.
    pub fn mixture_of_sizes<'a>(
        sizes: impl Into<Array<'a>>,
        own: &MixtureOptions,
        options: SamplerOptions,
    ) -> Result<Self> {
        let sizes = &sizes.into().named("sizes");
        let count = sizes.vector_len()?;
        let mut flags = memory::with_capacity(count, PURPOSE)?;
        let mut starts = memory::with_capacity(count + 1, PURPOSE)?;
        let mut total = 0;
        for (flag, &size) in arrays::ids(sizes)?.iter().enumerate() {
            interrupt::check_at(flag + 1)?;
            ensure!(
                (0..=(MAX_ITEMS - total) as i64).contains(&size),
                InvalidArgument,
                "sizes[{flag}] is {size}, but sizes must be from 0, and add up to at most 2^60"
            );
            if size > 0 {
                flags.push(flag as u64);
                starts.push(total);
                total += size as usize;
            }
        }
        starts.push(total);
        ensure!(total > 0, InvalidArgument, "sizes add up to 0, but a sampler needs a sample");
        let shares = own.read_shares()?;
        let given = shares.as_ref().map_or(count, |shares| shares.values.len());
        ensure!(
            given == count,
            InvalidArgument,
            "shares has {given} values, but sizes has {count}; give one for each group"
        );
        Self::of_groups(SortedSamples::in_order(flags, starts), shares, own.samples, options)
    }

    fn of_groups(
        groups: SortedSamples,
        shares: Option<Weights>,
        samples: Option<i64>,
        options: SamplerOptions,
    ) -> Result<Self> {
        options.ensure_elastic("mixture")?;
        let samples = samples.map_or(Ok(groups.len()), |samples| positive("samples", samples))?;
        let stream = GlobalStream::new(samples, options.layout)?;
        let shares = shares_of_groups(&groups, shares)?;
        let input = InputFingerprint { samples: groups.len(), fingerprint: groups.fingerprint()? };
        let settings = OrderSettings::of_stream("mixture", options, "flags", input)
            .with_field("shares", format!("{:016x}", shares.fingerprint))
            .with_field("epoch_samples", samples);

        let shares = shares.values;
        let drawn = (0..shares.len()).filter(|&group| shares[group] > 0.0);
        let leaf_groups = memory::collect(drawn, PURPOSE)?;
        let leaf_shares = memory::collect(leaf_groups.iter().map(|&group| shares[group]), PURPOSE)?;
        let tree = ShareTree::new(&leaf_shares, KeyedRng::new(options.seed, Purpose::Turns))?;
        let walks = KeyedRng::new(options.seed, Purpose::Walks);
        let order = MixtureOrder { stream, groups, tree, leaf_groups, walks };
        let largest_batch = options.layout.batch_size;
        let shape = SamplerShape { kind: SamplerKind::Mixture, samples, largest_batch };
        Ok(Self::new(Box::new(order), shape, settings))
    }
}

/// The share of each group that has samples, relative to the largest. `by_flag` covers all flags.
fn shares_of_groups(groups: &SortedSamples, by_flag: Option<Weights>) -> Result<Weights> {
    let Some(by_flag) = by_flag else {
        return Weights::new(memory::filled(1.0, groups.keys.len(), PURPOSE)?, "shares");
    };
    for (flag, &share) in by_flag.values.iter().enumerate() {
        interrupt::check_at(flag + 1)?;
        ensure!(
            share == 0.0 || groups.keys.binary_search(&(flag as u64)).is_ok(),
            InvalidArgument,
            "shares[{flag}] is {share:?}, but no sample is in group {flag}; give it a share of 0"
        );
    }
    let relative = |&flag: &u64| by_flag.values[flag as usize] / by_flag.largest();
    Weights::new(memory::collect(groups.keys.iter().map(relative), PURPOSE)?, "shares")
}

impl MixtureOrder {
    /// Replaces the numbers of an epoch's draws by their samples.
    fn draw(&self, epoch: u64, numbers: &mut [i64]) {
        let first = epoch.wrapping_mul(self.stream.len as u64);
        let in_stream = |(slot, &number): (usize, &i64)| Draw {
            number: first.wrapping_add(number as u64),
            slot,
        };
        let mut draws = Vec::from_iter(numbers.iter().enumerate().map(in_stream));
        let mut positions = Vec::with_capacity(draws.len());
        self.tree.route(&mut draws, |leaf, draws| {
            self.walk(self.leaf_groups[leaf], draws, &mut positions, numbers);
        });
        self.groups.look_up(numbers);
    }

    /// Writes where the samples of a group's draws are in the sorted list.
    fn walk(&self, group: usize, mut draws: &[Draw], positions: &mut Vec<i64>, out: &mut [i64]) {
        let range = self.groups.range(group);
        let size = range.len() as u64;
        let rng = self.walks.branch(self.groups.keys[group] as usize);
        while let Some(first) = draws.first() {
            let pass = first.number / size;
            let in_pass = draws.iter().map(|draw| draw.number.wrapping_sub(pass * size));
            positions.clear();
            positions.extend(in_pass.take_while(|&position| position < size).map(|p| p as i64));
            shuffle_positions(rng.branch(pass as usize), range.len(), positions);
            for (draw, position) in draws.iter().zip(&*positions) {
                out[draw.slot] = range.start as i64 + position;
            }
            draws = &draws[positions.len()..];
        }
    }
}

impl EpochOrder for MixtureOrder {
    fn steps(&self) -> usize {
        self.stream.steps()
    }

    fn stream(&self) -> Option<GlobalStream> {
        Some(self.stream)
    }

    fn write(&self, part: EpochSlice) -> Result<()> {
        let EpochSlice { place, indices, padding, .. } = part;
        self.stream.mark_padding(place, padding)?;
        self.stream.fill(place, indices, &|numbers| {
            self.draw(place.epoch, numbers);
            Ok(())
        })
    }
}
