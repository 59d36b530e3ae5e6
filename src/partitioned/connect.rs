//! How ranks find each other: they compare schemas, share a token and keys, and map their neighbours.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::book::MAX_PARTITIONS;
use super::borrowed::Borrowed;
use super::credentials::{self, Credentials, Keys, PrivateKey, PublicKey};
use super::exchange::Group;
use super::grpc::{self, Listener, Network};
use super::{Book, Member, Partitioned, Peer, Table, listed};
use crate::comm::Communicator;
use crate::error::{Error, Kind, Result, ensure, error};
use crate::host::descriptor;
use crate::host::log::fallback;
use crate::table::Store;

/// A table as a caller gives it.
pub(crate) struct Part {
    pub(crate) name: String,
    pub(crate) store: Store,
    pub(crate) book: Book,
    /// Identifies the split that the table was loaded from, if it was.
    pub(crate) split: Option<String>,
}

pub(crate) struct Options<'a> {
    pub(crate) partition: usize,
    pub(crate) listen: Option<&'a str>,
    pub(crate) map_same_host: bool,
    pub(crate) encrypt: bool,
}

/// What each rank tells all others.
#[derive(Serialize, Deserialize)]
struct Greeting {
    member: Member,
    /// The kernel's boot id, which the containers of one machine share.
    host: Option<String>,
    loopback: bool,
    maps: bool,
    /// Each table's name, and a description of its rows.
    schema: Vec<(String, String)>,
    split: Option<String>,
    /// `None` if the rank does not encrypt.
    key: Option<PublicKey>,
    /// Rank 0's become the job's.
    token: u128,
    job: u64,
}

impl Greeting {
    fn can_map(&self, other: &Self) -> bool {
        let neighbours = self.host.is_some() && self.host == other.host;
        neighbours && self.maps && other.maps && self.member.partition != other.member.partition
    }

    /// The rank as `other` sees it. Its loopback address leads elsewhere on another host.
    fn seen_by(&self, other: &Self) -> Member {
        let reachable = !self.loopback || self.host == other.host;
        Member { address: self.member.address.clone().filter(|_| reachable), ..self.member }
    }
}

/// All that a rank can do before it hears from the others.
struct Prepared {
    tables: Vec<Table>,
    listener: Option<Listener>,
    private_key: Option<PrivateKey>,
    greeting: Greeting,
}

impl Partitioned {
    /// Collective. A rank whose arguments could not be read joins with that error.
    pub(crate) fn connect(
        comm: &Arc<dyn Communicator>,
        arguments: Result<(Vec<Part>, Options)>,
    ) -> Result<Self> {
        let prepared = arguments.and_then(|(parts, options)| prepare(comm.rank(), parts, &options));
        let (_turn, prepared) = comm.begin("connect", prepared)?;
        let Prepared { tables, listener, private_key, greeting } = prepared;
        let all = comm.share(Ok(greeting))?;
        compare_splits(&all)?;
        compare_schemas(&all)?;
        let public = public_keys(&all)?;
        let keys = private_key.map(|private| Keys { private, public });
        let mine = &all[comm.rank()];

        let mappers = all.iter().any(|other| other.can_map(mine));
        let exported = tables.iter().filter(|_| mappers).map(|table| table.store.export());
        let handles = comm.share(exported.collect::<Result<Vec<_>>>())?;

        let joined = choose_peers(&all, mine, &handles).and_then(|peers| {
            let parts = Self {
                borrowed: Borrowed::of(&tables),
                tables: tables.into(),
                me: mine.member.clone(),
                peers,
                credentials: Credentials::new(all[0].token, keys),
                group: Some(Group::new(comm.clone(), all[0].job)?),
                network: Network::new(),
                counters: Arc::default(),
                closed: false.into(),
            };
            listener.map(|listener| parts.network.serve(listener, &parts)).transpose()?;
            Ok(parts)
        });
        // No rank may go on, and perhaps free its stores, before all have mapped them.
        comm.agree(joined).inspect(|_| comm.expect_exchanges())
    }
}

fn prepare(rank: usize, mut parts: Vec<Part>, options: &Options) -> Result<Prepared> {
    let partition = options.partition;
    ensure!(
        partition < MAX_PARTITIONS,
        InvalidArgument,
        "partition is {partition}, but partitions are numbered below {MAX_PARTITIONS}"
    );
    let split = parts.iter().find_map(|part| part.split.clone());
    parts.sort_by(|a, b| a.name.cmp(&b.name));
    ensure_distinct(parts.iter().map(|part| part.name.as_str()))?;
    let tables = Vec::from_iter(parts.into_iter().map(|p| Table::new(p.name, p.store, p.book)));
    tables.iter().try_for_each(|table| ensure_global_ids(table, partition))?;
    let describe = |table: &Table| {
        let (dtype, shape, codec) = (table.store.dtype(), &table.shape[1..], table.store.codec());
        let storage = codec.map(|codec| format!(" with storage {}", codec.storage().name()));
        (
            table.name.clone(),
            format!("{dtype} rows of shape {shape:?}{}", storage.unwrap_or_default()),
        )
    };
    let listener = options.listen.map(Listener::bind).transpose()?;
    let (address, loopback) = listener.as_ref().map(Listener::address).transpose()?.unzip();
    let private_key = options.encrypt.then(credentials::new_private_key).transpose()?;
    let greeting = Greeting {
        member: Member { rank, partition, address },
        host: descriptor::open(|| fs::read_to_string("/proc/sys/kernel/random/boot_id")).ok(),
        loopback: loopback.unwrap_or(false),
        maps: options.map_same_host,
        schema: tables.iter().map(describe).collect(),
        split,
        key: private_key.as_ref().map(grpc::public_key),
        token: credentials::random()?,
        job: credentials::random()? as u64,
    };
    Ok(Prepared { tables, listener, private_key, greeting })
}

