//! Background lookups in a file and in memory, and the bounds of the queue of reads.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use super::disk_reads::{DiskRead, MAX_READS, MAX_ROWS, ReadQueue};
use super::*;
use crate::array::{Array, ArrayMut};
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output};
use crate::error::{ErrorKind, Result};
use crate::fuzz::assert_fails;
use crate::table::{PlannedGather, Table, Tensor};

const ROWS: usize = 5000;

/// A table whose row `i` is `10 * i`.
fn in_memory() -> Arc<Table> {
    let values = Vec::from_iter((0..ROWS as i64).map(|row| 10 * row));
    Tensor::copy(&Array::from_slice("rows", &values, &[ROWS])).unwrap().into()
}

/// The same in a file.
fn in_file() -> (Arc<Table>, tempfile::NamedTempFile) {
    let mut file = tempfile::Builder::new().suffix(".npy").tempfile().unwrap();
    let header = format!("{{'descr': '<i8', 'fortran_order': False, 'shape': ({ROWS},), }}");
    file.write_all(b"\x93NUMPY\x01\x00\x76\x00").unwrap();
    file.write_all(format!("{header:<117}\n").as_bytes()).unwrap();
    let values = Vec::from_iter((0..ROWS as i64).map(|row| 10 * row));
    file.write_all(bytemuck::cast_slice(&values)).unwrap();
    (Tensor::open(file.path(), None).unwrap().into(), file)
}

fn vector(ids: &[i64]) -> Array<'_> {
    Array::from_slice("ids", ids, &[ids.len()])
}

fn start(table: &Arc<Table>, ids: &[i64]) -> Result<Fetch> {
    gather_async(table.clone(), &Input::Host(vector(ids)), &Default::default(), Stream::LEGACY)
}

fn read_into(fetch: &Fetch, rows: &mut [i64]) -> Result<()> {
    let shape = [rows.len()];
    fetch.read(Output::Host(ArrayMut::from_slice("out", rows, &shape)), Stream::LEGACY)
}

#[test]
fn more_fetches_than_the_queue_holds_all_give_their_rows() {
    let (table, _file) = in_file();
    let ids = 0..3 * MAX_READS as i64;
    let fetches = Vec::from_iter(ids.map(|id| start(&table, &[id, 4999 - id]).unwrap()));
    drop(table);
    let queue = FetchQueue::new();
    for (tag, fetch) in fetches.iter().enumerate() {
        queue.add(fetch, tag as u64).unwrap();
    }
    for _ in &fetches {
        let id = queue.take(Duration::MAX).unwrap().unwrap() as i64;
        let mut rows = [0; 2];
        read_into(&fetches[id as usize], &mut rows).unwrap();
        assert_eq!(rows, [10 * id, 49990 - 10 * id]);
    }
    assert_eq!(queue.take(Duration::ZERO).unwrap(), None);
}

#[test]
fn a_lookup_in_memory_is_done_at_once_and_a_bad_id_fails_at_once() {
    let fetch = start(&in_memory(), &[7]).unwrap();
    assert!(fetch.wait(Duration::ZERO).unwrap());
    assert_fails(
        read_into(&fetch, &mut [0; 2]),
        ErrorKind::InvalidArgument,
        &["out has shape [2]"],
    );

    let (table, _file) = in_file();
    assert_fails(start(&table, &[0, 5000]), ErrorKind::BadId, &["ids[1] is 5000"]);
    let prefetched = prefetch(table, &Input::Host(vector(&[-1])), Stream::LEGACY);
    assert_fails(prefetched, ErrorKind::BadId, &["ids[0] is -1"]);
}

#[test]
fn a_failed_read_names_the_file_and_leaves_the_output_alone() {
    let (table, file) = in_file();
    file.as_file().set_len(200).unwrap();
    let mut rows = [-1];
    let failure = start(&table, &[4000]).and_then(|fetch| read_into(&fetch, &mut rows));
    assert!(failure.unwrap_err().message.contains(file.path().to_str().unwrap()));
    assert_eq!(rows, [-1]);
}

#[test]
fn a_cancelled_fetch_writes_nothing_and_its_read_is_not_made() {
    let replies = Replies::new(1);
    let sender = replies.sender(0);
    let gather = PlannedGather::new(in_memory(), &vector(&[3]), &Default::default()).unwrap();
    let fetch = Fetch::new(Box::new(gather), replies);
    assert!(!fetch.wait(Duration::ZERO).unwrap());
    fetch.cancel().unwrap();
    assert_fails(
        sender.while_awaited(&|| panic!("it has run")),
        ErrorKind::Cancelled,
        &["interrupted"],
    );
    let mut rows = [-1];
    assert_fails(read_into(&fetch, &mut rows), ErrorKind::Cancelled, &["the fetch was cancelled"]);
    assert_eq!(rows, [-1]);
}

#[test]
fn the_queue_is_bounded_and_unwanted_reads_give_up_their_places() {
    let mut queue = ReadQueue::default();
    let mut gather = PlannedGather::new(in_memory(), &vector(&[3]), &Default::default()).unwrap();
    let replies = Replies::new(1);
    queue.waiting.push_back(DiskRead::new(&gather, Some(replies.sender(0))));
    while queue.make_room() {
        queue.waiting.push_back(DiskRead::new(&gather, None));
    }
    assert_eq!(queue.waiting.len(), MAX_READS);
    drop(replies.sender(0));
    assert!(queue.make_room());

    gather.rows = Arc::new(vec![0; MAX_ROWS]);
    queue.waiting.push_front(DiskRead::new(&gather, None));
    queue.waiting.truncate(1);
    assert!(!queue.make_room());
    drop(gather);
    assert!(queue.make_room() && queue.waiting.is_empty());
}
