//! Samplers' states: each is restored, and the sampler goes on from it.

use super::run;
use crate::array::{Array, ArrayMut};
use crate::error::Result;
use crate::sampler::{BatchLayout, Cuts, GroupSampler, Order, SamplerOptions, SequenceSampler};

const SAMPLES: usize = 40;

#[test]
fn sampler_states() {
    let flags = Vec::from_iter((0..SAMPLES as i64).map(|i| i / 5));
    let flags = Array::from_slice("flags", &flags, &[SAMPLES]);
    let layout = BatchLayout::new(2, 2, 1);
    let options = |order| SamplerOptions { layout: layout.clone().unwrap(), order, seed: 7 };
    let samplers = [Some(Order::Reference), Some(Order::Elastic), None].map(|order| {
        let cuts = Cuts::new(2, 3, 4, 0).unwrap();
        let sequence = SequenceSampler::new(&flags, options(order), cuts, false).unwrap();
        (GroupSampler::new(&flags, options(order)).unwrap(), sequence)
    });
    let seeds = samplers.iter().flat_map(|(group, sequence)| [group.save(3, 5), sequence.save(9)]);
    run(&Vec::from_iter(seeds.map(|state| state.unwrap().into_bytes())), |state| {
        let mut batch = [0i64; 2];
        let outcomes = Vec::from_iter(samplers.iter().flat_map(|(group, sequence)| {
            let grouped = group.restore(state).map(|(epoch, position)| {
                let left = batch.len().min(group.length() - position as usize);
                let out = ArrayMut::from_slice("out", &mut batch[..left], &[left]);
                group.slice(epoch, position, Some(out), None).unwrap();
            });
            // A far step is replayed, which takes time in proportion.
            let played = sequence.restore(state).map(|()| {
                if sequence.step() < 1000 {
                    sequence.next(ArrayMut::from_slice("out", &mut batch, &[2]), None).unwrap();
                }
            });
            assert!(batch.iter().all(|index| (0..SAMPLES as i64).contains(index)));
            [grouped, played]
        }));
        outcomes.into_iter().reduce(Result::or).unwrap()
    });
}
