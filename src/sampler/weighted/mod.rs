//! The weighted sampler: each sample is drawn with a probability in proportion to its weight.
//!
//! An epoch is a [`GlobalStream`] of draws. Only integers and the four exactly rounded operations
//! of floating point are used, so it is the same on every machine.
//!
//! - `alias`: with replacement. Any draw can be made on its own, from Walker's alias table.
//! - `race`: without replacement. The samples of a whole epoch are sorted by random keys.

mod alias;
mod race;

use self::alias::AliasTable;
use self::race::Race;
use super::epoch_order::{EpochOrder, EpochSlice, SamplerKind, SamplerShape};
use super::epochs::Sampler;
use super::groups::InputFingerprint;
use super::latest::Latest;
use super::options::{SamplerOptions, positive};
use super::state::OrderSettings;
use super::stream::GlobalStream;
use super::weights::Weights;
use crate::array::Array;
use crate::error::{Result, ensure};
use crate::host::scratch::Scratch;
use crate::random::{KeyedRng, Purpose};

struct WeightedOrder {
    stream: GlobalStream,
    rng: KeyedRng,
    draws: Draws,
}

enum Draws {
    WithReplacement(AliasTable),
    WithoutReplacement(Race, Latest<DrawnEpoch>),
}

struct DrawnEpoch {
    epoch: u64,
    /// The samples in the order drawn, as `u64`.
    samples: Scratch,
}

/// The options that only [`Sampler::weighted`] has.
///
/// ```
/// use rowfeed::{Sampler, SamplerOptions, WeightedOptions};
///
/// let mut draws = WeightedOptions::default();
/// draws.samples = Some(4);
/// let sampler = Sampler::weighted(&[0.0, 1.0, 0.0], draws, SamplerOptions::new(4, 1, 0)?)?;
/// assert_eq!(sampler.next()?.indices(), [1; 4]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WeightedOptions {
    /// The draws in an epoch, over all ranks. The default is one for each weight, or without
    /// replacement one for each that is not 0.
    pub samples: Option<i64>,
    /// Whether a sample may come more than once in an epoch. The default is `true`.
    pub replacement: bool,
}

impl Default for WeightedOptions {
    fn default() -> Self {
        Self { samples: None, replacement: true }
    }
}

impl Sampler {
    /// A sampler that draws each sample with a probability in proportion to its weight.
    pub fn weighted<'a>(
        weights: impl Into<Array<'a>>,
        own: WeightedOptions,
        options: SamplerOptions,
    ) -> Result<Self> {
        options.ensure_elastic("weighted")?;
        let WeightedOptions { samples, replacement } = own;
        let weights = Weights::read(&weights.into().named("weights"))?;
        let count = weights.values.len();
        let drawable = weights.positive;
        let samples = match samples {
            Some(samples) => positive("samples", samples)?,
            None if replacement => count,
            None => drawable,
        };
        ensure!(
            replacement || samples <= drawable,
            InvalidArgument,
            "samples is {samples}, but only {drawable} weights are positive; ask for at most that \
             many, or draw with replacement"
        );
        let stream = GlobalStream::new(samples, options.layout)?;
        let input = InputFingerprint { samples: count, fingerprint: weights.fingerprint };
        let settings = OrderSettings::of_stream("weighted", options, "weights", input)
            .with_field("replacement", u8::from(replacement))
            .with_field("epoch_samples", samples);
        let draws = match replacement {
            true => Draws::WithReplacement(AliasTable::new(&weights)?),
            false => Draws::WithoutReplacement(Race::new(weights)?, Latest::new()),
        };
        let rng = KeyedRng::new(options.seed, Purpose::Draws);
        let kind = SamplerKind::Weighted { replacement };
        let shape = SamplerShape { kind, samples, largest_batch: options.layout.batch_size };
        Ok(Self::new(Box::new(WeightedOrder { stream, rng, draws }), shape, settings))
    }
}

impl EpochOrder for WeightedOrder {
    fn steps(&self) -> usize {
        self.stream.steps()
    }

    fn stream(&self) -> Option<GlobalStream> {
        Some(self.stream)
    }

    fn write(&self, part: EpochSlice) -> Result<()> {
        let EpochSlice { place, indices, padding, .. } = part;
        self.stream.mark_padding(place, padding)?;
        if indices.is_empty() {
            return Ok(());
        }
        let epoch = place.epoch;
        let rng = self.rng.branch(epoch as usize);
        match &self.draws {
            Draws::WithReplacement(table) => self.stream.fill(place, indices, &|numbers| {
                table.draw(rng, numbers);
                Ok(())
            }),
            Draws::WithoutReplacement(race, latest) => {
                let drawn = latest.get(
                    |drawn| drawn.epoch == epoch,
                    || Ok(DrawnEpoch { epoch, samples: race.run(rng, self.stream.len)? }),
                )?;
                let samples: &[i64] = bytemuck::cast_slice(&drawn.samples);
                self.stream.fill(place, indices, &|numbers| {
                    numbers.iter_mut().for_each(|number| *number = samples[*number as usize]);
                    Ok(())
                })
            }
        }
    }
}
