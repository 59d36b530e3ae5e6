//! Chooses a store's hot rows, for GPUs and for its cache in host memory.
//!
//! Rows are ranked by hotness. Each device group holds all the hot rows, dealt to its GPUs in turn.

use super::placement::{HostCache, HotRows};
use super::shards::Shards;
use super::{Table, host_cache};
use crate::array::Array;
use crate::cuda::{self, Gpu};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::host::shared::SharedMemory;
use crate::host::sort::{self, Keyed};
use crate::host::{arrays, interrupt, memory};

/// The variables in which torchrun, Open MPI, MPICH and Slurm's srun give a process its number among
/// the ranks on this machine, and their count.
const LAUNCHERS: [(&str, &str); 4] = [
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
];

/// This process's number among the ranks on this machine, if there are several.
fn local_rank() -> Option<i32> {
    // Slurm writes four tasks on each of two nodes as "4(x2)".
    let number = |name| -> Option<i32> {
        std::env::var(name).ok()?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    };
    let (rank, count) = LAUNCHERS.iter().find_map(|&(rank, count)| Some((number(rank)?, count)))?;
    // Some launchers give only the job's count. A batch script under Slurm has a rank, but neither.
    let count = number(count).or_else(|| number("WORLD_SIZE"))?;
    (count > 1).then_some(rank)
}

/// Which rows of a store go to which GPUs, and which rows of its files are held in memory.
///
/// ```
/// use rowfeed::{DType, Store, StoreOptions, TableWriter, Tensor};
///
/// let folder = tempfile::tempdir()?;
/// let path = folder.path().join("rows.npy");
/// let mut writer = TableWriter::new(&path, DType::F32, &[], None)?;
/// writer.append(&Tensor::new(&[0.1f32, 0.2, 0.3])?)?;
/// writer.finish(None)?;
///
/// // Memory holds one row of the file: the hottest.
/// let mut options = StoreOptions::default();
/// options.tiers.host_bytes = 4;
/// options.tiers.hotness = Some((&[0, 9, 0]).into());
/// let store = Store::open(&path, None, &options)?;
/// store.gather(&[1], &mut [0.0f32])?;
/// assert_eq!(store.stats()?.cache_hits, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Default)]
#[non_exhaustive]
pub struct Tiers<'a> {
    /// The fraction of the rows that each device group holds. Above 1 means all.
    pub split_ratio: f64,
    /// In place of `split_ratio`, the bytes of rows that each device group holds.
    pub gpu_bytes: usize,
    /// The bytes of rows from the store's files that it holds in shared memory.
    pub host_bytes: usize,
    /// A score for each row. The rows with the highest get the copies. By default the first rows
    /// do.
    pub hotness: Option<Array<'a>>,
    /// The ordinals of each group's GPUs. Leave it empty to group them by peer access, or under a
    /// launcher to use this rank's GPU.
    pub device_groups: Vec<Vec<i32>>,
    /// A GPU to prepare now. Of the groups found by peer access, only the one with this GPU is
    /// used.
    pub device: Option<i32>,
    /// Whether rows that are on GPUs are left off the host.
    pub no_host_copy: bool,
}

