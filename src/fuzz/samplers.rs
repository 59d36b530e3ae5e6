//! Samplers' states: each is restored, and the sampler goes on from it.

use super::run;
use crate::array::{Array, ArrayMut};
use crate::error::Result;
use crate::sampler::{
    BatchLayout, Cuts, GroupOptions, Order, Place, Sampler, SamplerOptions, SequenceSampler,
    TokenOptions, WeightedOptions,
};

const SAMPLES: usize = 40;

#[test]
fn sampler_states() {
    let flags = Vec::from_iter((0..SAMPLES as i64).map(|i| i / 5));
    let flags = Array::from_slice("flags", &flags, &[SAMPLES]);
    let options = |order, batch_size| {
        let layout = BatchLayout::new(batch_size, 2, 1).unwrap();
        SamplerOptions { layout, order, seed: 7 }
    };
    let orders = [Some(Order::Reference), Some(Order::Elastic), None];
    let sequences = orders.map(|order| {
        let cuts = Cuts::new(2, 3, 4, 0).unwrap();
        SequenceSampler::with_cuts(&flags, options(order, 2), cuts, false).unwrap()
    });
    let groups = orders.map(|order| Sampler::group(&flags, Default::default(), options(order, 2)));
    let others = [
        Sampler::group(&flags, GroupOptions { shuffle: false, drop_last: true }, options(None, 2)),
        Sampler::weighted(
            &flags,
            WeightedOptions { samples: None, replacement: false },
            options(None, 2),
        ),
        Sampler::mixture(&flags, &Default::default(), options(None, 2)),
        Sampler::token(&flags, 9, TokenOptions::default(), options(None, 1)),
    ];
    let samplers = Vec::from_iter(groups.into_iter().chain(others).map(Result::unwrap));
    let saved = samplers.iter().map(|sampler| {
        let offset = sampler.options().layout.batch_size as u64 - 1;
        sampler.save(Place { offset, ..Place::new(3, 2) })
    });
    let seeds = saved.chain(sequences.iter().map(|sequence| sequence.save(9)));
    run(&Vec::from_iter(seeds.map(|state| state.unwrap().into_bytes())), |state| {
        let mut batch = [0i64; SAMPLES];
        let mut outcomes = Vec::from_iter(samplers.iter().map(|sampler| {
            sampler.restore(state)?;
            sampler.next().unwrap();
            assert!(batch.iter().all(|index| (0..SAMPLES as i64).contains(index)));
            Ok(())
        }));
        outcomes.extend(sequences.iter().map(|sequence| {
            sequence.restore(state)?;
            // A far step is replayed, which takes time in proportion.
            if sequence.step() < 1000 {
                sequence.next(ArrayMut::from_slice("out", &mut batch[..2], &[2]), None).unwrap();
            }
            assert!(batch.iter().all(|index| (0..SAMPLES as i64).contains(index)));
            Ok(())
        }));
        outcomes.into_iter().reduce(Result::or).unwrap()
    });
}
