//! Loaders against the samplers and the callbacks that feed them.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::samplers::{EpochSource, SequenceSource};
use super::source::IdSource;
use super::*;
use crate::array::{Array, ArrayMut};
use crate::cuda::Stream;
use crate::dtype::DType;
use crate::error::{ErrorKind, Result, error};
use crate::fuzz::assert_fails;
use crate::sampler::{
    BatchLayout, Cuts, GroupOptions, Order, Place, Sampler, SamplerOptions, SequenceSampler,
};
use crate::table::{Table, Tensor};

const ROWS: usize = 9001;

fn vector(values: &[i64]) -> Array<'_> {
    Array::from_slice("ids", values, &[values.len()])
}

/// A table whose row `i` is `factor * i`.
fn table(factor: i64) -> Arc<Table> {
    let values = Vec::from_iter((0..ROWS as i64).map(|row| factor * row));
    Tensor::copy(&vector(&values)).unwrap().into()
}

fn loader_of(source: impl IdSource + 'static, ahead: i64) -> Loader {
    let options = LoaderOptions { ahead, device: None, timeout: Duration::MAX };
    let mut loader = Loader::with_source(Box::new(source), options).unwrap();
    loader.add(LoaderTable::local(table(10), Some("x"))).unwrap();
    loader
}

fn rows(batch: &Batch) -> &[i64] {
    let BatchRows::Host(rows) = &batch.rows else { panic!("the rows are on a GPU") };
    bytemuck::cast_slice(rows)
}

/// Ids with their marks.
type Samples = Vec<(i64, u8)>;

/// The next batch, after a check of its rows.
fn next(loader: &mut Loader) -> Result<Option<Samples>> {
    let Some(batches) = loader.next(Stream::LEGACY)? else { return Ok(None) };
    let BatchIds { values, marks, .. } = &*batches[0].ids;
    assert_eq!(rows(&batches[0]), Vec::from_iter(values.iter().map(|id| 10 * id)));
    let marks = marks.clone().unwrap_or(vec![0; values.len()]);
    Ok(Some(values.iter().copied().zip(marks).collect()))
}

/// The samples of at most that many batches, up to the end of the epoch.
fn take(loader: &mut Loader, batches: usize) -> Samples {
    std::iter::from_fn(|| next(loader).unwrap()).take(batches).flatten().collect()
}

fn options(order: Order, batch_size: i64, world_size: i64, rank: i64) -> SamplerOptions {
    let layout = BatchLayout::new(batch_size, world_size, rank).unwrap();
    SamplerOptions { layout, order: Some(order), seed: 5 }
}

fn flags() -> Vec<i64> {
    Vec::from_iter((0..ROWS as i64).map(|sample| sample / 700))
}

fn grouped(options: SamplerOptions) -> Arc<Sampler> {
    Arc::new(Sampler::group(vector(&flags()), GroupOptions::default(), options).unwrap())
}

fn samples_from(count: usize, fill: impl FnOnce(ArrayMut, ArrayMut) -> Result<()>) -> Samples {
    let mut indices = vec![0i64; count];
    let mut marks = vec![0; count];
    let marks_out = ArrayMut::from_bytes(&mut marks, DType::Bool, &[count]).unwrap();
    fill(ArrayMut::from_slice("indices", &mut indices, &[count]), marks_out).unwrap();
    indices.into_iter().zip(marks).collect()
}

fn epoch_of(sampler: &Sampler, epoch: u64) -> Samples {
    let positions = sampler.positions().unwrap();
    samples_from(positions.length(), |ids, marks| positions.epoch(epoch, Some(ids), Some(marks)))
}