impl Tiers<'_> {
    fn hot_row_count(&self, table: &Table) -> Result<usize> {
        let Self { split_ratio: ratio, gpu_bytes, .. } = *self;
        ensure!(ratio >= 0.0, InvalidArgument, "split_ratio is {ratio}, but must be at least 0");
        ensure!(
            ratio == 0.0 || gpu_bytes == 0,
            InvalidArgument,
            "both split_ratio and gpu_bytes are given; pass one of them"
        );
        let by_ratio = (ratio * table.len() as f64).round() as usize;
        let rows = gpu_bytes
            .checked_div(table.shards.row_bytes())
            .map_or(0, |fit| fit.max(by_ratio).min(table.len()));
        let limit = u32::MAX;
        ensure!(
            rows <= limit as usize,
            InvalidArgument,
            "the GPU share is {rows} rows; the limit is {limit}"
        );
        Ok(rows)
    }

    fn groups(&self) -> Result<Vec<Vec<i32>>> {
        if self.device_groups.is_empty() {
            // Each rank makes a store of its own, and would otherwise fill the others' GPUs too.
            if let Some(rank) = local_rank() {
                let own = self.device.unwrap_or(rank % cuda::device::count()?.max(1));
                return Ok(vec![vec![own]]);
            }
            let mut groups = cuda::peer_groups()?;
            groups.retain(|group| self.device.is_none_or(|device| group.contains(&device)));
            return Ok(groups);
        }
        let mut seen = Vec::new();
        for (i, group) in self.device_groups.iter().enumerate() {
            ensure!(!group.is_empty(), InvalidArgument, "device group {i} is empty");
            for &ordinal in group {
                ensure!(
                    !seen.contains(&ordinal),
                    InvalidArgument,
                    "GPU {ordinal} is in the device groups twice"
                );
                seen.push(Gpu::get(ordinal)?.ordinal);
            }
        }
        Ok(self.device_groups.clone())
    }

    /// Copies the hottest rows of the table's files to shared memory, if there are to be any.
    pub(super) fn host_cache(&self, table: &Table) -> Result<Option<HostCache>> {
        let shards = table.shards.current();
        let count = host_cache::capacity(shards, self.host_bytes)?;
        if count == 0 {
            return Ok(None);
        }
        let is_in_file = |row: usize| shards.is_in_file(table.shard_row(row));
        let mut chosen = match (&self.hotness, &table.selection) {
            (Some(scores), _) => hottest(scores, table.len(), &is_in_file, count)?,
            (None, Some(_)) => {
                let first = (0..table.len()).filter(|&row| is_in_file(row)).take(count);
                memory::collect(first.map(|row| (0, row)), "the rows to cache")?
            }
            (None, None) => {
                return host_cache::fill(shards, count, &mut host_cache::file_rows(shards))
                    .map(Some);
            }
        };
        for entry in &mut chosen {
            let shard_row = table.shard_row(entry.1);
            *entry = (shard_row as u64, shard_row);
        }
        let mut ascending = sort::lowest(chosen, count)?;
        // A selection may have a row twice.
        ascending.dedup();
        let count = ascending.len();
        host_cache::fill(shards, count, &mut ascending.into_iter().map(|(_, row)| row)).map(Some)
    }

    /// Copies the hot rows of `table` to GPUs, if there are to be any.
    pub(super) fn hot_copies(&self, table: &Table) -> Result<Option<HotCopies>> {
        let rows = self.hot_row_count(table)?;
        let hottest = self
            .hotness
            .as_ref()
            .map(|scores| hottest(scores, table.len(), &|_| true, rows))
            .transpose()?;
        // A GPU that is asked for must be there, even if no row would go to it.
        let asked = self.split_ratio > 0.0 || self.gpu_bytes > 0;
        let groups =
            if asked || !self.device_groups.is_empty() { self.groups()? } else { Vec::new() };
        if rows == 0 {
            return Ok(None);
        }
        let mut copies = HotCopies { rows, hottest, groups: Vec::new() };
        let row_of = |rank: usize| table.shard_row(copies.row_of(rank));
        // Dealing ranks in turn gives each GPU an even share of the very hottest.
        let deal = |group: &Vec<i32>| {
            let parts = group.iter().enumerate().take(rows).map(|(part, &ordinal)| {
                let count = (rows - part).div_ceil(group.len());
                table
                    .shards
                    .select_on_gpu(None, ordinal, count, &|i| row_of(part + i * group.len()))
            });
            parts.collect::<Result<Vec<_>>>()
        };
        copies.groups = groups.iter().map(deal).collect::<Result<_>>()?;
        Ok(Some(copies).filter(|copies| !copies.groups.is_empty()))
    }
}

/// A table's hot rows, once they have been copied to GPUs. [`HotRows`] explains the fields.
pub(super) struct HotCopies {
    pub(super) rows: usize,
    /// The table's row of each rank. Without it they are the first rows.
    hottest: Option<Vec<Keyed>>,
    pub(super) groups: Vec<Vec<Shards>>,
}

impl HotCopies {
    /// The table's row that has that rank.
    pub(super) fn row_of(&self, rank: usize) -> usize {
        self.hottest.as_ref().map_or(rank, |all| all[rank].1)
    }

    /// As a faster tier of the table, which keeps all its own rows.
    pub(super) fn into_tier_of(self, table: &Table) -> Result<HotRows> {
        let row_of = |rank: usize| table.shard_row(self.row_of(rank));
        let in_order = self.hottest.is_none() && table.selection.is_none();
        let ranks = (!in_order).then(|| ranks(self.rows, &row_of, table.shards.len()));
        Ok(HotRows { rows: self.rows, ranks: ranks.transpose()?, groups: self.groups })
    }
}

/// The `count` best of the `eligible` rows, each after its key, best first and ties to the lowest.
fn hottest(
    scores: &Array,
    rows: usize,
    eligible: &dyn Fn(usize) -> bool,
    count: usize,
) -> Result<Vec<Keyed>> {
    let len = scores.vector_len()?;
    ensure!(
        len == rows,
        InvalidArgument,
        "hotness has {len} entries, but the table has {rows} rows"
    );
    let mut keyed = memory::with_capacity(len, "hotness")?;
    for (row, score) in arrays::numbers(scores)?.into_iter().enumerate() {
        interrupt::check_at(row)?;
        ensure!(!score.is_nan(), InvalidArgument, "hotness[{row}] is NaN");
        if eligible(row) {
            keyed.push((sort::hottest_first(score), row));
        }
    }
    sort::lowest(keyed, count)
}

/// The rank of each of the shards' `rows`, given the row of each of `hot` ranks.
pub(super) fn ranks(hot: usize, row_of: &dyn Fn(usize) -> usize, rows: usize) -> Result<Shards> {
    let mut memory = SharedMemory::new(rows * size_of::<u32>())?;
    let ranks: &mut [u32] = bytemuck::cast_slice_mut(memory.bytes_mut());
    for (row, rank) in ranks.iter_mut().enumerate() {
        interrupt::check_at(row)?;
        *rank = u32::MAX;
    }
    for rank in 0..hot {
        interrupt::check_at(rank)?;
        ranks[row_of(rank)] = rank as u32;
    }
    Shards::from_shared(memory, DType::U32, &[rows])
}
