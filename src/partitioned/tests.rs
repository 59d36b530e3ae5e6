//! Jobs whose ranks are threads, checked against the table that they spread.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Book, ExchangeLookup, Partitioned, PartitionedOptions, PartitionedTable};
use crate::array::{Array, ArrayMut};
use crate::comm::{Comm, Communicator, threads};
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output};
use crate::error::{Error, ErrorKind, Result};
use crate::fuzz::assert_fails;
use crate::table::{Store, StoreOptions, Tensor};

/// Ranks that map nothing, and so reach each other's rows only through the communicator.
pub(super) const NETWORK: PartitionedOptions =
    PartitionedOptions { partition: None, listen: None, map_same_host: false, encrypt: true };
const MAPPED: PartitionedOptions = PartitionedOptions { map_same_host: true, ..NETWORK };
/// Most tables here have this many ids, and rows of this many bytes.
const IDS: i64 = 40;
const WIDTH: usize = 100;

pub(super) fn rows_of(ids: &[i64], width: usize) -> Vec<u8> {
    ids.iter().flat_map(|&id| (0..width).map(move |i| (id as usize + 41 * i) as u8)).collect()
}

pub(super) fn book_of(owners: &[i64]) -> Book {
    Book::new(Input::Host(Array::from_slice("book", owners, &[owners.len()]))).unwrap()
}

/// A store of these ids, in two shards.
fn store_of(held: &[i64], width: usize) -> Store {
    let shard = |ids: &[i64]| {
        Tensor::copy(&Array::from_slice("rows", &rows_of(ids, width), &[ids.len(), width])).unwrap()
    };
    let (first, second) = held.split_at(held.len() / 3);
    let rows = Tensor::concat(&[&shard(first), &shard(second)]).unwrap();
    let ids = Some(Array::from_slice("ids", held, &[held.len()]));
    Store::new(&rows, &StoreOptions { ids, ..Default::default() }).unwrap()
}

pub(super) fn table(name: &str, width: usize, held: &[i64], owners: &[i64]) -> PartitionedTable {
    PartitionedTable::new(name, store_of(held, width), book_of(owners))
}

/// The ids are dealt to the partitions like cards.
fn owners(partitions: usize) -> Vec<i64> {
    Vec::from_iter((0..IDS).map(|id| id % partitions as i64))
}

fn owned_by(partition: usize, partitions: usize) -> Vec<i64> {
    Vec::from_iter((partition as i64..IDS).step_by(partitions))
}

/// One partition of the table "x".
fn dealt(partition: usize, partitions: usize) -> PartitionedTable {
    table("x", WIDTH, &owned_by(partition, partitions), &owners(partitions))
}

/// What `work` returns on each rank. The communicators count their traffic.
pub(super) fn on_ranks<T: Send>(
    ranks: usize,
    work: impl Fn(&Arc<dyn Communicator>) -> T + Sync,
) -> Vec<T> {
    threads::run(ranks, |rank| {
        work(&Comm::with_engine(Arc::into_inner(rank).unwrap()).communicator())
    })
}

fn connect(
    comm: &Arc<dyn Communicator>,
    table: PartitionedTable,
    options: PartitionedOptions,
) -> Partitioned {
    Partitioned::new_or_decline(comm, Ok((vec![table], options))).unwrap()
}

/// Exchanges rows of the table "x", whose elements are bytes.
pub(super) fn exchange(parts: &Partitioned, ids: &[i64]) -> Result<Vec<u8>> {
    let width = parts.table("x")?.shape[1];
    let mut rows = vec![0; ids.len() * width];
    let lookup = ExchangeLookup {
        name: "x",
        ids: Input::Host(Array::from_slice("ids", ids, &[ids.len()])),
        options: Default::default(),
        out: Output::Host(ArrayMut::from_slice("out", &mut rows, &[ids.len(), width])),
    };
    parts.exchange_or_decline(Ok(vec![lookup]), null_mut())?;
    Ok(rows)
}