#[test]
fn epochs_follow_each_other_as_the_group_sampler_gives_them() {
    for (order, ahead) in [(Order::Elastic, 0), (Order::Elastic, 40), (Order::Reference, 2)] {
        let sampler = grouped(options(order, 96, 1, 0));
        let mut loader = loader_of(EpochSource::new(sampler.clone()), ahead);
        assert_eq!(loader.steps(), Some(epoch_of(&sampler, 0).len() as u64 / 96));
        assert!(take(&mut loader, usize::MAX) == epoch_of(&sampler, 0));
        assert!(take(&mut loader, 3) == epoch_of(&sampler, 1)[..3 * 96]);
        loader.set_epoch(1);
        assert!(take(&mut loader, 1) == epoch_of(&sampler, 1)[3 * 96..4 * 96]);
        loader.set_epoch(7);
        loader.seek(2).unwrap();
        assert!(take(&mut loader, usize::MAX) == epoch_of(&sampler, 7)[2 * 96..]);
        assert_fails(loader.seek(9999), ErrorKind::InvalidArgument, &["step is 9999"]);
    }
}

#[test]
fn a_state_skips_nothing_that_was_read_ahead_and_resumes_on_more_ranks() {
    let whole = grouped(options(Order::Elastic, 96, 1, 0));
    let mut loader = loader_of(EpochSource::new(whole.clone()), 5);
    loader.set_epoch(3);
    take(&mut loader, 4);
    let state = loader.save().unwrap();
    assert_eq!(state, whole.save(Place::new(3, 4)).unwrap());

    for rank in 0..2 {
        let half = grouped(options(Order::Elastic, 48, 2, rank));
        let mut resumed = loader_of(EpochSource::new(half.clone()), 2);
        take(&mut resumed, 1);
        resumed.restore(state.as_bytes()).unwrap();
        resumed.set_epoch(3);
        assert!(take(&mut resumed, usize::MAX) == epoch_of(&half, 3)[4 * 48..]);
    }
    let mut other = loader_of(EpochSource::new(grouped(options(Order::Elastic, 8, 1, 0))), 2);
    assert_fails(other.restore(state.as_bytes()), ErrorKind::InvalidArgument, &["global_batch"]);
}

#[test]
fn a_state_from_within_a_batch_resumes_with_the_rest_of_that_batch() {
    let sampler = grouped(options(Order::Elastic, 96, 1, 0));
    let mut loader = loader_of(EpochSource::new(sampler.clone()), 2);
    let state = sampler.save(sampler.positions().unwrap().place(0, 100).unwrap()).unwrap();
    loader.restore(state.as_bytes()).unwrap();
    assert_eq!(loader.save().unwrap(), state);
    assert!(take(&mut loader, 2) == epoch_of(&sampler, 0)[100..3 * 96]);
}

#[test]
fn a_sequence_resumes_exactly_and_its_sampler_stays_put() {
    let cuts = Cuts::new(2, 200, 10, 0).unwrap();
    let sampler_options = options(Order::Elastic, 4, 1, 0);
    let sampler =
        SequenceSampler::with_cuts(&vector(&flags()), sampler_options, cuts, false).unwrap();
    let mut loader = loader_of(SequenceSource::new(&sampler), 3);
    let mut samples = take(&mut loader, 6);
    let mut resumed = loader_of(SequenceSource::new(&sampler), 3);
    resumed.restore(loader.save().unwrap().as_bytes()).unwrap();
    resumed.set_epoch(9);
    samples.extend(take(&mut resumed, 14));

    assert_eq!(sampler.step(), 0);
    let batch = |_| samples_from(4, |ids, starts| sampler.next(ids, Some(starts)));
    assert_eq!(samples, Vec::from_iter((0..20).flat_map(batch)));
}

/// A loader whose batch is the one id that `id_at` gives for its step, with the steps asked for.
fn calling(
    mut id_at: impl FnMut(u64) -> Result<Option<i64>> + 'static,
) -> (Loader, Rc<RefCell<Vec<u64>>>) {
    let asked = Rc::new(RefCell::new(Vec::new()));
    let noted = asked.clone();
    let source = CallbackSource(Box::new(move |_epoch, step, ids| {
        noted.borrow_mut().push(step);
        ids[0] = id_at(step)?.map(|id| Arc::new(BatchIds::copy_of(&vector(&[id])).unwrap()));
        Ok(())
    }));
    (loader_of(source, 3), asked)
}

