//! The elastic orders: against a plain model, and against each promise that they make.

use std::collections::BTreeSet;

use super::*;

/// Seeded choices for a test.
struct Choices(u64);

impl Choices {
    fn next(&mut self) -> u64 {
        self.0 += 1;
        mix(self.0)
    }

    fn one_of<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.next() as usize % values.len()]
    }

    /// Groups of some of these `sizes`, mixed up, with flags that are either close or far apart.
    fn flags(&mut self, groups: usize, sizes: &[usize]) -> Vec<i64> {
        let spacing = self.one_of(&[2, 1 << 54]);
        let mut flags = flags_of_sizes((0..groups).map(|_| self.one_of(sizes)));
        flags.sort_by_cached_key(|_| self.next());
        flags.into_iter().map(|flag| flag * spacing).collect()
    }
}

/// The global batches that `of_rank` gives, after a check that every world gives the same.
fn on_every_world(
    global_batch: usize,
    seed: u64,
    of_rank: impl Fn(SamplerOptions) -> Vec<MarkedBatch>,
) -> Vec<MarkedBatch> {
    let on_world = |world_size| {
        let ranks = Vec::from_iter((0..world_size).map(|rank| {
            let options = options(Order::Elastic, global_batch / world_size, world_size, rank);
            of_rank(SamplerOptions { seed, ..options })
        }));
        let join = |step: usize| ranks.iter().flat_map(|batches| batches[step].clone()).collect();
        (0..ranks[0].len()).map(join).collect()
    };
    let alone: Vec<MarkedBatch> = on_world(1);
    for world_size in (2..=global_batch).filter(|&size| global_batch.is_multiple_of(size)) {
        assert!(on_world(world_size) == alone, "{world_size} ranks");
    }
    alone
}

fn sequence(flags: &[i64], options: SamplerOptions, cuts: Cuts, steps: usize) -> Vec<MarkedBatch> {
    let sampler = SequenceSampler::with_cuts(&vector(flags), options, cuts, true).unwrap();
    next_batches(&sampler, steps, options.layout.batch_size)
}

#[test]
fn group_epochs_are_the_models_on_every_world() {
    let mut choices = Choices(0);
    for case in 0..30 {
        let flags = choices.flags(1 + case % 6, &[1, 2, 12, 64, 65, 300]);
        let size = choices.one_of(&[1, 4, 6, 12]);
        let seed = choices.next();
        let epoch = choices.next();
        let batches = on_every_world(size, seed, |options| {
            let sampler = grouped(&vector(&flags), options).unwrap();
            epoch_batches(&sampler, epoch, options.layout.batch_size)
        });
        assert!(batches == elastic_model::group_epoch(&flags, size, seed, epoch), "case {case}");
        for batch in &batches {
            assert!(batch.iter().all(|&(sample, _)| flags[sample] == flags[batch[0].0]));
            assert!(batch.iter().any(|&(_, is_padding)| !is_padding));
        }
        let mut counted = batches.concat();
        counted.retain(|&(_, is_padding)| !is_padding);
        counted.sort();
        assert!(counted.iter().map(|&(sample, _)| sample).eq(0..flags.len()));
    }
}

#[test]
fn seed_and_epoch_are_separate_and_all_their_bits_matter() {
    let values = [0, 1, 1 << 32, 1 << 63];
    let mut orders = BTreeSet::new();
    for seed in values {
        let options = SamplerOptions { seed, ..options(Order::Elastic, 1, 1, 0) };
        let sampler = counted(50, options).unwrap();
        orders.extend(values.map(|epoch| indices(&sampler, epoch)));
    }
    assert_eq!(orders.len(), 16);
}

#[test]
fn each_sample_is_as_likely_at_each_position() {
    for size in [5, 100] {
        let sampler = counted(size as i64, options(Order::Elastic, size, 1, 0)).unwrap();
        let mut counts = vec![0.0f64; size * size];
        for epoch in 0..2000 {
            for (position, sample) in indices(&sampler, epoch).into_iter().enumerate() {
                counts[position * size + sample as usize] += 1.0;
            }
        }
        let size = size as f64;
        let expected = 2000.0 / size;
        let freedom = (size - 1.0).powi(2);
        let sum: f64 = counts.iter().map(|count| (count - expected).powi(2) / expected).sum();
        let chi_square = sum * (size - 1.0) / size;
        assert!((chi_square - freedom).abs() < 4.0 * (2.0 * freedom).sqrt(), "{chi_square}");
    }
}

#[test]
fn a_count_stands_for_equal_flags() {
    let elastic = options(Order::Elastic, 3, 1, 0);
    let of_count = counted(100, elastic).unwrap();
    let flagged = grouped(&vector(&[7; 100]), elastic).unwrap();
    assert_eq!(indices(&of_count, 0), indices(&flagged, 0));
    let place = Place { offset: 1, ..Place::new(0, 1) };
    assert_eq!(of_count.save(place).unwrap(), flagged.save(place).unwrap());
    let reference = options(Order::Reference, 3, 1, 0);
    assert_refused(counted(100, reference), "(100) can stand for the flags only in the elastic");
    assert_refused(counted(0, elastic), "sample count is 0");
    assert_refused(counted(i64::MAX, elastic), "cannot be addressed");
}

