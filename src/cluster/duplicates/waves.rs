//! Brings the rows of each cluster together, and has `pairs` compare them.
//!
//! Each cluster belongs to one rank. A rank's *queue* is the members of its clusters, cluster after
//! cluster and each in row order. A *wave* takes the next stretch of every rank's queue: the ranks
//! send each other those rows, compare them, and send each pair to the rank that has its later row.
//! So memory holds one wave and the targets of the cluster that it ends in, whatever the table's
//! size. A lone rank sends nothing, and reads rows from the table as it needs them.

use std::collections::BinaryHeap;
use std::ops::Range;

use super::messages::exchange;
use super::options::{DuplicatesStage, Report};
use super::pairs::{ClusterPairs, Member, Pair, ReadMembers};
use super::rows::ComparedRows;
use super::thresholds::Thresholds;
use super::visits::Visits;
use crate::comm::Communicator;
use crate::error::Result;
use crate::host::{memory, parallel};

/// The size of a wave. Narrow rows count as wider, for what goes with each.
const WAVE_BYTES_PER_THREAD: usize = if cfg!(test) { 1 << 16 } else { 32 << 20 };
const MAX_WAVE_BYTES: usize = 1 << 30;
const LEAST_ROW_BYTES: usize = 512;

/// Collective. The close pairs whose later row is this rank's, in lists of any order.
pub(super) fn close_pairs(
    rows: &ComparedRows,
    visits: &Visits,
    thresholds: &Thresholds,
    comm: &dyn Communicator,
    report: Report,
) -> Result<Vec<Vec<Pair>>> {
    let own_members = comm.agree(visits.members(rows.first))?;
    let queues = Queues::new(&own_members, comm)?;
    let wave_rows = wave_rows(rows, comm)?;
    let first_rows = comm.share(Ok(rows.first))?;
    let mut comparer = Comparer { rows, thresholds, unfinished: None };
    let mut found = Vec::new();
    comm.agree(report(DuplicatesStage::Comparing, 0, queues.longest))?;
    for wave in parallel::ranges(queues.longest, wave_rows) {
        let (members, counts) = comm.agree(queues.own_part(&wave))?;
        let cut = queues.cluster_across(wave.end, comm.rank());
        if comm.size() == 1 {
            let read = |range: Range<usize>, out: &mut [f32]| read(rows, &members[range], out);
            found.extend(rows.while_unchanged(|| comparer.compare(&members, &read, cut))?);
        } else {
            let arrived = Arrived::exchange(rows, &members, &counts, comm)?;
            let read = |range: Range<usize>, out: &mut [f32]| arrived.read(range, out);
            let pairs = comparer.compare(&arrived.members, &read, cut);
            let (pairs, counts) = comm.agree(pairs.and_then(|all| by_rank(all, &first_rows)))?;
            found.push(exchange(comm, &pairs, &counts)?);
        }
        comm.agree(report(DuplicatesStage::Comparing, wave.end, queues.longest))?;
    }
    Ok(found)
}

/// Collective. The members that each rank gets in one wave.
fn wave_rows(rows: &ComparedRows, comm: &dyn Communicator) -> Result<usize> {
    let threads = comm.share(parallel::threads())?.into_iter().fold(usize::MAX, usize::min);
    let bytes = (threads * WAVE_BYTES_PER_THREAD).min(MAX_WAVE_BYTES);
    let row_bytes = (rows.dim * size_of::<f32>()).max(LEAST_ROW_BYTES);
    // A rank that has more than its share of the rows sends that much more than it gets.
    let most_rows = comm.share(Ok(rows.len))?.into_iter().fold(1, usize::max);
    let shares = most_rows.div_ceil(rows.total.div_ceil(comm.size()).max(1));
    Ok(bytes.div_ceil(row_bytes * shares))
}

/// Fills `out` with the rows of some of this rank's members.
fn read(rows: &ComparedRows, members: &[Member], out: &mut [f32]) -> Result<()> {
    rows.read(&Vec::from_iter(members.iter().map(|member| member.row - rows.first)), out)
}