#[test]
fn each_error_comes_at_its_batch_and_is_not_counted() {
    let (mut loader, asked) = calling(|step| match step {
        1 => Ok(Some(-5)),
        3 => Err(error!(Io, "planted")),
        5 => Ok(None),
        _ => Ok(Some(step as i64)),
    });
    assert_eq!(take(&mut loader, 1), [(0, 0)]);
    assert_eq!(*asked.borrow(), [0, 1, 2, 3]);
    assert_fails(next(&mut loader), ErrorKind::BadId, &["batch 1: table 'x': ids[0] is -5"]);
    assert_eq!((loader.place().step, loader.failed_step()), (1, Some(1)));
    assert_eq!(take(&mut loader, 1), [(2, 0)]);
    assert_eq!((loader.place().step, loader.failed_step()), (3, None));
    assert_fails(next(&mut loader), ErrorKind::Io, &["batch 3: planted"]);
    assert_eq!(*asked.borrow(), [0, 1, 2, 3], "a source that failed is left alone until then");
    assert_eq!(take(&mut loader, usize::MAX), [(4, 0)]);
    assert_eq!(*asked.borrow(), [0, 1, 2, 3, 4, 5]);
    assert_eq!((loader.place().epoch, loader.place().step), (1, 0));
}

#[test]
fn an_interrupt_in_the_source_comes_at_once_and_loses_no_batch() {
    let mut interrupted = false;
    let (mut loader, _) = calling(move |step| {
        if step == 2 && !std::mem::replace(&mut interrupted, true) {
            return Err(error!(Cancelled, "interrupted"));
        }
        Ok((step < 4).then_some(step as i64))
    });
    assert_fails(next(&mut loader), ErrorKind::Cancelled, &["interrupted"]);
    assert_eq!(loader.failed_step(), None);
    assert_eq!(take(&mut loader, usize::MAX), [(0, 0), (1, 0), (2, 0), (3, 0)]);
}

#[test]
fn a_callback_resumes_at_its_step_and_refuses_a_samplers_state() {
    let (mut loader, _) = calling(|step| Ok(Some(step as i64)));
    loader.set_epoch(4);
    take(&mut loader, 6);
    let (mut resumed, _) = calling(|step| Ok(Some(step as i64)));
    resumed.restore(loader.save().unwrap().as_bytes()).unwrap();
    assert_eq!((take(&mut resumed, 1), resumed.place().epoch), (vec![(6, 0)], 4));

    let foreign = grouped(options(Order::Elastic, 8, 1, 0)).save(Place::default()).unwrap();
    assert_fails(
        resumed.restore(foreign.as_bytes()),
        ErrorKind::InvalidArgument,
        &["from a callback"],
    );
    assert_eq!(take(&mut resumed, 1), [(7, 0)]);
}

#[test]
fn each_table_may_have_its_own_ids_and_batches_outlive_all_else() {
    let source = CallbackSource(Box::new(|_epoch, step, ids| {
        for (table, ids) in ids.iter_mut().enumerate().take(2 - step.min(2) as usize) {
            *ids = Some(Arc::new(BatchIds::copy_of(&vector(&[1, 2][table..])).unwrap()));
        }
        Ok(())
    }));
    let mut loader = loader_of(source, 2);
    let second = table(7);
    let watched = Arc::downgrade(&second);
    loader.add(LoaderTable::local(second, None)).unwrap();
    let batches = loader.next(Stream::LEGACY).unwrap().unwrap();
    assert_fails(next(&mut loader), ErrorKind::InvalidArgument, &["but not for table 1"]);
    let late = loader.add(LoaderTable::local(table(1), None));
    assert_fails(late, ErrorKind::InvalidArgument, &["before the first batch"]);

    drop(loader);
    assert_eq!(watched.strong_count(), 0);
    assert_eq!([rows(&batches[0]), rows(&batches[1])], [&[10, 20][..], &[14]]);
}
