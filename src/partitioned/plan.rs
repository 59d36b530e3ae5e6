//! The first step of a lookup: decides where each row comes from.
//!
//! The local store is asked first. The ids that it lacks are grouped by the peer that the book
//! names. A mapped peer's store is then asked at once, and for any other peer the distinct ids
//! become one request. Each id ends up with a slot, which names a source and a row of that source.
//! If the lookup can fill the rows of absent ids, such an id's slot is [`ABSENT`].
//!
//! The loops look for an interrupt at `i + 1`, so that a short lookup never pays for a look.

use std::ops::Range;

use super::catalog::Catalog;
use super::table::PartitionedTable;
use crate::array::{Array, Position};
use crate::comm;
use crate::error::{Error, Result, ensure, error};
use crate::host::{arrays, interrupt, memory};
use crate::simd::copy::prefetch;
use crate::table::{ABSENT, GatherOptions, ROW_BITS, RowFormat};

/// Ids to ask one peer for, over the network.
pub(super) struct PeerRequest {
    /// The peer's position in the catalog.
    pub(super) peer: usize,
    /// A range of the plan's remote ids, in which no id comes twice.
    pub(super) ids: Range<usize>,
}

pub(super) enum RowSource {
    Local,
    Mapped {
        peer: usize,
    },
    /// The reply to the next request.
    Remote,
}

pub(super) struct LookupPlan {
    /// The table's position in the catalog.
    pub(super) table: usize,
    /// The shape of the result.
    pub(super) shape: Vec<usize>,
    pub(super) format: RowFormat,
    /// For each id, its source and its row there.
    pub(super) slots: Vec<i64>,
    pub(super) sources: Vec<RowSource>,
    pub(super) requests: Vec<PeerRequest>,
    remote_ids: Vec<i64>,
}

impl LookupPlan {
    /// Checks every id as far as this process can, and decides where its row will come from.
    pub(super) fn new(
        catalog: &Catalog,
        name: &str,
        ids: &Array,
        options: &GatherOptions,
    ) -> Result<Self> {
        let position = catalog.position(name)?;
        Self::route(catalog, position, ids, options)
            .map_err(|error| catalog.tables[position].about(error))
    }

    pub(super) fn ids_of(&self, request: &PeerRequest) -> &[i64] {
        &self.remote_ids[request.ids.clone()]
    }

    fn route(
        catalog: &Catalog,
        position: usize,
        ids: &Array,
        options: &GatherOptions,
    ) -> Result<Self> {
        let table = &catalog.tables[position];
        let format = table.store.format(options)?;
        let ids_shape = ids.shape();
        let ids = arrays::ids(ids)?;
        let most = u32::MAX as usize;
        ensure!(ids.len() < most, InvalidArgument, "one lookup takes fewer than {most} ids");
        // A local row's number is its slot, since the local store is source 0.
        let mut slots = table.store.find_rows(&ids)?;
        let misses = IdsByPeer::new(catalog, table, &ids, ids_shape, &slots, format.fills())?;
        catalog.counters.local.add(misses.local_count);

        let mut sources = vec![RowSource::Local];
        let mut requests = Vec::new();
        let mut remote_ids = memory::zeroed(misses.ids.len(), "ids")?;
        let mut remote_count = 0;
        for (peer, group) in misses.groups() {
            let ids = &misses.ids[group.clone()];
            let indices = &misses.indices[group];
            let source = (sources.len() as i64) << ROW_BITS;
            let mut set_slot = |i: usize, row: i64| slots[indices[i] as usize] = source | row;
            if let Some(stores) = &catalog.peers[peer].mapped {
                for (i, row) in stores[position].find_rows(ids)?.into_iter().enumerate() {
                    interrupt::check_at(i + 1)?;
                    if row == ABSENT && format.fills() {
                        continue;
                    }
                    if row == ABSENT {
                        let info = &catalog.peers[peer].info;
                        let index = Position::new(indices[i] as usize, ids_shape);
                        return Err(not_held(index, ids[i], info.partition, info.rank));
                    }
                    set_slot(i, row);
                }
                catalog.counters.mapped.add(ids.len());
                sources.push(RowSource::Mapped { peer });
            } else {
                let distinct = deduplicate(ids, &mut remote_ids[remote_count..], set_slot)?;
                requests.push(PeerRequest { peer, ids: remote_count..remote_count + distinct });
                remote_count += distinct;
                sources.push(RowSource::Remote);
            }
        }
        remote_ids.truncate(remote_count);
        catalog.counters.remote.add(remote_count);
        let shape = [ids_shape, &table.shape[1..]].concat();
        Ok(Self { table: position, shape, format, slots, sources, requests, remote_ids })
    }
}

