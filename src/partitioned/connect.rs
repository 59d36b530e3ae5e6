//! Makes a partitioned store together with the other ranks.
//!
//! Each rank checks its own tables and binds its listener. All then share a [`ConnectMessage`],
//! from which each checks that the ranks agree, and learns the job's token and public keys. Ranks
//! on one host then share IPC handles, and map each other's stores. A rank that fails at any step
//! says so in the next collective, so all ranks fail together.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::book::MAX_PARTITIONS;
use super::catalog::{Catalog, Peer, RankInfo};
use super::credentials::{self, Credentials, PrivateKey, PublicKey, TlsKeys};
use super::exchange::Exchanger;
use super::folders;
use super::folders::SplitTable;
use super::grpc::{self, FetchListener};
use super::names::{ensure_distinct, listed};
use super::store::Partitioned;
use super::table::PartitionedTable;
use crate::comm::{Comm, Communicator};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::host::descriptor;
use crate::host::log::fallback;
use crate::table::Store;

/// How a rank joins a [`Partitioned`] store.
///
/// ```
/// let mut options = rowfeed::PartitionedOptions::default();
/// // Other machines can fetch from this rank only if it listens.
/// options.listen = Some("10.0.0.7:0");
/// assert!(options.encrypt);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PartitionedOptions<'a> {
    /// The partition that this rank holds. `None` is the one that is numbered as the rank is.
    pub partition: Option<usize>,
    /// The address at which this rank answers fetches, as `host:port`. Port 0 is any free one. By
    /// default it answers none.
    pub listen: Option<&'a str>,
    /// Whether the rows of ranks on this machine are mapped and read in place. The default is
    /// `true`.
    pub map_same_host: bool,
    /// Whether fetches use TLS. The default is `true`.
    pub encrypt: bool,
}

impl Default for PartitionedOptions<'_> {
    fn default() -> Self {
        Self { partition: None, listen: None, map_same_host: true, encrypt: true }
    }
}

/// What each rank tells all others.
#[derive(Serialize, Deserialize)]
struct ConnectMessage {
    info: RankInfo,
    /// The kernel's boot id, which the containers of one machine share.
    host: Option<String>,
    /// Whether the rank listens on a loopback address.
    loopback: bool,
    map_same_host: bool,
    /// Each table's name, and a description of its rows.
    schema: Vec<(String, String)>,
    /// Identifies the split that the tables were loaded from, if they were.
    split: Option<String>,
    /// `None` if the rank does not encrypt.
    key: Option<PublicKey>,
    /// Rank 0's token and job id become those of all ranks.
    token: u128,
    job: u32,
}

impl ConnectMessage {
    fn can_map(&self, other: &Self) -> bool {
        let same_host = self.host.is_some() && self.host == other.host;
        let both_allow = self.map_same_host && other.map_same_host;
        same_host && both_allow && self.info.partition != other.info.partition
    }

    /// The rank as `other` sees it. Its loopback address leads elsewhere on another host.
    fn seen_by(&self, other: &Self) -> RankInfo {
        let reachable = !self.loopback || self.host == other.host;
        let address = if reachable { self.info.address.clone() } else { None };
        RankInfo { address, ..self.info }
    }
}

/// All that a rank can do before it hears from the others.
struct LocalSetup {
    tables: Vec<PartitionedTable>,
    listener: Option<FetchListener>,
    private_key: Option<PrivateKey>,
    message: ConnectMessage,
}

