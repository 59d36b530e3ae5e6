//! The cursor, and the samplers whose epochs are global streams, on one world after another.

use super::*;

const SAMPLES: usize = 103;

/// One sampler of each kind that has a global stream.
fn samplers(batch_size: usize, world_size: usize, rank: usize) -> [Sampler; 4] {
    let numbers = Vec::from_iter((0..SAMPLES as u64).map(|i| (mix(i) % 9) as i64));
    let numbers = vector(&numbers);
    let options = |batch_size| options(Order::Elastic, batch_size, world_size, rank);
    let draws = |replacement| crate::sampler::WeightedOptions { samples: None, replacement };
    [
        Sampler::weighted(&numbers, draws(true), options(batch_size)),
        Sampler::weighted(&numbers, draws(false), options(batch_size)),
        Sampler::mixture(&numbers, &Default::default(), options(batch_size)),
        Sampler::token(&numbers, 20, TokenOptions::default(), options(1)),
    ]
    .map(Result::unwrap)
}

fn world(kind: usize, batch_size: usize, size: usize) -> Vec<Sampler> {
    let of_rank = |rank| samplers(batch_size, size, rank).into_iter().nth(kind).unwrap();
    (0..size).map(of_rank).collect()
}

/// The samples of the cursor's batch that are not padding.
fn next_samples(sampler: &Sampler) -> Vec<i64> {
    let mut indices = [-1i64; SAMPLES];
    let mut padding = [2; SAMPLES];
    let marks = ArrayMut::from_bytes(&mut padding, DType::Bool, &[SAMPLES]).unwrap();
    let out = ArrayMut::from_slice("indices", &mut indices, &[SAMPLES]);
    let size = sampler.next_into(out, Some(marks)).unwrap();
    (0..size).filter(|&i| padding[i] == 0).map(|i| indices[i]).collect()
}

#[test]
fn a_job_that_changes_its_world_at_every_few_steps_gets_the_stream_of_one_rank() {
    for kind in 0..4 {
        let alone = &world(kind, 1, 1)[0];
        let mut state = alone.save(alone.place()).unwrap();
        let mut seen = Vec::new();
        for turn in 0..60 {
            let choice = mix(turn) as usize;
            let ranks = world(kind, 1 + choice % 4, 1 + choice / 4 % 5);
            for rank in &ranks {
                rank.restore(state.as_bytes()).unwrap();
            }
            for _ in 0..choice / 20 % 4 {
                seen.extend(ranks.iter().flat_map(next_samples));
            }
            state = ranks[0].save(ranks[0].place()).unwrap();
            assert!(ranks.iter().all(|rank| rank.save(rank.place()).unwrap() == state));
        }
        assert!(seen.len() > 3 * SAMPLES);
        let expected = std::iter::repeat_with(|| next_samples(alone)).flatten();
        assert!(expected.take(seen.len()).eq(seen));
    }
}

#[test]
fn threads_that_share_a_cursor_take_each_batch_once() {
    let sampler = counted(400, options(Order::Elastic, 2, 1, 0)).unwrap();
    let take = || Vec::from_iter((0..100).flat_map(|_| next_samples(&sampler)));
    let mut seen = std::thread::scope(|scope| {
        let other = scope.spawn(take);
        [take(), other.join().unwrap()].concat()
    });
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..400));
    assert_eq!(sampler.place(), Place::new(1, 0));
}

#[test]
fn a_place_outside_the_epoch_is_named() {
    let [weighted, .., token] = samplers(4, 2, 1);
    let start = Place::default();
    assert_refused(weighted.seek(Place::new(0, 14)), "step is 14, but must be from 0 to 13");
    assert_refused(weighted.seek(Place { offset: 4, ..start }), "offset is 4");
    assert_refused(weighted.seek(Place { shift: -8, ..start }), "shift is -8");
    assert_refused(token.seek(Place { offset: 1, ..start }), "offset is 1");
    assert_refused(token.positions(), "not a group sampler");
}