/// Why no peer can give the row of `ids[index]`, which this rank does not hold.
fn no_owner(
    catalog: &Catalog,
    table: &PartitionedTable,
    index: Position,
    id: i64,
    owner: i64,
) -> Error {
    let me = &catalog.me;
    let reason = match usize::try_from(owner) {
        Ok(owner) if owner == me.partition => return not_held(index, id, owner, me.rank),
        Ok(owner) => format!("which the book gives to partition {owner}, but no rank holds that"),
        Err(_) => match table.book.first_uncovered(&[id]) {
            Ok(None) => "to which the book gives no owner".into(),
            Ok(Some(_)) => format!("but the book covers only {}", table.book.describe_ids()),
            Err(error) => return error,
        },
    };
    error!(BadId, "ids[{index}] is {id}, {reason}")
}

fn not_held(index: Position, id: i64, partition: usize, rank: usize) -> Error {
    error!(
        BadId,
        "ids[{index}] is {id}, which the book gives to partition {partition}, but rank {rank}'s \
         store does not hold it"
    )
}

/// The ids that the local store lacks, grouped by the peer to ask.
struct IdsByPeer {
    ids: Vec<i64>,
    /// Where each stands in the lookup.
    indices: Vec<u32>,
    /// Where each peer's ids end.
    ends: Vec<usize>,
    /// How many ids the local store has.
    local_count: usize,
}

impl IdsByPeer {
    /// A counting sort of the ids whose local row is negative. Those that no other partition owns
    /// are left out if they `may_be_absent`.
    fn new(
        catalog: &Catalog,
        table: &PartitionedTable,
        ids: &[i64],
        ids_shape: &[usize],
        local_rows: &[i64],
        may_be_absent: bool,
    ) -> Result<Self> {
        // A branch on whether a row is local would be mispredicted half the time.
        let mut indices = memory::zeroed::<u32>(ids.len(), "ids")?;
        let mut misses = memory::zeroed::<i64>(ids.len(), "ids")?;
        let mut total = 0;
        for (i, (&id, &row)) in ids.iter().zip(local_rows).enumerate() {
            interrupt::check_at(i + 1)?;
            indices[total] = i as u32;
            misses[total] = id;
            total += usize::from(row < 0);
        }

        // Each entry of `peers` is first the id's partition, and then the peer that holds it.
        let mut peers = table.book.owners(&misses[..total])?;
        let local_count = ids.len() - total;
        if may_be_absent {
            total = 0;
            for i in 0..peers.len() {
                interrupt::check_at(i + 1)?;
                let owner = peers[i];
                peers[total] = owner;
                indices[total] = indices[i];
                misses[total] = misses[i];
                total += usize::from(owner >= 0 && owner as usize != catalog.me.partition);
            }
            peers.truncate(total);
        }
        let mut counts = vec![0; catalog.peers.len()];
        for (i, entry) in peers.iter_mut().enumerate() {
            interrupt::check_at(i + 1)?;
            let peer = catalog.peer_of(*entry).ok_or_else(|| {
                let index = Position::new(indices[i] as usize, ids_shape);
                no_owner(catalog, table, index, misses[i], *entry)
            })?;
            counts[peer] += 1;
            *entry = peer as i64;
        }

        // Each end starts where its group begins, and advances as the group fills.
        let mut sorted = Self {
            ids: memory::zeroed(total, "ids")?,
            indices: memory::zeroed(total, "ids")?,
            ends: comm::parts(&counts).map(|group| group.start).collect(),
            local_count,
        };
        for (i, ((&peer, &id), &index)) in peers.iter().zip(&misses).zip(&indices).enumerate() {
            interrupt::check_at(i + 1)?;
            let next = &mut sorted.ends[peer as usize];
            sorted.ids[*next] = id;
            sorted.indices[*next] = index;
            *next += 1;
        }
        Ok(sorted)
    }

    /// Each peer that has any ids, with their range.
    fn groups(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        let ranges = starts.zip(&self.ends).map(|(start, &end)| start..end);
        ranges.enumerate().filter(|(_, group)| !group.is_empty())
    }
}

/// Writes the distinct `ids` to `distinct` and returns their number. Calls `found` with the
/// position of each id and that of its copy in `distinct`.
fn deduplicate(
    ids: &[i64],
    distinct: &mut [i64],
    mut found: impl FnMut(usize, i64),
) -> Result<usize> {
    const AHEAD: usize = 8;
    // A hash table with linear probing. Each entry is a position in `distinct` plus one, or 0.
    // At most a third are in use.
    let size = (3 * ids.len()).next_power_of_two();
    let mut entries = memory::zeroed::<u32>(size, "ids")?;
    let bucket = |id: i64| {
        let mixed = (id as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ (mixed >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
        (mixed >> (64 - size.ilog2())) as usize
    };
    let mut total = 0;
    for (i, &id) in ids.iter().enumerate() {
        interrupt::check_at(i + 1)?;
        if let Some(&later) = ids.get(i + AHEAD) {
            prefetch(entries.as_ptr().wrapping_add(bucket(later)).cast());
        }
        let mut at = bucket(id);
        while entries[at] != 0 && distinct[entries[at] as usize - 1] != id {
            at = (at + 1) & (size - 1);
        }
        if entries[at] == 0 {
            distinct[total] = id;
            total += 1;
            entries[at] = total as u32;
        }
        found(i, i64::from(entries[at]) - 1);
    }
    Ok(total)
}