fn assert_exchanges(parts: &Partitioned, ids: &[i64]) {
    let width = parts.table("x").unwrap().shape[1];
    assert!(exchange(parts, ids).unwrap() == rows_of(ids, width));
}

impl Partitioned {
    /// Looks up a few ids of each table, one by one, unless any could be sent to an address.
    pub(crate) fn read_without_network(self: &Arc<Self>) -> Result<()> {
        if self.catalog.peers.iter().any(|peer| peer.info.address.is_some()) {
            return Ok(());
        }
        for table in self.tables() {
            crate::fuzz::read_rows_by(&table.store, |ids, out| {
                let ids = Input::Host(ids);
                let fetch = self.fetch(
                    &table.name,
                    &ids,
                    &Default::default(),
                    Duration::MAX,
                    Stream::LEGACY,
                )?;
                fetch.read(Output::Host(out), Stream::LEGACY)
            })?;
        }
        Ok(())
    }
}

#[test]
fn a_duplicate_id_crosses_the_network_once() {
    on_ranks(2, |comm| {
        let parts = connect(comm, dealt(comm.rank(), 2), NETWORK);
        let received = |ids: &[i64]| {
            let before = comm.traffic().received;
            assert_exchanges(&parts, ids);
            (comm.traffic().received - before) as usize
        };
        let theirs = owned_by(1 - comm.rank(), 2);
        let once = received(&theirs);
        assert_eq!(received(&theirs.repeat(50)), once);
        assert_eq!((once - received(&[])) / WIDTH, theirs.len());
    });
}

#[test]
fn an_exchange_takes_more_collectives_only_as_it_outgrows_its_buffers() {
    let cases = [(0, 1, 1), (9, 1, 2), (2000, 1, 3), (3, 3 << 20, 3), (1_100_000, 1, 4)];
    for (rows, width, collectives) in cases {
        let ids = Vec::from_iter((0..rows).rev());
        on_ranks(2, |comm| {
            let held = Vec::from_iter(0..rows * comm.rank() as i64);
            let shape = [held.len(), width];
            let tensor = Tensor::copy(&Array::from_slice("rows", &rows_of(&held, width), &shape));
            let store = Store::new(&tensor.unwrap(), &StoreOptions::default()).unwrap();
            let book = Book::new_ranges(&[0, 0, rows]).unwrap();
            let parts = connect(comm, PartitionedTable::new("x", store, book), NETWORK);
            let before = comm.traffic().calls;
            assert_exchanges(&parts, &ids);
            assert_eq!(comm.traffic().calls - before, collectives, "{rows} rows");
        });
    }
}

#[test]
fn cached_rows_are_served_locally_and_books_may_differ() {
    let cached = owned_by(2, 3);
    for options in [NETWORK, MAPPED] {
        let counts = on_ranks(3, |comm| {
            let mut held = owned_by(comm.rank(), 3);
            let mut owners = owners(3);
            match comm.rank() {
                // It asks the cache, and not the owner.
                0 => cached.iter().for_each(|&id| owners[id as usize] = 1),
                1 => held.extend(&cached),
                _ => {}
            }
            let parts = connect(comm, table("x", WIDTH, &held, &owners), options);
            assert_exchanges(&parts, &cached);
            [parts.catalog.counters.local.get(), parts.catalog.counters.served.get()]
        });
        let all = cached.len() as u64;
        let served = if options.map_same_host { 0 } else { all };
        assert_eq!(counts, [[0, 0], [all, served], [all, 0]]);
    }
}

#[test]
fn a_wrong_book_gives_an_error_and_never_a_wrong_row() {
    for options in [NETWORK, MAPPED] {
        on_ranks(3, |comm| {
            let mut owners = owners(3);
            owners[17] = if comm.rank() == 0 { 1 } else { 2 };
            let table = table("x", WIDTH, &owned_by(comm.rank(), 3), &owners);
            let parts = connect(comm, table, options);
            let causes = ["rank 0", "rank 1", " 17", "does not hold it"];
            assert_fails(exchange(&parts, &[0, 17]), ErrorKind::BadId, &causes);
            assert_exchanges(&parts, &owned_by(1, 3));
        });
    }
}

