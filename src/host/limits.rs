//! How much this process may still take. The kernel grants memory that it does not have and kills
//! later, so large requests are checked here first, against `/proc/meminfo` and every cgroup
//! around the process.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

use super::descriptor;
use super::environment::setting;
use crate::error::{Result, ensure};

/// Below this, looking costs more than allocating.
const UNCHECKED_BYTES: usize = 32 << 20;

/// Takes the place of our estimate, which counts neither swap nor a cache such as ZFS's.
const FREE_MEMORY: &str = "ROWFEED_FREE_MEMORY_BYTES";

/// Memory that one authority, the machine or a cgroup, allows.
#[derive(Debug, PartialEq)]
struct MemoryLimit {
    total: u64,
    free: u64,
    source: &'static str,
}

/// The number after `key` in a file of `key number` lines.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()? != key {
            return None;
        }
        words.next()?.parse().ok()
    })
}

fn read(path: &Path) -> Option<String> {
    descriptor::open(|| fs::read_to_string(path)).ok()
}

/// The number in a file. `None` also stands for "max".
fn number(path: &Path) -> Option<u64> {
    read(path)?.trim().parse().ok()
}

fn machine(root: &Path) -> Option<MemoryLimit> {
    let info = read(&root.join("proc/meminfo"))?;
    let total = field(&info, "MemTotal:")? << 10;
    let free = field(&info, "MemAvailable:")? << 10;
    Some(MemoryLimit { total, free, source: "on this machine" })
}

/// A cgroup's usage counts memory that the kernel gives up on demand: the `reclaimable` statistics.
fn cgroup(total: u64, used: u64, stat: &str, reclaimable: &[&str]) -> MemoryLimit {
    let cached: u64 = reclaimable.iter().filter_map(|name| field(stat, name)).sum();
    let free = total.saturating_sub(used.saturating_sub(cached));
    MemoryLimit { total, free, source: "under the cgroup's memory limit" }
}

fn cgroup_v1(folder: &Path) -> Option<MemoryLimit> {
    let stat = read(&folder.join("memory.stat")).unwrap_or_default();
    // The second is the lowest among the ancestors, which a container cannot see.
    let limits =
        [number(&folder.join("memory.limit_in_bytes")), field(&stat, "hierarchical_memory_limit")];
    let total = limits.into_iter().flatten().min()?;
    let used = number(&folder.join("memory.usage_in_bytes"))?;
    Some(cgroup(total, used, &stat, &["total_active_file", "total_inactive_file"]))
}

fn cgroup_v2(folder: &Path) -> Option<MemoryLimit> {
    // Past memory.high a process is not killed, but slowed almost to a stop.
    let limits = ["memory.max", "memory.high"].map(|name| number(&folder.join(name)));
    let total = limits.into_iter().flatten().min()?;
    let used = number(&folder.join("memory.current"))?;
    let stat = read(&folder.join("memory.stat")).unwrap_or_default();
    Some(cgroup(total, used, &stat, &["active_file", "inactive_file", "slab_reclaimable"]))
}

/// The machine's limit and that of each cgroup around this process, of either version.
fn memory_limits(root: &Path) -> Vec<MemoryLimit> {
    let mut all = Vec::from_iter(machine(root));
    for line in read(&root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (mount, read_limit): (_, fn(&Path) -> _) = match line.split(':').nth(1) {
            Some("") => ("sys/fs/cgroup", cgroup_v2),
            Some(controllers) if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", cgroup_v1)
            }
            _ => continue,
        };
        let path = Path::new(line.splitn(3, ':').nth(2).unwrap_or("").trim_start_matches('/'));
        all.extend(path.ancestors().filter_map(|path| read_limit(&root.join(mount).join(path))));
    }
    all
}

/// All the memory that this process could ever have, if the system says.
pub(super) fn total_memory() -> Option<u64> {
    memory_limits(Path::new("/")).iter().map(|limit| limit.total).min()
}

/// Fails unless `bytes` more would fit in memory. `purpose` completes "bytes for ...".
pub(crate) fn ensure_memory(bytes: usize, purpose: &str) -> Result<()> {
    if bytes <= UNCHECKED_BYTES {
        return Ok(());
    }
    let tightest = match setting(FREE_MEMORY)? {
        Some(free) => Some((free as u64, "by the setting")),
        None => memory_limits(Path::new("/")).iter().map(|one| (one.free, one.source)).min(),
    };
    let Some((free, source)) = tightest else { return Ok(()) };
    ensure!(
        bytes as u64 <= free,
        OutOfMemory,
        "cannot have {bytes} bytes for {purpose}: only {free} bytes are free {source}; if that is \
         wrong, set {FREE_MEMORY}"
    );
    Ok(())
}

/// The soft value of a resource limit.
pub(super) fn soft_limit(resource: Resource) -> u64 {
    getrlimit(resource).current.unwrap_or(u64::MAX)
}

/// Fails where growing a file, or shared memory, to `bytes` would kill us with `SIGXFSZ`.
pub(super) fn ensure_file_size(bytes: u64) -> Result<()> {
    let limit = soft_limit(Resource::Fsize);
    ensure!(
        bytes <= limit,
        Io,
        "{bytes} bytes are over the file size limit of {limit} (ulimit -f)"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free_under(files: &[(&str, &str)]) -> Vec<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        memory_limits(root.path()).iter().map(|limit| limit.free).collect()
    }

    #[test]
    fn a_version_2_parent_limits_an_unlimited_child_and_cached_files_count_as_free() {
        let free = free_under(&[
            ("proc/meminfo", "MemTotal: 64 kB\nMemFree: 1 kB\nMemAvailable: 8 kB\n"),
            ("proc/self/cgroup", "0::/job/task\n"),
            ("sys/fs/cgroup/job/task/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "1000\n"),
            ("sys/fs/cgroup/job/memory.current", "900\n"),
            ("sys/fs/cgroup/job/memory.stat", "shmem 7\ninactive_file 200\nactive_file 30\n"),
        ]);
        assert_eq!(free, [8192, 330]);
    }

    #[test]
    fn version_2_stops_at_the_high_mark_and_counts_reclaimable_slab_as_free() {
        let free = free_under(&[
            ("proc/self/cgroup", "0::/\n"),
            ("sys/fs/cgroup/memory.max", "1000\n"),
            ("sys/fs/cgroup/memory.high", "800\n"),
            ("sys/fs/cgroup/memory.current", "700\n"),
            ("sys/fs/cgroup/memory.stat", "slab_reclaimable 300\nslab_unreclaimable 9\nslab 309\n"),
        ]);
        assert_eq!(free, [400]);
    }

    #[test]
    fn version_1_has_the_limit_of_a_parent_that_it_cannot_see() {
        let free = free_under(&[
            ("proc/self/cgroup", "4:memory:/pod/container\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "600\n"),
            ("sys/fs/cgroup/memory/memory.stat", "hierarchical_memory_limit 1000\n"),
        ]);
        assert_eq!(free, [400]);
    }

    #[test]
    fn a_version_1_container_sees_its_cgroup_at_the_root_of_the_mount() {
        let free = free_under(&[
            ("proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "600\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 50\n"),
        ]);
        assert_eq!(free, [450]);
    }
}
