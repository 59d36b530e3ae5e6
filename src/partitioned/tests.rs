//! Random jobs on ranks that are threads, against the table that they spread.

use std::ptr::null_mut;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::array::{Array, ArrayMut};
use crate::comm::{Communicator, threads};
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output};
use crate::error::Kind;
use crate::table::StoreOptions;
use crate::table::Tensor;

pub(super) fn rows_of(ids: &[i64], width: usize) -> Vec<u8> {
    ids.iter().flat_map(|&id| (0..width).map(move |i| (id as usize + 41 * i) as u8)).collect()
}

/// A table whose store has the ids in `held`, in two shards.
pub(super) fn part(name: &str, width: usize, held: &[i64], owners: &[i64]) -> Part {
    let shard = |ids: &[i64]| {
        Tensor::copy(&Array::from_slice("rows", &rows_of(ids, width), &[ids.len(), width])).unwrap()
    };
    let (first, second) = held.split_at(held.len() / 3);
    let rows = Tensor::concat(&[&shard(first), &shard(second)]).unwrap();
    let ids = Some(Array::from_slice("ids", held, &[held.len()]));
    let store = Store::new(&rows, &StoreOptions { ids, ..Default::default() }).unwrap();
    let book = Book::from_owners(&Array::from_slice("book", owners, &[owners.len()])).unwrap();
    Part { name: name.into(), store: store, book, split: None }
}

impl Partitioned {
    /// Looks up a few ids of each table, one by one, unless any could be sent to an address.
    pub(crate) fn read_without_network(self: &Arc<Self>) -> Result<()> {
        let offline = self.peers.iter().all(|peer| peer.member.address.is_none());
        self.tables.iter().filter(|_| offline).try_for_each(|table| {
            crate::fuzz::read_rows_by(&table.store, |ids, out| {
                self.fetch(&table.name, ids, Duration::MAX)?.read(Output::Host(out), Stream::LEGACY)
            })
        })
    }
}

const IDS: i64 = 40;
const TABLES: [(&str, usize); 3] = [("wide", 70), ("empty", 0), ("narrow", 3)];

#[derive(Clone, Debug)]
struct RankSpec {
    partition: usize,
    maps: bool,
    /// An id of the rank's own that its store lacks.
    lost: Option<i64>,
    cached: Vec<i64>,
    /// Ids that its book gives to another partition than the others' do.
    misfiled: Vec<(usize, i64)>,
    asked: [Vec<i64>; 3],
}

fn rank_spec() -> impl Strategy<Value = RankSpec> {
    use prop::collection::vec;
    let faults = (prop::option::weighted(0.1, 0..IDS), vec((0..IDS as usize, 0..3i64), 0..2));
    (0..3usize, any::<bool>(), faults, vec(0..IDS, 0..20), prop::array::uniform3(vec(0..IDS, 0..9)))
        .prop_map(|(partition, maps, (lost, misfiled), cached, asked)| RankSpec {
            partition,
            maps,
            lost,
            cached,
            misfiled,
            asked,
        })
}

fn exchange(comm: Arc<dyn Communicator>, spec: &RankSpec, partitions: usize) -> Result<()> {
    // The first ranks cover the partitions, and the others double up.
    let rank = comm.rank();
    let partition = if rank < partitions { rank } else { spec.partition % partitions };
    let mut owners = Vec::from_iter((0..IDS).map(|id| id % partitions as i64));
    let holds = |id: &i64| owners[*id as usize] == partition as i64 || spec.cached.contains(id);
    let held = Vec::from_iter((0..IDS).rev().filter(holds).filter(|&id| Some(id) != spec.lost));
    spec.misfiled.iter().for_each(|&(id, owner)| owners[id] = owner);
    let tables = TABLES.map(|(name, width)| part(name, width, &held, &owners));
    let options = Options { partition, listen: None, map_same_host: spec.maps, encrypt: true };
    let parts = Partitioned::connect(&comm, Ok((tables.into(), options))).unwrap();

    let mut outs = [0, 1, 2].map(|i| vec![0xee_u8; spec.asked[i].len() * TABLES[i].1]);
    let lookups =
        TABLES.iter().zip(&spec.asked).zip(&mut outs).map(|((&(name, width), ids), out)| {
            let out = ArrayMut::from_slice("out", out, &[ids.len(), width]);
            Lookup {
                name,
                ids: Input::Host(Array::from_slice("ids", ids, &[ids.len()])),
                out: Output::Host(out),
            }
        });
    let outcome = parts.exchange(Ok(lookups.collect()), null_mut());
    for ((out, ids), (_, width)) in outs.iter().zip(&spec.asked).zip(TABLES) {
        assert_eq!(*out, if outcome.is_ok() { rows_of(ids, width) } else { vec![0xee; out.len()] });
    }
    parts.exchange(Ok(Vec::new()), null_mut()).expect("the next call works");
    outcome
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn all_ranks_get_the_right_rows_or_all_get_the_same_error(
        specs in prop::collection::vec(rank_spec(), 1..6),
        partitions in 1..4usize,
    ) {
        let partitions = partitions.min(specs.len());
        let run = |comm: Arc<threads::Rank>| exchange(comm.clone(), &specs[comm.rank()], partitions);
        let errors = Vec::from_iter(threads::run(specs.len(), run).into_iter().map(Result::err));
        let sound = specs.iter().all(|spec| spec.lost.is_none() && spec.misfiled.is_empty());
        for error in &errors {
            let described = |error: &crate::error::Error| (error.kind, error.message.clone());
            prop_assert_eq!(error.as_ref().map(described), errors[0].as_ref().map(described));
            prop_assert!(error.as_ref().is_none_or(|error| !sound && error.kind == Kind::BadId));
        }
    }

    #[test]
    fn a_book_of_ranges_agrees_with_a_search(mut bounds in prop::collection::vec(0..30i64, 2..8)) {
        bounds.sort_unstable();
        let ids = Vec::from_iter((-2..32).chain([i64::MIN, i64::MAX]));
        let owner = |id| bounds.windows(2).position(|ends| (ends[0]..ends[1]).contains(id));
        let expected = Vec::from_iter(ids.iter().map(|id| owner(id).map_or(-1, |p| p as i64)));
        prop_assert_eq!(Book::from_bounds(&bounds).unwrap().owners(&ids).unwrap(), expected);
    }
}
