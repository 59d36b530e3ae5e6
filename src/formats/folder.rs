//! Picks the shards among the entries of one folder.
//!
//! A file that is plainly no shard, such as a note or a backup, is passed over. Every other file
//! must be one, so that no rows go missing. Where the names leave a doubt, that is an error.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::extension::{extension, has_table_extension};
use super::names::{self, CountedName, TemporaryName};
use crate::error::{Error, Result, ensure, error};
use crate::host::descriptor;
use crate::table::{Form, MAX_SHARDS, Tensor};

/// What lies beside shards and cannot be one.
const NOTE_EXTENSIONS: [&str; 13] =
    ["crc", "ini", "json", "log", "md", "md5", "py", "sh", "sha256", "toml", "txt", "yaml", "yml"];
const NOTE_NAMES: [&str; 6] =
    ["LICENSE", "MD5SUMS", "README", "SHA256SUMS", "Thumbs.db", "lost+found"];

/// The way out of every doubt about a folder.
const PICK: &str = "list the shards, or pick them with a pattern such as part*.npy";

fn is_note(name: &OsStr) -> bool {
    let looks_so = name.as_bytes().starts_with(b"_")
        || NOTE_NAMES.iter().any(|note| name.eq_ignore_ascii_case(note))
        || NOTE_EXTENSIONS.contains(&extension(name.as_ref()).as_str());
    name.as_bytes().starts_with(b".") || (looks_so && !has_table_extension(name.as_ref()))
}

/// Whether `name` fits `pattern`, in which only `*` is special.
fn matches(pattern: &[u8], name: &[u8]) -> bool {
    let mut pieces = pattern.split(|&byte| byte == b'*');
    let first = pieces.next().unwrap_or_default();
    let last = pieces.next_back().unwrap_or_default();
    let middle = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    let after = |rest: &'_ [u8], piece: &[u8]| {
        (0..=rest.len()).find(|&at| rest[at..].starts_with(piece)).map(|at| at + piece.len())
    };
    let skip = |rest| pieces.try_fold(rest, |rest: &[u8], piece| rest.get(after(rest, piece)?..));
    middle.and_then(skip).is_some()
}

/// Which entries of a folder count.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wanted {
    /// All, so that a subfolder that is no partition is an error when it is opened.
    Shards,
    Files,
    Folders,
}

/// Whether it is a folder such as `lang=en`, in which Spark and PyArrow put a part of a table.
pub(super) fn is_partition(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    name.contains(&b'=') && !name.starts_with(b".") && path.is_dir()
}

/// The `wanted` entries whose names fit the pattern, in order.
pub(super) fn entries(folder: &Path, pattern: &OsStr, wanted: Wanted) -> Result<Vec<PathBuf>> {
    let shown = if folder == Path::new("") { Path::new(".") } else { folder }.display();
    let failed = |cause| Error::io(format_args!("cannot list {shown}"), cause);
    // A pattern such as *.bak asks for what would otherwise be passed over.
    let wants_temporaries = TemporaryName::parse(pattern.as_ref()).is_some();
    let pattern = pattern.as_bytes();
    let mut temporaries = Vec::new();
    let mut paths = Vec::new();
    let mut counted = Vec::new();
    for entry in descriptor::open(|| fs::read_dir(Path::new(".").join(folder))).map_err(failed)? {
        let name = entry.map_err(failed)?.file_name();
        let path = folder.join(&name);
        if wanted != Wanted::Shards && path.is_dir() != (wanted == Wanted::Folders) {
            continue;
        }
        // A partition's name ends in a value, which may look like anything.
        let is_partition = is_partition(&path);
        if is_note(&name) && !is_partition {
            continue;
        }
        let may_be_temporary = !wants_temporaries && !is_partition;
        if let Some(temporary) = TemporaryName::parse(name.as_ref()).filter(|_| may_be_temporary) {
            if matches(pattern, temporary.finished.as_os_str().as_bytes()) {
                temporaries.push((path, temporary));
            }
            continue;
        }
        let picked = matches(pattern, name.as_bytes());
        counted.extend(CountedName::parse(name.as_ref()).map(|member| (member, picked)));
        if picked {
            ensure!(
                paths.len() < MAX_SHARDS,
                InvalidArgument,
                "{shown} has more than {MAX_SHARDS} shards, which is the limit; join some of them"
            );
            paths.push(path);
        }
    }
    let mut paths = without_copies(paths)?;
    names::sort(&mut paths);
    ensure_distinct(&paths)?;
    ensure_no_stray_version(&paths)?;
    ensure_finished(&temporaries, &paths)?;
    ensure_complete(&counted).map_err(|error| error.about(shown))?;
    Ok(paths)
}