/// The pairs in the order of the ranks that have their later rows, and how many each rank has.
fn by_rank(lists: Vec<Vec<Pair>>, first_rows: &[usize]) -> Result<(Vec<Pair>, Vec<usize>)> {
    let rank_of = |pair: &Pair| first_rows.partition_point(|&first| first <= pair.later) - 1;
    let mut pairs = memory::collect(lists.into_iter().flatten(), "close pairs")?;
    pairs.sort_unstable_by_key(rank_of);
    let mut counts = vec![0; first_rows.len()];
    pairs.iter().for_each(|pair| counts[rank_of(pair)] += 1);
    Ok((pairs, counts))
}

/// This rank's members of one cluster, and where they start in the queue of that cluster's rank.
struct Run<'a> {
    cluster: usize,
    /// The places of all ranks' members.
    whole: Range<usize>,
    start: usize,
    members: &'a [Member],
}

/// Where this rank's members stand in each rank's queue.
struct Queues<'a> {
    runs: Vec<Vec<Run<'a>>>,
    longest: usize,
}

impl<'a> Queues<'a> {
    /// Collective. Deals the clusters out, largest first, each to the rank with the shortest queue.
    /// So clusters of about one size are compared at the same time.
    fn new(own_members: &'a [Vec<Member>], comm: &dyn Communicator) -> Result<Self> {
        let counts = comm.share(Ok(Vec::from_iter(own_members.iter().map(Vec::len))))?;
        let count_on = |ranks: &[Vec<usize>], cluster: usize| -> usize {
            ranks.iter().map(|counts| counts[cluster]).sum()
        };
        let sizes = (0..own_members.len()).map(|cluster| (count_on(&counts, cluster), cluster));
        let mut largest = BinaryHeap::from_iter(sizes);
        let mut lengths = vec![0; comm.size()];
        let mut runs = Vec::from_iter(lengths.iter().map(|_| Vec::new()));
        while let Some((size, cluster)) = largest.pop() {
            let rank = (0..comm.size()).min_by_key(|&rank| lengths[rank]).expect("a rank exists");
            let start = lengths[rank] + count_on(&counts[..comm.rank()], cluster);
            let whole = lengths[rank]..lengths[rank] + size;
            runs[rank].push(Run { cluster, whole, start, members: &own_members[cluster] });
            lengths[rank] += size;
        }
        Ok(Self { runs, longest: lengths.into_iter().fold(0, usize::max) })
    }

    /// The cluster that has members both before this place of a rank's queue, and from there on.
    fn cluster_across(&self, place: usize, rank: usize) -> Option<usize> {
        let is_cut = |run: &&Run| run.whole.start < place && place < run.whole.end;
        self.runs[rank].iter().find(is_cut).map(|run| run.cluster)
    }

    /// This rank's members in a stretch of each rank's queue, and how many each rank gets.
    fn own_part(&self, stretch: &Range<usize>) -> Result<(Vec<Member>, Vec<usize>)> {
        let mut part = Vec::new();
        let mut counts = Vec::new();
        for runs in &self.runs {
            let before = part.len();
            for Run { start, members, .. } in runs {
                let within = |place: usize| place.saturating_sub(*start).min(members.len());
                let members = &members[within(stretch.start)..within(stretch.end)];
                memory::reserve(&mut part, members.len(), "the members of clusters")?;
                part.extend(members);
            }
            counts.push(part.len() - before);
        }
        Ok((part, counts))
    }
}

/// A wave of this rank's queue, as the ranks have sent it.
struct Arrived {
    /// In the order of the queue.
    members: Vec<Member>,
    /// Which row of `values` each has.
    places: Vec<usize>,
    values: Vec<f32>,
    dim: usize,
}