impl LocalSetup {
    fn new(
        rank: usize,
        mut tables: Vec<PartitionedTable>,
        options: PartitionedOptions,
    ) -> Result<Self> {
        let partition = options.partition.unwrap_or(rank);
        ensure!(
            partition < MAX_PARTITIONS,
            InvalidArgument,
            "partition is {partition}, but partitions are numbered below {MAX_PARTITIONS}"
        );
        tables.sort_by(|a, b| a.name.cmp(&b.name));
        ensure_distinct(tables.iter().map(|table| table.name.as_str()))?;
        for table in &tables {
            table.ensure_global_ids(partition)?;
        }
        let listener = options.listen.map(FetchListener::bind).transpose()?;
        let (address, loopback) = match &listener {
            Some(listener) => listener.address().map(|(text, loopback)| (Some(text), loopback))?,
            None => (None, false),
        };
        let private_key =
            if options.encrypt { Some(credentials::new_private_key()?) } else { None };
        let schema = tables.iter().map(|table| (table.name.clone(), table.describe_rows()));
        let message = ConnectMessage {
            info: RankInfo { rank, partition, address },
            host: descriptor::open(|| fs::read_to_string("/proc/sys/kernel/random/boot_id")).ok(),
            loopback,
            map_same_host: options.map_same_host,
            schema: schema.collect(),
            split: None,
            key: private_key.as_ref().map(grpc::public_key),
            token: credentials::random()?,
            job: credentials::random()? as u32,
        };
        Ok(Self { tables, listener, private_key, message })
    }
}

impl Partitioned {
    /// Collective. Joins each rank's part of the same tables into one store.
    pub fn new(
        tables: Vec<PartitionedTable>,
        comm: &Comm,
        options: PartitionedOptions,
    ) -> Result<Arc<Self>> {
        Self::new_or_decline(&comm.communicator(), Ok((tables, options))).map(Arc::new)
    }

    /// Collective. Opens this rank's share of the folders that [`split`](Self::split) wrote to
    /// `path`.
    pub fn open(
        path: impl AsRef<Path>,
        comm: &Comm,
        options: PartitionedOptions,
    ) -> Result<Arc<Self>> {
        Self::open_or_decline(&comm.communicator(), Ok((path.as_ref(), options))).map(Arc::new)
    }

    /// Writes one folder for each partition under `path`: all of them, or none. Each partition also
    /// gets the `cache_rows` hottest rows of the others, in each table that has a hotness.
    pub fn split(tables: &[SplitTable], cache_rows: usize, path: impl AsRef<Path>) -> Result<()> {
        folders::split(tables, cache_rows, path.as_ref())
    }

    /// [`Self::new`]. A rank whose arguments could not be read joins with that error.
    pub(crate) fn new_or_decline(
        comm: &Arc<dyn Communicator>,
        arguments: Result<(Vec<PartitionedTable>, PartitionedOptions)>,
    ) -> Result<Self> {
        let setup =
            arguments.and_then(|(tables, options)| LocalSetup::new(comm.rank(), tables, options));
        connect(comm, setup)
    }

    /// The same for [`Self::open`].
    pub(crate) fn open_or_decline(
        comm: &Arc<dyn Communicator>,
        arguments: Result<(&Path, PartitionedOptions)>,
    ) -> Result<Self> {
        let setup = arguments.and_then(|(path, options)| {
            let (partition, folder) = match options.partition {
                Some(partition) => (partition, folders::load(path, partition)?),
                None => folders::shares::load_share(path, comm.rank(), comm.size())?,
            };
            let options = PartitionedOptions { partition: Some(partition), ..options };
            let mut setup = LocalSetup::new(comm.rank(), folder.tables, options)?;
            setup.message.split = Some(folder.split);
            Ok(setup)
        });
        connect(comm, setup)
    }
}

