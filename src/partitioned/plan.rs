//! Where each row of a lookup comes from.

use std::ops::Range;

use super::{Partitioned, Peer, Table, count};
use crate::array::{Array, Position};
use crate::error::{Error, Result, ensure, error};
use crate::host::{interrupt, memory};
use crate::simd::copy::prefetch;
use crate::table::ROW_BITS;

/// Looks for an interrupt at some of the turns of a loop over ids.
#[inline]
pub(super) fn check_now_and_then(turn: usize) -> Result<()> {
    if turn % (1 << 16) == 0xffff { interrupt::check() } else { Ok(()) }
}

/// Ids to ask one peer for.
pub(super) struct Request {
    pub(super) peer: usize,
    /// A range of [`Plan::wanted`], in which no id comes twice.
    pub(super) ids: Range<usize>,
}

pub(super) enum Source {
    Local,
    Mapped {
        peer: usize,
    },
    /// The reply to the next request.
    Remote,
}

pub(super) struct Plan {
    pub(super) table: usize,
    /// The shape of the result.
    pub(super) shape: Vec<usize>,
    /// For each id, its source and its row there.
    pub(super) slots: Vec<i64>,
    pub(super) sources: Vec<Source>,
    pub(super) requests: Vec<Request>,
    pub(super) wanted: Vec<i64>,
}

impl Partitioned {
    /// Checks every id as far as this process can, and decides where its row will come from.
    pub(super) fn plan(&self, table: usize, ids: &Array) -> Result<Plan> {
        let name = &self.tables[table].name;
        self.route(table, ids).map_err(|error| error.about(format_args!("table '{name}'")))
    }

    fn route(&self, position: usize, ids: &Array) -> Result<Plan> {
        let table = &self.tables[position];
        let shape = [ids.shape(), &table.shape[1..]].concat();
        let batch = ids.shape();
        let ids = memory::ids(ids)?;
        let most = u32::MAX as usize;
        ensure!(ids.len() < most, InvalidArgument, "one lookup takes fewer than {most} ids");
        // A local row's number is its slot, since the local store is source 0.
        let mut slots = table.store.find_rows(&ids)?;
        let absent = Absent::sort(self, table, &ids, batch, &slots)?;
        count(&self.counters.local_rows, ids.len() - absent.ids.len());

        let (mut sources, mut requests) = (vec![Source::Local], Vec::new());
        let (mut wanted, mut asked) = (memory::zeroed(absent.ids.len(), "ids")?, 0);
        for (peer, group) in absent.groups() {
            let (ids, places) = (&absent.ids[group.clone()], &absent.places[group]);
            let source = (sources.len() as i64) << ROW_BITS;
            let mut place = |i: usize, row: i64| slots[places[i] as usize] = source | row;
            if let Some(stores) = &self.peers[peer].mapped {
                for (i, row) in stores[position].find_rows(ids)?.into_iter().enumerate() {
                    check_now_and_then(i)?;
                    if row < 0 {
                        let member = &self.peers[peer].member;
                        let place = Position::new(places[i] as usize, batch);
                        return Err(not_held(place, ids[i], member.partition, member.rank));
                    }
                    place(i, row);
                }
                count(&self.counters.mapped_rows, ids.len());
                sources.push(Source::Mapped { peer });
            } else {
                let distinct = deduplicate(ids, &mut wanted[asked..], place)?;
                requests.push(Request { peer, ids: asked..asked + distinct });
                asked += distinct;
                sources.push(Source::Remote);
            }
        }
        wanted.truncate(asked);
        count(&self.counters.remote_rows, asked);
        Ok(Plan { table: position, shape, slots, sources, requests, wanted })
    }

    /// Why no peer can give the row of `ids[place]`, which this rank does not hold.
    fn no_owner(&self, table: &Table, place: Position, id: i64, owner: i64) -> Error {
        let (covered, me) = (table.shape[0], &self.me);
        let reason = match usize::try_from(owner) {
            Ok(owner) if owner == me.partition => return not_held(place, id, owner, me.rank),
            Ok(owner) => {
                format!("which the book gives to partition {owner}, but no rank holds that")
            }
            Err(_) if (id as usize) < covered => "to which the book gives no owner".into(),
            Err(_) => format!("but the book covers only the {covered} ids from 0"),
        };
        error!(BadId, "ids[{place}] is {id}, {reason}")
    }
}