#[test]
fn several_ranks_may_hold_one_partition_and_share_its_load() {
    for partitions in [[0, 0, 1, 1], [0, 1, 0, 1]] {
        for (options, served) in [(NETWORK, 20), (MAPPED, 0)] {
            on_ranks(4, |comm| {
                let partition = partitions[comm.rank()];
                let options = PartitionedOptions { partition: Some(partition), ..options };
                let parts = connect(comm, dealt(partition, 2), options);
                assert_exchanges(&parts, &Vec::from_iter(0..IDS));
                assert_eq!(parts.catalog.counters.served.get(), served);
            });
        }
    }
}

#[test]
fn one_rank_can_opt_out_of_mapping() {
    let mapped = on_ranks(3, |comm| {
        let options = if comm.rank() == 2 { NETWORK } else { MAPPED };
        let parts = connect(comm, dealt(comm.rank(), 3), options);
        assert_exchanges(&parts, &Vec::from_iter(0..IDS));
        parts.catalog.counters.mapped.get() as usize
    });
    assert_eq!(mapped, [owned_by(1, 3).len(), owned_by(0, 3).len(), 0]);
}

#[test]
fn a_bad_id_on_one_rank_is_named_on_all_and_the_next_exchange_works() {
    let mistakes = [
        (IDS, "ids[1] is 40, but the book covers only the 40 ids from 0"),
        (-1, "ids[1] is -1, but the book covers only"),
        (6, "ids[1] is 6, which the book gives to partition 9, but no rank holds that"),
        (8, "ids[1] is 8, to which the book gives no owner"),
    ];
    on_ranks(2, |comm| {
        let mut owners = owners(2);
        owners[6] = 9;
        owners[8] = -1;
        let parts = connect(comm, table("x", WIDTH, &owned_by(comm.rank(), 2), &owners), NETWORK);
        for (id, cause) in mistakes {
            let ids = [1, if comm.rank() == 1 { id } else { 0 }];
            assert_fails(exchange(&parts, &ids), ErrorKind::BadId, &["rank 1", "table 'x'", cause]);
            assert_exchanges(&parts, &[0, 1]);
        }
    });
}

#[test]
fn exchanges_on_two_stores_are_not_mistaken_for_each_other() {
    on_ranks(2, |comm| {
        let stores = [(); 2].map(|()| connect(comm, dealt(comm.rank(), 2), MAPPED));
        let outcome = exchange(&stores[comm.rank()], &[1]);
        assert_fails(outcome, ErrorKind::InvalidArgument, &["different partitioned stores"]);
        assert_exchanges(&stores[0], &[1]);
    });
}

#[test]
fn a_mistake_in_connecting_is_named_on_all_ranks() {
    on_ranks(2, |comm| {
        let refused = |tables: Vec<PartitionedTable>, options: PartitionedOptions, cause: &str| {
            let good = (vec![dealt(0, 2)], NETWORK);
            let arguments = if comm.rank() == 1 { (tables, options) } else { good };
            let outcome = Partitioned::new_or_decline(comm, Ok(arguments));
            assert_fails(outcome, ErrorKind::InvalidArgument, &["rank 1", cause]);
        };
        let named = |name, width| table(name, width, &owned_by(1, 2), &owners(2));
        refused(vec![named("z", WIDTH)], NETWORK, "rank 0 has 'x' and rank 1 has 'z'");
        refused(vec![named("x", 5)], NETWORK, "uint8 rows of shape [100] on rank 0");
        refused(vec![dealt(1, 2), dealt(1, 2)], NETWORK, "two tables are named 'x'");
        refused(vec![], NETWORK, "there are no tables");
        refused(
            vec![dealt(1, 2)],
            PartitionedOptions { encrypt: false, ..NETWORK },
            "agree on encrypt",
        );
        let partition = Some(1 << 20);
        refused(
            vec![dealt(1, 2)],
            PartitionedOptions { partition, ..NETWORK },
            "are numbered below",
        );

        let rows = Tensor::copy(&Array::from_slice("rows", &[0u8; 20], &[20, 1])).unwrap();
        let store = Store::new(&rows, &StoreOptions::default()).unwrap();
        let without_ids = PartitionedTable::new("x", store, book_of(&owners(2)));
        refused(vec![without_ids], NETWORK, "owns id 21, but its store has 20 rows and no id map");

        assert_exchanges(&connect(comm, dealt(comm.rank(), 2), NETWORK), &[0, 1]);
    });
}