/// Leaves out `part1 copy.npy` and its like, where `part1.npy` is there too.
fn without_copies(paths: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    let stems = HashSet::<_>::from_iter(paths.iter().map(|path| names::stem(path)));
    let mut kept = Vec::new();
    for path in paths {
        let stem = names::stem(&path);
        if names::original_of_copy(&stem).is_some_and(|original| stems.contains(original)) {
            continue;
        }
        if names::original_of_version(&stem).is_some_and(|original| stems.contains(original)) {
            return Err(another_version(&path));
        }
        kept.push(path);
    }
    Ok(kept)
}

/// Fails for `part1.npy.1` beside `part1.npy`, and for `part1_v2.npy` among `part0.npy` and
/// `part1.npy`: a name that adds something to another's, which is one of a larger family.
fn ensure_no_stray_version(paths: &[PathBuf]) -> Result<()> {
    let mut family_sizes = HashMap::<_, usize>::new();
    for path in paths {
        *family_sizes.entry(names::family(path)).or_default() += 1;
    }
    let size_of = |path: &Path| family_sizes[&names::family(path)];
    let sizes =
        HashMap::<_, _>::from_iter(paths.iter().map(|path| (names::stem(path), size_of(path))));
    for path in paths {
        let stem = names::stem(path);
        let extends_a_name = names::split_after_table_name(&stem).is_some_and(|(name, _)| {
            sizes.contains_key(&names::stem(OsStr::from_bytes(&name).as_ref()))
        });
        let strays = names::stem_parts(&stem)
            .any(|end| sizes.get(end).is_some_and(|&size| size > size_of(path)));
        if extends_a_name || strays {
            return Err(another_version(path));
        }
    }
    Ok(())
}

fn another_version(path: &Path) -> Error {
    error!(
        InvalidArgument,
        "{} looks like another version of a shard beside it; {PICK}",
        path.display()
    )
}

/// Fails if a temporary file shows that a shard is missing: it is being downloaded, or its place is empty
/// and later shards would take its row numbers. `paths` are sorted.
fn ensure_finished(temporaries: &[(PathBuf, TemporaryName)], paths: &[PathBuf]) -> Result<()> {
    let stems = HashSet::<_>::from_iter(paths.iter().map(|path| names::stem(path)));
    let lasts = HashMap::<_, _>::from_iter(paths.iter().map(|path| (names::family(path), path)));
    for (path, TemporaryName { finished, download }) in temporaries {
        let is_there = stems.contains(&names::stem(finished)) && *download != Some("aria2");
        let last = lasts.get(&names::family(finished));
        let leaves_a_gap =
            last.is_some_and(|last| names::natural_key(finished) < names::natural_key(last));
        let is_shard = last.is_some() || has_table_extension(finished);
        ensure!(
            is_there || !(leaves_a_gap || (download.is_some() && is_shard)),
            NotFound,
            "{} shows that the shard {} is unfinished or missing; finish it, or list the shards to \
             go without it",
            path.display(),
            finished.display()
        );
    }
    Ok(())
}

fn ensure_distinct(paths: &[PathBuf]) -> Result<()> {
    let mut seen = BTreeMap::new();
    for (key, path) in names::identities(paths).zip(paths) {
        if let Some(other) = seen.insert(key, path) {
            return Err(error!(
                InvalidArgument,
                "{} and {} look like one shard twice; {PICK}",
                other.display(),
                path.display()
            ));
        }
    }
    Ok(())
}