fn not_held(place: Position, id: i64, partition: usize, rank: usize) -> Error {
    error!(
        BadId,
        "ids[{place}] is {id}, which the book gives to partition {partition}, but rank {rank}'s \
         store does not hold it"
    )
}

/// The ids that the local store lacks, sorted by the peer to ask.
struct Absent {
    ids: Vec<i64>,
    /// Where each stands in the lookup.
    places: Vec<u32>,
    /// Where each peer's ids end.
    ends: Vec<usize>,
}

impl Absent {
    fn sort(
        parts: &Partitioned,
        table: &Table,
        ids: &[i64],
        batch: &[usize],
        rows: &[i64],
    ) -> Result<Self> {
        // A branch on whether a row is local would be mispredicted half the time.
        let mut places = memory::zeroed::<u32>(ids.len(), "ids")?;
        let mut absent = memory::zeroed::<i64>(ids.len(), "ids")?;
        let mut total = 0;
        for (place, (&id, &row)) in ids.iter().zip(rows).enumerate() {
            check_now_and_then(place)?;
            (places[total], absent[total]) = (place as u32, id);
            total += usize::from(row < 0);
        }
        let mut peers = table.book.owners(&absent[..total])?;
        let mut ends = vec![0; parts.peers.len()];
        for (i, entry) in peers.iter_mut().enumerate() {
            check_now_and_then(i)?;
            let peer = peer_of(&parts.peers, parts.me.partition, *entry).ok_or_else(|| {
                let place = Position::new(places[i] as usize, batch);
                parts.no_owner(table, place, absent[i], *entry)
            })?;
            ends[peer] += 1;
            *entry = peer as i64;
        }
        // Each entry starts as where its group begins, and is advanced to where it ends.
        ends.iter_mut().fold(0, |start, entry| start + std::mem::replace(entry, start));
        let (ids, sorted) = (memory::zeroed(total, "ids")?, memory::zeroed(total, "ids")?);
        let mut sorted = Self { ids, places: sorted, ends };
        for (i, ((&peer, &id), &place)) in peers.iter().zip(&absent).zip(&places).enumerate() {
            check_now_and_then(i)?;
            let next = &mut sorted.ends[peer as usize];
            (sorted.ids[*next], sorted.places[*next]) = (id, place);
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

#[inline]
fn peer_of(peers: &[Peer], mine: usize, partition: i64) -> Option<usize> {
    let partition = usize::try_from(partition).ok()?;
    // Where it stands if the partitions have no gaps, as is usual.
    let guess = partition - usize::from(partition > mine);
    if peers.get(guess).is_some_and(|peer| peer.member.partition == partition) {
        return Some(guess);
    }
    peers.binary_search_by_key(&partition, |peer| peer.member.partition).ok()
}

/// Writes the distinct `ids` to `distinct` and returns their number. Calls `found` with the
/// position of each id and that of its copy in `distinct`.
fn deduplicate(
    ids: &[i64],
    distinct: &mut [i64],
    mut found: impl FnMut(usize, i64),
) -> Result<usize> {
    const AHEAD: usize = 8;
    // Each entry is a position in `distinct` plus one, or 0. At most a third are in use.
    let size = (3 * ids.len()).next_power_of_two();
    let mut entries = memory::zeroed::<u32>(size, "ids")?;
    let home = |id: i64| {
        let mixed = (id as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ (mixed >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93) >> (64 - size.ilog2()))
            as usize
    };
    let mut total = 0;
    for (i, &id) in ids.iter().enumerate() {
        check_now_and_then(i)?;
        if let Some(&later) = ids.get(i + AHEAD) {
            prefetch(entries.as_ptr().wrapping_add(home(later)).cast());
        }
        let mut at = home(id);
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
