//! Seeking, saving and restoring, and the arguments and states that are refused.

use super::*;

const ORDERS: [Order; 2] = [Order::Reference, Order::Elastic];

fn flags() -> Vec<i64> {
    (0..45).map(|sample| sample % 7).collect()
}

fn group(flags: &[i64], options: SamplerOptions) -> Sampler {
    grouped(&vector(flags), options).unwrap()
}

fn sequence(flags: &[i64], options: SamplerOptions) -> SequenceSampler {
    SequenceSampler::with_cuts(&vector(flags), options, Cuts::new(2, 11, 9, 0).unwrap(), false)
        .unwrap()
}

#[test]
fn a_seek_past_several_checks_for_an_interrupt_lands_where_stepping_does() {
    let flags = Vec::from_iter((0..3000).map(|sample| sample % 700));
    for order in ORDERS {
        let stepped = sequence(&flags, options(order, 200, 3, 1));
        let sought = sequence(&flags, options(order, 200, 3, 1));
        sought.seek(1000).unwrap();
        assert!(next_batches(&sought, 3, 200) == next_batches(&stepped, 1003, 200)[1000..]);
    }
}

#[test]
fn a_mismatch_is_named_and_changes_nothing() {
    let [reference, elastic] = ORDERS.map(|order| options(order, 2, 3, 1));
    let same = flags();
    let mut swapped = flags();
    swapped.swap(0, 1);
    let reversed = Vec::from_iter(same.iter().map(|flag| 6 - flag));
    for (saver, loader, flags, reason) in [
        (reference, elastic, &same[..], r#"order is "reference", but this sampler's is "elastic""#),
        (
            reference,
            options(Order::Reference, 3, 2, 1),
            &same,
            "world_size is 3, but this sampler's is 2; only the elastic",
        ),
        (
            reference,
            options(Order::Reference, 1, 3, 1),
            &same,
            "batch_size is 2, but this sampler's is 1",
        ),
        (
            reference,
            options(Order::Reference, 2, 3, 0),
            &same,
            "rank is 1, but this sampler's is 0",
        ),
        (
            elastic,
            options(Order::Elastic, 2, 2, 1),
            &same,
            "global_batch is 6, but this sampler's is 4",
        ),
        (
            elastic,
            SamplerOptions { seed: 5, ..elastic },
            &same,
            "seed is 0, but this sampler's is 5",
        ),
        (elastic, elastic, &same[..44], "samples is 45, but this sampler's is 44"),
        (elastic, elastic, &swapped, "flags is"),
        (reference, reference, &reversed, "flags is"),
    ] {
        let reason = &format!("the state's {reason}");
        let other = group(flags, loader);
        assert_refused(
            other.restore(group(&same, saver).save(Place::new(0, 3)).unwrap().as_bytes()),
            reason,
        );
        assert_eq!(indices(&other, 0), indices(&group(flags, loader), 0));

        let other = sequence(flags, loader);
        let size = loader.layout.batch_size;
        assert_refused(other.restore(sequence(&same, saver).save(3).unwrap().as_bytes()), reason);
        assert_eq!(
            next_batches(&other, 20, size),
            next_batches(&sequence(flags, loader), 20, size)
        );
    }
}

#[test]
fn other_cuts_and_the_other_samplers_state_are_named() {
    let flags = flags();
    for options in ORDERS.map(|order| options(order, 2, 3, 1)) {
        let state = sequence(&flags, options).save(0).unwrap();
        for (cuts, reason) in [
            (Cuts::new(77, 11, 9, 0), "state's pieces is 2, but this sampler's is 77"),
            (Cuts::new(2, 77, 9, 0), "state's warmup_pieces is 11, but this sampler's is 77"),
            (Cuts::new(2, 11, 77, 0), "state's warmup_steps is 9, but this sampler's is 77"),
        ] {
            let other = SequenceSampler::with_cuts(&vector(&flags), options, cuts.unwrap(), false);
            assert_refused(other.unwrap().restore(state.as_bytes()), reason);
        }
        let state = group(&flags, options).save(Place::default()).unwrap();
        assert_refused(
            sequence(&flags, options).restore(state.as_bytes()),
            r#"sampler is "group", but this sampler's is "sequence""#,
        );
    }
}

#[test]
fn part_of_a_batch_does_not_fit_another_batch_size() {
    let saver = group(&flags(), options(Order::Elastic, 2, 3, 1));
    let loader = group(&flags(), options(Order::Elastic, 3, 2, 1));
    assert_eq!(
        loader.restore(saver.save(Place::new(5, 2)).unwrap().as_bytes()).unwrap(),
        Place::new(5, 2)
    );
    assert_refused(
        loader.restore(saver.save(Place { offset: 1, ..Place::new(5, 1) }).unwrap().as_bytes()),
        "1 samples into a batch of 2, but this sampler's batch_size is 3",
    );
}

#[test]
fn bad_arguments_are_named() {
    assert_refused(BatchLayout::new(0, 1, 0), "batch_size is 0");
    assert_refused(BatchLayout::new(1, -1, 0), "world_size is -1");
    assert_refused(BatchLayout::new(1, 4, 4), "rank is 4, but must be from 0 to 3");
    assert_refused(BatchLayout::new(1, 4, -1), "rank is -1");
    assert_refused(BatchLayout::new(1 << 32, 1 << 32, 0), "4294967296 is too large");
    assert_refused(Cuts::new(0, 1, 0, 0), "pieces is 0");
    assert_refused(Cuts::new(1, -1, 0, 0), "warmup_pieces is -1");
    assert_refused(Cuts::new(1, 1, -1, 0), "warmup_steps is -1");
    let cuts = Cuts::new(1, 1, 0, 0).unwrap();
    for (flags, batch_size, reason) in [
        (&[0, 1, -3, -4][..], 1, "flags[2] is -3"),
        (&[], 1, "flags is empty"),
        (&[0, 1, 3, 3, 3], 1, "up to 3, but no sample is in group 2"),
        (&[1, 1, 1], 1, "no sample is in group 0"),
        (&[0, 1, 1 << 62], 1, "up to 4611686018427387904, but no sample is in group 2"),
        (&flags(), 8, "is 7, fewer than the global batch of 8"),
        (&flags(), 1 << 50, "fewer than the global batch of 1125899906842624"),
    ] {
        let options = options(Order::Reference, batch_size, 1, 0);
        assert_refused(SequenceSampler::with_cuts(&vector(flags), options, cuts, false), reason);
    }
}