/// Fails if a counted set that the pattern has picked from is not in the folder as a whole.
fn ensure_complete(members: &[(CountedName, bool)]) -> Result<()> {
    let mut totals = BTreeMap::new();
    for (member, _) in members.iter().filter(|(_, picked)| *picked) {
        let total = *totals.entry(&member.prefix).or_insert(member.total);
        ensure!(
            total == member.total,
            InvalidArgument,
            "it mixes two sets of shards, one of {total} and one of {}; {PICK}",
            member.total
        );
    }
    let mut sets = BTreeMap::<_, BTreeSet<usize>>::new();
    for (member, _) in members {
        if totals.get(&member.prefix) == Some(&member.total) {
            sets.entry((&member.prefix, member.total)).or_default().insert(member.number);
        }
    }
    for ((prefix, total), numbers) in sets {
        // Some writers count from 0 and some from 1.
        let first = usize::from(!numbers.contains(&0));
        if let Some(missing) = (first..first + total).find(|number| !numbers.contains(number)) {
            let or_zero = if first == 1 && missing == total { "0 or " } else { "" };
            return Err(error!(
                NotFound,
                "shard {or_zero}{missing} of the {total} named {:?} is missing; fetch it, or list \
                 the shards to go without it",
                prefix.escape_ascii().to_string()
            ));
        }
    }
    Ok(())
}

/// The first and the last row of some tables, of which each has rows.
fn end_rows(parts: &[&Tensor]) -> Result<[Vec<u8>; 2]> {
    let read = |part: &Tensor, row: usize| {
        let mut bytes = vec![0; part.row_bytes()];
        part.read(&[row as i64], Form::Decoded, &mut bytes).map(|()| bytes)
    };
    let last = parts[parts.len() - 1];
    Ok([read(parts[0], 0)?, read(last, last.len() - 1)?])
}

/// Fails if one file looks like all the others joined, as after a save into their folder: its name
/// is unlike theirs, and it has as many rows as they have together.
pub(super) fn ensure_none_is_the_whole(paths: &[PathBuf], parts: &[&Tensor]) -> Result<()> {
    let total: usize = parts.iter().map(|part| part.len()).sum();
    let halves = (0..parts.len()).filter(|&i| total > 0 && 2 * parts[i].len() == total);
    for suspect in halves {
        let others = Vec::from_iter((0..parts.len()).filter(|&i| i != suspect));
        let families = HashSet::<_>::from_iter(others.iter().map(|&i| names::family(&paths[i])));
        if families.contains(&names::family(&paths[suspect])) {
            continue;
        }
        let filled =
            Vec::from_iter(others.iter().map(|&i| parts[i]).filter(|part| !part.is_empty()));
        let ends = end_rows(&filled)?;
        let same_ends = ends == end_rows(&[parts[suspect]])?;
        let is_whole = match others[..] {
            [other] => {
                // Two files of one constant value, such as zeros, are no sign of a copy.
                let [first, last] = &ends;
                let other_format = extension(&paths[other]) != extension(&paths[suspect]);
                same_ends && (first != last || other_format)
            }
            _ => same_ends || families.len() == 1,
        };
        ensure!(
            !is_whole,
            InvalidArgument,
            "{} looks like the other shards joined, which would give each row twice; move it, or \
             {PICK}",
            paths[suspect].display()
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_star_is_special_and_pieces_do_not_overlap() {
        let fits = |pattern: &str, name: &str| matches(pattern.as_bytes(), name.as_bytes());
        assert!(fits("*", "x") && fits("a*b**c*.npy", "abxc.npy") && fits("[1]?*", "[1]?.npy"));
        assert!(!fits("ab*ba", "aba") && !fits("*b*a*", "ab") && !fits("[1]*", "1.npy"));
    }
}