#[test]
fn consecutive_ids_and_nearly_consecutive_ones() {
    for first in [0, 5, i64::MAX - 99] {
        for other in [40, 41] {
            on_ranks(1, |comm| {
                let mut ids = Vec::from_iter(first..first + 90);
                ids.swap(40, other);
                let book = Book::new_ranges(&[first, first + 90]).unwrap();
                let table = PartitionedTable::new("x", store_of(&ids, 1), book);
                let parts = connect(comm, table, NETWORK);
                ids.reverse();
                assert_exchanges(&parts, &ids);
                for outside in [first - 1, first + 90, i64::MIN] {
                    assert_fails(exchange(&parts, &[outside]), ErrorKind::BadId, &["ids[0]"]);
                }
            });
        }
    }
}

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

fn run_rank(comm: Arc<dyn Communicator>, spec: &RankSpec, partitions: usize) -> Result<()> {
    // The first ranks cover the partitions, and the others double up.
    let rank = comm.rank();
    let partition = if rank < partitions { rank } else { spec.partition % partitions };
    let mut owners = Vec::from_iter((0..IDS).map(|id| id % partitions as i64));
    let holds = |id: &i64| owners[*id as usize] == partition as i64 || spec.cached.contains(id);
    let held = Vec::from_iter((0..IDS).rev().filter(holds).filter(|&id| Some(id) != spec.lost));
    spec.misfiled.iter().for_each(|&(id, owner)| owners[id] = owner);
    let tables = TABLES.map(|(name, width)| table(name, width, &held, &owners));
    let options =
        PartitionedOptions { partition: Some(partition), map_same_host: spec.maps, ..NETWORK };
    let parts = Partitioned::new_or_decline(&comm, Ok((tables.into(), options))).unwrap();

    let mut outs = [0, 1, 2].map(|i| vec![0xee_u8; spec.asked[i].len() * TABLES[i].1]);
    let lookups =
        TABLES.iter().zip(&spec.asked).zip(&mut outs).map(|((&(name, width), ids), out)| {
            let out = ArrayMut::from_slice("out", out, &[ids.len(), width]);
            ExchangeLookup {
                name,
                ids: Input::Host(Array::from_slice("ids", ids, &[ids.len()])),
                options: Default::default(),
                out: Output::Host(out),
            }
        });
    let outcome = parts.exchange_or_decline(Ok(lookups.collect()), null_mut());
    for ((out, ids), (_, width)) in outs.iter().zip(&spec.asked).zip(TABLES) {
        assert_eq!(*out, if outcome.is_ok() { rows_of(ids, width) } else { vec![0xee; out.len()] });
    }
    parts.exchange_or_decline(Ok(Vec::new()), null_mut()).expect("the next call works");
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
        let run = |comm: Arc<threads::Rank>| run_rank(comm.clone(), &specs[comm.rank()], partitions);
        let errors = Vec::from_iter(threads::run(specs.len(), run).into_iter().map(Result::err));
        let sound = specs.iter().all(|spec| spec.lost.is_none() && spec.misfiled.is_empty());
        for error in &errors {
            let described = |error: &Error| (error.kind, error.message.clone());
            prop_assert_eq!(error.as_ref().map(described), errors[0].as_ref().map(described));
            prop_assert!(error.as_ref().is_none_or(|error| !sound && error.kind == ErrorKind::BadId));
        }
    }
}