/// Fails unless there is a table, and each has a name of its own.
pub(super) fn ensure_distinct<'a>(names: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut names = Vec::from_iter(names);
    names.sort_unstable();
    ensure!(!names.is_empty(), InvalidArgument, "there are no tables; pass at least one");
    match names.windows(2).find(|pair| pair[0] == pair[1]) {
        None => Ok(()),
        Some(pair) => Err(error!(InvalidArgument, "two tables are named '{}'", pair[0])),
    }
}

/// A partition's rows without their ids would pass for the rows of ids 0, 1, 2 and so on.
fn ensure_global_ids(Table { name, store, book, .. }: &Table, partition: usize) -> Result<()> {
    let rows = store.len();
    if store.has_ids() {
        return Ok(());
    }
    match book.next_id_of(partition, rows)? {
        None => Ok(()),
        Some(id) => Err(error!(
            InvalidArgument,
            "table '{name}': partition {partition} owns id {id}, but its store has {rows} rows and \
             no id map; give the store ids or id2index, so that it is looked up by global id"
        )),
    }
}

/// Every rank's, or none. A rank that did not encrypt would give away the others' token and rows.
fn public_keys(all: &[Greeting]) -> Result<Vec<PublicKey>> {
    let first = |encrypts| all.iter().position(|other| other.key.is_some() == encrypts);
    match first(true).zip(first(false)) {
        None => Ok(all.iter().filter_map(|other| other.key.clone()).collect()),
        Some((on, off)) => Err(error!(
            InvalidArgument,
            "ranks must agree on encrypt, but it is on for rank {on} and off for rank {off}"
        )),
    }
}

fn compare_splits(all: &[Greeting]) -> Result<()> {
    let mut loaded = all.iter().filter_map(|one| Some((one.member.rank, one.split.as_ref()?)));
    let Some((first, expected)) = loaded.next() else { return Ok(()) };
    match loaded.find(|&(_, found)| found != expected) {
        None => Ok(()),
        Some((rank, found)) => Err(error!(
            InvalidArgument,
            "the folders of ranks {first} and {rank} come from different splits ({expected} and \
             {found}); give every host its folder of the same split"
        )),
    }
}

fn compare_schemas(all: &[Greeting]) -> Result<()> {
    let first = &all[0].schema;
    for (rank, Greeting { schema, .. }) in all.iter().enumerate() {
        let [expected, found] =
            [first, schema].map(|schema| schema.iter().map(|table| table.0.as_str()));
        ensure!(
            expected.clone().eq(found.clone()),
            InvalidArgument,
            "ranks must have the same tables, but rank 0 has {} and rank {rank} has {}",
            listed(expected),
            listed(found)
        );
        for ((name, expected), (_, found)) in first.iter().zip(schema) {
            ensure!(
                expected == found,
                InvalidArgument,
                "table '{name}' has {expected} on rank 0, but {found} on rank {rank}"
            );
        }
    }
    Ok(())
}

/// One holder of each other partition: one that can be mapped, or else one that listens.
fn choose_peers(all: &[Greeting], mine: &Greeting, handles: &[Vec<Vec<u8>>]) -> Result<Vec<Peer>> {
    let mut holders = BTreeMap::<usize, Vec<&Greeting>>::new();
    for other in all.iter().filter(|other| other.member.partition != mine.member.partition) {
        holders.entry(other.member.partition).or_default().push(other);
    }
    let choose = |mut holders: Vec<&Greeting>| {
        // The callers, which are the ranks that hold another partition, take the holders in turn.
        let below = holders.iter().filter(|holder| holder.member.rank < mine.member.rank).count();
        let turn = (mine.member.rank - below) % holders.len();
        holders.rotate_left(turn);
        for holder in holders.iter().filter(|holder| mine.can_map(holder)) {
            let import = |handle: &Vec<u8>| Store::import(handle, &[]);
            match handles[holder.member.rank].iter().map(import).collect() {
                Ok(stores) => {
                    return Ok(Peer { member: holder.seen_by(mine), mapped: Some(stores) });
                }
                // It runs as another user, or in another container.
                Err(Error { kind: Kind::StaleHandle, message }) => fallback!(
                    "rank {} is on this host, but its rows cannot be mapped, so they come over the \
                     network: {message}",
                    holder.member.rank
                ),
                Err(error) => return Err(error),
            }
        }
        let members = holders.iter().map(|holder| holder.seen_by(mine));
        let member = members.min_by_key(|member| member.address.is_none());
        Ok(Peer { member: member.expect("a listed partition has a holder"), mapped: None })
    };
    holders.into_values().map(choose).collect()
}