impl Arrived {
    /// Collective.
    fn exchange(
        rows: &ComparedRows,
        members: &[Member],
        counts: &[usize],
        comm: &dyn Communicator,
    ) -> Result<Self> {
        let dim = rows.dim;
        let mut values = comm.agree(memory::zeroed(members.len() * dim, "rows for other ranks"))?;
        let block = rows.block_rows();
        let tasks = members.chunks(block).zip(values.chunks_mut(block * dim));
        let read_all = || parallel::for_each(tasks, |(members, out)| read(rows, members, out));
        comm.agree(rows.while_unchanged(read_all))?;
        let values = exchange(comm, &values, &Vec::from_iter(counts.iter().map(|n| n * dim)))?;
        let arrived = exchange(comm, members, counts)?;
        let mut places = comm.agree(memory::collect(0..arrived.len(), "a list of rows"))?;
        places.sort_unstable_by_key(|&place| (arrived[place].cluster, arrived[place].row));
        let members = memory::collect(places.iter().map(|&place| arrived[place]), "a list of rows");
        Ok(Self { members: comm.agree(members)?, places, values, dim })
    }

    fn read(&self, members: Range<usize>, out: &mut [f32]) -> Result<()> {
        for (place, out) in self.places[members].iter().zip(out.chunks_mut(self.dim)) {
            out.copy_from_slice(&self.values[place * self.dim..][..self.dim]);
        }
        Ok(())
    }
}

/// The members of one cluster in one wave.
struct Piece<'a> {
    cluster: usize,
    members: Range<usize>,
    /// What the cluster has from earlier waves, and afterwards for later ones.
    state: Option<ClusterPairs<'a>>,
    pairs: Vec<Pair>,
}

impl Piece<'_> {
    /// In proportion to the time that it takes.
    fn work(&self) -> u128 {
        let targets = self.state.as_ref().map_or(0, ClusterPairs::target_count);
        self.members.len() as u128 * (self.members.len() + targets) as u128
    }
}

/// Shares each wave out among the threads.
struct Comparer<'a> {
    rows: &'a ComparedRows,
    thresholds: &'a Thresholds,
    /// The cluster that the last wave ended in.
    unfinished: Option<(usize, ClusterPairs<'a>)>,
}

impl<'a> Comparer<'a> {
    /// The pairs of each cluster in a wave. The cluster `cut` goes on in the next wave.
    fn compare(
        &mut self,
        members: &[Member],
        read: ReadMembers,
        cut: Option<usize>,
    ) -> Result<Vec<Vec<Pair>>> {
        let mut pieces = self.pieces(members);
        let Self { rows, thresholds, .. } = *self;
        let compare = |piece: &mut Piece<'a>| {
            let first = piece.members.start;
            let read = |range: Range<usize>, out: &mut [f32]| {
                read(first + range.start..first + range.end, out)
            };
            let new = || ClusterPairs::new(rows.set, rows.dim, thresholds);
            let mut state = piece.state.take().unwrap_or_else(new);
            state.add(&members[piece.members.clone()], &read, &mut piece.pairs)?;
            piece.state = (Some(piece.cluster) == cut).then_some(state);
            Ok(())
        };
        // A piece that would keep the others waiting gets all threads. The rest get one each.
        let fair_share =
            pieces.iter().map(Piece::work).sum::<u128>() / parallel::threads()? as u128;
        let (large, small): (Vec<_>, Vec<_>) =
            pieces.iter_mut().partition(|piece| piece.work() > fair_share);
        large.into_iter().try_for_each(compare)?;
        parallel::for_each(small.into_iter(), compare)?;
        self.unfinished =
            pieces.iter_mut().find_map(|piece| Some((piece.cluster, piece.state.take()?)));
        Ok(Vec::from_iter(pieces.into_iter().map(|piece| piece.pairs)))
    }

    fn pieces(&mut self, members: &[Member]) -> Vec<Piece<'a>> {
        let mut pieces = Vec::new();
        let mut start = 0;
        for run in members.chunk_by(|one, next| one.cluster == next.cluster) {
            let cluster = run[0].cluster as usize;
            let earlier = self.unfinished.take_if(|(unfinished, _)| *unfinished == cluster);
            let state = earlier.map(|(_, state)| state);
            pieces.push(Piece {
                cluster,
                members: start..start + run.len(),
                state,
                pairs: Vec::new(),
            });
            start += run.len();
        }
        pieces
    }
}