#[test]
fn sequences_are_the_models_on_every_world() {
    let mut choices = Choices(1000);
    for case in 0..20 {
        let size: usize = if case == 0 { 67 } else { choices.one_of(&[1, 4, 6]) };
        let groups = size.saturating_add_signed(choices.one_of(&[-4, -1, 0, 1, 20])).max(1);
        let sizes: &[usize] = if groups < size { &[6, 256, 300] } else { &[1, 2, 3, 10, 256] };
        let flags = choices.flags(groups, sizes);
        let seed = choices.next();
        let pieces = choices.one_of(&[1, 2, i64::MAX]);
        let warmup_pieces = 1 + (choices.next() % 11) as i64;
        let warmup_steps = choices.next() % 100;
        let cuts = Cuts::new(pieces, warmup_pieces, warmup_steps as i64, 0).unwrap();
        let pieces_at = |step| (if step < warmup_steps { warmup_pieces } else { pieces }) as usize;
        let batches = on_every_world(size, seed, |options| sequence(&flags, options, cuts, 330));
        assert!(
            batches == elastic_model::sequence(&flags, size, seed, pieces_at, 330),
            "case {case}"
        );
    }
}

#[test]
fn a_seek_over_many_long_passes_lands_where_the_model_does() {
    for groups in [75, 400] {
        let flags = flags_of_sizes((0..groups).map(|group| 1 + mix(group) as usize % 11));
        let cuts = Cuts::new(2, 3, 9, 0).unwrap();
        let options = options(Order::Elastic, 70, 1, 0);
        let sampler = SequenceSampler::with_cuts(&vector(&flags), options, cuts, false).unwrap();
        sampler.seek(200).unwrap();
        let expected =
            elastic_model::sequence(&flags, 70, 0, |step| if step < 9 { 3 } else { 2 }, 210);
        assert!(next_batches(&sampler, 10, 70) == expected[200..]);
    }
}

#[test]
fn slots_play_whole_groups_apart_in_marked_pieces() {
    for groups in [6, 7, 40] {
        let flags = flags_of_sizes((0..groups).map(|group| 1 + mix(group) as usize % 29));
        let cuts = Cuts::new(2, 5, 100, 0).unwrap();
        let batches = sequence(&flags, options(Order::Elastic, 6, 1, 0), cuts, 1000);
        for batch in &batches {
            assert_eq!(BTreeSet::from_iter(batch.iter().map(|&(frame, _)| flags[frame])).len(), 6);
        }
        let played = BTreeSet::from_iter(batches.concat().into_iter().map(|(frame, _)| frame));
        assert_eq!(played.len(), flags.len());
        for slot in 0..6 {
            let mut step = 0;
            while step < 950 {
                let (first, starts) = batches[step][slot];
                assert!(starts);
                let members = (0..flags.len()).filter(|&frame| flags[frame] == flags[first]);
                let size = members.clone().count();
                let mut frames =
                    Vec::from_iter(batches[step..][..size].iter().map(|batch| batch[slot]));
                assert!(frames.windows(2).all(|pair| pair[1].1 || pair[1].0 == pair[0].0 + 1));
                let pieces = frames.iter().filter(|&&(_, starts)| starts).count();
                assert_eq!(pieces, size.min(if step < 100 { 5 } else { 2 }));
                frames.sort();
                assert!(frames.iter().map(|&(frame, _)| frame).eq(members));
                step += size;
            }
        }
    }
}

#[test]
fn groups_that_never_overlap_come_in_whole_shuffled_passes() {
    let cuts = Cuts::new(2, 2, 0, 0).unwrap();
    let frames =
        sequence(&flags_of_sizes([1; 12]), options(Order::Elastic, 4, 1, 0), cuts, 300).concat();
    let passes = BTreeSet::from_iter(frames.chunks(12));
    assert_eq!(passes.len(), 100);
    assert!(passes.into_iter().all(|pass| BTreeSet::from_iter(pass).len() == 12));
}

#[test]
fn too_few_groups_are_split_on_request() {
    let flags = flags_of_sizes([10, 2, 7]);
    let cuts = Cuts::new(2, 11, 4000, 0).unwrap();
    for order in [Order::Reference, Order::Elastic] {
        let make = |flags: &[i64], size, split| {
            SequenceSampler::with_cuts(&vector(flags), options(order, size, 1, 0), cuts, split)
        };
        assert_refused(
            make(&flags, 6, false),
            "groups in flags is 3, fewer than the global batch of 6",
        );
        assert_refused(make(&flags, 6, false), "or set split_groups");
        assert_refused(
            make(&flags, 20, true),
            "samples in flags is 19, fewer than the global batch of 20",
        );
        for runs in [&[4, 3, 3, 2, 4, 3][..], &[10, 2, 7], &[1; 19]] {
            let size = runs.len();
            let split = make(&flags, size, true).unwrap();
            let same = make(&flags_of_sizes(runs.to_vec()), size, false).unwrap();
            assert_eq!(next_batches(&split, 50, size), next_batches(&same, 50, size));
        }
    }
}

#[test]
fn the_reference_order_marks_starts_too() {
    let cuts = Cuts::new(3, 3, 0, 0).unwrap();
    let batches = sequence(&flags_of_sizes([8; 5]), options(Order::Reference, 2, 1, 0), cuts, 400);
    assert!(batches[0].iter().all(|&(_, starts)| starts));
    for pair in batches.windows(2) {
        for (&(before, _), &(frame, starts)) in pair[0].iter().zip(&pair[1]) {
            assert!(starts || frame == before + 1);
        }
    }
    // Three of every eight frames start a piece.
    let starts = batches.concat().iter().filter(|&&(_, starts)| starts).count();
    assert!(starts.abs_diff(300) <= 16, "{starts}");
}