fn connect(comm: &Arc<dyn Communicator>, setup: Result<LocalSetup>) -> Result<Partitioned> {
    let (_turn, setup) = comm.begin("connect", setup)?;
    let LocalSetup { tables, listener, private_key, message } = setup;
    let all = comm.share(Ok(message))?;
    compare_splits(&all)?;
    compare_schemas(&all)?;
    let public = public_keys(&all)?;
    let keys = private_key.map(|private| TlsKeys { private, public });
    let mine = &all[comm.rank()];

    let exported = match all.iter().any(|other| other.can_map(mine)) {
        true => tables.iter().map(|table| table.store.export()).collect(),
        false => Ok(Vec::new()),
    };
    let handles = comm.share(exported)?;

    let joined = choose_peers(&all, mine, &handles).and_then(|peers| {
        let catalog = Catalog::new(tables, mine.info.clone(), peers);
        let credentials = Credentials::new(all[0].token, keys);
        let exchanger = Exchanger::new(comm.clone(), all[0].job)?;
        let parts =
            Partitioned::from_catalog(catalog, credentials, mine.map_same_host, Some(exchanger));
        if let Some(listener) = listener {
            parts.network.serve(listener, &parts.catalog, &parts.credentials)?;
        }
        Ok(parts)
    });
    // No rank may go on, and perhaps free its stores, before all have mapped them.
    let parts = comm.agree(joined)?;
    comm.expect_exchanges();
    Ok(parts)
}

/// Every rank's, or none. A rank that did not encrypt would give away the others' token and rows.
fn public_keys(all: &[ConnectMessage]) -> Result<Vec<PublicKey>> {
    let with_key = all.iter().position(|other| other.key.is_some());
    let without_key = all.iter().position(|other| other.key.is_none());
    match with_key.zip(without_key) {
        None => Ok(all.iter().filter_map(|other| other.key.clone()).collect()),
        Some((on, off)) => Err(error!(
            InvalidArgument,
            "ranks must agree on encrypt, but it is on for rank {on} and off for rank {off}"
        )),
    }
}

fn compare_splits(all: &[ConnectMessage]) -> Result<()> {
    let mut loaded = all.iter().filter_map(|one| Some((one.info.rank, one.split.as_ref()?)));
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

fn compare_schemas(all: &[ConnectMessage]) -> Result<()> {
    let first = &all[0].schema;
    for (rank, ConnectMessage { schema, .. }) in all.iter().enumerate() {
        let expected = first.iter().map(|(name, _)| name.as_str());
        let found = schema.iter().map(|(name, _)| name.as_str());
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

/// One peer for each other partition. `handles` has each rank's IPC handles, one for each table.
fn choose_peers(
    all: &[ConnectMessage],
    mine: &ConnectMessage,
    handles: &[Vec<Vec<u8>>],
) -> Result<Vec<Peer>> {
    let mut replicas = BTreeMap::<usize, Vec<&ConnectMessage>>::new();
    for other in all.iter().filter(|other| other.info.partition != mine.info.partition) {
        replicas.entry(other.info.partition).or_default().push(other);
    }
    replicas.into_values().map(|replicas| choose_peer(replicas, mine, handles)).collect()
}

/// Of the ranks that hold one partition, one that can be mapped, or else one that listens.
fn choose_peer(
    mut replicas: Vec<&ConnectMessage>,
    mine: &ConnectMessage,
    handles: &[Vec<Vec<u8>>],
) -> Result<Peer> {
    // The ranks that hold other partitions take the replicas round robin, to share the load.
    let below = replicas.iter().filter(|replica| replica.info.rank < mine.info.rank).count();
    let first = (mine.info.rank - below) % replicas.len();
    replicas.rotate_left(first);
    for replica in replicas.iter().filter(|replica| mine.can_map(replica)) {
        let rank = replica.info.rank;
        match handles[rank].iter().map(|handle| Store::import(handle)).collect() {
            Ok(stores) => return Ok(Peer { info: replica.seen_by(mine), mapped: Some(stores) }),
            // It runs as another user, or in another container.
            Err(Error { kind: ErrorKind::StaleHandle, message }) => fallback!(
                "rank {rank} is on this host, but its rows cannot be mapped, so they come over the \
                 network: {message}"
            ),
            Err(error) => return Err(error),
        }
    }
    let seen = replicas.iter().map(|replica| replica.seen_by(mine));
    let info = seen.min_by_key(|info| info.address.is_none()).expect("a listed partition is held");
    Ok(Peer { info, mapped: None })
}
