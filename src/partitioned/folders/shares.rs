//! Deals the partitions of a split to the ranks of a job, however many those are.
//!
//! With more ranks than partitions, several ranks hold each. With fewer, each rank joins some
//! neighbouring partitions into one, without a copy of their rows, and the books are renumbered.

use std::collections::HashSet;
use std::fs;
use std::ops::Range;
use std::path::Path;

use super::manifest::PartitionManifest;
use super::{PartitionFolder, folder_of, load};
use crate::error::{Result, ensure, error};
use crate::host::{descriptor, memory};
use crate::partitioned::table::PartitionedTable;
use crate::table::{Store, StoreOptions};

/// The partition that a rank holds by default, and its tables.
pub(in crate::partitioned) fn load_share(
    root: &Path,
    rank: usize,
    ranks: usize,
) -> Result<(usize, PartitionFolder)> {
    let partitions = count_partitions(root, rank)?;
    let first_of = |rank: usize| (rank as u128 * partitions as u128 / ranks as u128) as usize;
    let share = match partitions <= ranks {
        true => rank % partitions..rank % partitions + 1,
        false => first_of(rank)..first_of(rank + 1),
    };
    let lacking = share.clone().find(|&partition| !folder_of(root, partition).exists());
    match lacking {
        _ if partitions == ranks => Ok((rank, load(root, rank)?)),
        // A process on its own serves what its host has.
        Some(_) if ranks == 1 => Ok((0, load(root, 0)?)),
        Some(lacking) => Err(error!(
            NotFound,
            "{} is split into {partitions} partitions, so rank {rank} of {ranks} needs {}, which is \
             not there; copy it to this host, or run {partitions} ranks",
            root.display(),
            folder_of(root, lacking).display()
        )),
        None if partitions < ranks => Ok((share.start, load(root, share.start)?)),
        None => Ok((rank, join(root, share, &Vec::from_iter((0..=ranks).map(first_of)))?)),
    }
}

/// From the rank's own folder, or else from any other on this host.
fn count_partitions(root: &Path, rank: usize) -> Result<usize> {
    let any_other = || {
        let entries = descriptor::open(|| fs::read_dir(root)).ok()?;
        let number =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("part-")?.parse().ok();
        entries.flatten().filter_map(number).min()
    };
    let partition = if folder_of(root, rank).exists() { rank } else { any_other().unwrap_or(rank) };
    Ok(PartitionManifest::read(&folder_of(root, partition), partition)?.partitions.max(1))
}

/// The partitions of `share` as one. Rank `r` has those from `firsts[r]` up to `firsts[r + 1]`.
fn join(root: &Path, share: Range<usize>, firsts: &[usize]) -> Result<PartitionFolder> {
    let folders =
        share.clone().map(|partition| load(root, partition)).collect::<Result<Vec<_>>>()?;
    let first = &folders[0];
    for (partition, folder) in share.clone().zip(&folders) {
        ensure!(
            folder.split == first.split && folder.tables.len() == first.tables.len(),
            InvalidArgument,
            "{} and {} come from different splits; copy all folders from one",
            folder_of(root, share.start).display(),
            folder_of(root, partition).display()
        );
    }
    let mut tables = Vec::new();
    for (position, table) in first.tables.iter().enumerate() {
        let mut cached = HashSet::new();
        let mut stores = Vec::new();
        for (partition, folder) in share.clone().zip(&folders) {
            stores.push(without_repeats(&folder.tables[position], partition, &share, &mut cached)?);
        }
        let store = Store::concat(&Vec::from_iter(&stores), &StoreOptions::default())?;
        tables.push(PartitionedTable::new(&table.name, store, table.book.grouped(firsts)?));
    }
    Ok(PartitionFolder { tables, split: first.split.clone() })
}

/// A partition's store, less the rows that it caches of the rest of the `share`, and those that an
/// earlier partition has `cached` too.
fn without_repeats(
    table: &PartitionedTable,
    partition: usize,
    share: &Range<usize>,
    cached: &mut HashSet<i64>,
) -> Result<Store> {
    let ids = table.store.ids()?;
    let owners = table.book.owners(&ids)?;
    let is_kept = |&row: &i64| {
        let owner = owners[row as usize] as usize;
        owner == partition || (!share.contains(&owner) && cached.insert(ids[row as usize]))
    };
    let kept = memory::collect((0..ids.len() as i64).filter(is_kept), "a partition's rows")?;
    if kept.len() == ids.len() {
        return Ok(table.store.clone());
    }
    table.store.select(&kept)
}
