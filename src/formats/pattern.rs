//! Finds the shards that a folder or a pattern stands for, in any number of folders.
//!
//! Only `*` is special, in any part of a pattern. A part that is just `**` stands for any depth of
//! folders. `folder` picks the entries of each folder on the way.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::folder::{self, Wanted};
use crate::error::{Result, ensure};
use crate::host::interrupt;
use crate::table::MAX_SHARDS;

const ANY_DEPTH: &str = "**";

fn has_star(text: &OsStr) -> bool {
    text.as_bytes().contains(&b'*')
}

/// The shards in order, or `None` if `path` is neither a folder nor a pattern.
pub(super) fn shards(path: &Path) -> Result<Option<Vec<PathBuf>>> {
    let mut search = ShardSearch { path, found: Vec::new(), visited: HashSet::new() };
    if path.is_dir() {
        search.add_files(path, "*".as_ref(), Wanted::Shards)?;
    } else if has_star(path.as_os_str()) && !path.exists() {
        let mut parts = Vec::from_iter(path);
        if parts.last().is_some_and(|&last| last == ANY_DEPTH) {
            parts.push("*".as_ref());
        }
        search.follow(Path::new(""), &parts)?;
    } else {
        return Ok(None);
    }
    ensure!(!search.found.is_empty(), NotFound, "{}: no table file is there", path.display());
    Ok(Some(search.found))
}

/// The files that `path` stands for: its shards, or itself.
pub(crate) fn list_shards(path: &Path) -> Result<Vec<PathBuf>> {
    Ok(shards(path)?.unwrap_or_else(|| vec![path.into()]))
}

struct ShardSearch<'a> {
    /// The folder or the pattern.
    path: &'a Path,
    found: Vec<PathBuf>,
    /// Each folder that `**` has reached, with the parts that were left. Links may lead to one twice.
    visited: HashSet<(PathBuf, usize)>,
}

impl ShardSearch<'_> {
    /// Adds what the `parts` of the pattern lead to from `folder`.
    fn follow(&mut self, folder: &Path, parts: &[&OsStr]) -> Result<()> {
        interrupt::check()?;
        let Some((&part, rest)) = parts.split_first() else {
            // The last part had no star, so it has named a file or a folder of shards.
            return match folder.is_dir() {
                true => self.add_files(folder, "*".as_ref(), Wanted::Shards),
                false => self.add(folder.into()),
            };
        };
        if part == ANY_DEPTH {
            return self.follow_any_depth(folder, parts);
        }
        let named = folder.join(part);
        if named.symlink_metadata().is_ok() {
            return if rest.is_empty() || named.is_dir() {
                self.follow(&named, rest)
            } else {
                Ok(())
            };
        }
        if !has_star(part) {
            return Ok(());
        }
        if rest.is_empty() {
            // With `**`, the subfolders are searched in their own turn.
            let is_deep = self.path.iter().any(|part| part == ANY_DEPTH);
            return self.add_files(
                folder,
                part,
                if is_deep { Wanted::Files } else { Wanted::Shards },
            );
        }
        folder::entries(folder, part, Wanted::Folders)?
            .iter()
            .try_for_each(|inner| self.follow(inner, rest))
    }

    fn follow_any_depth(&mut self, folder: &Path, parts: &[&OsStr]) -> Result<()> {
        let real = Path::new(".").join(folder).canonicalize().unwrap_or_else(|_| folder.into());
        if !self.visited.insert((real, parts.len())) {
            return Ok(());
        }
        self.follow(folder, &parts[1..])?;
        let inner = folder::entries(folder, "*".as_ref(), Wanted::Folders)?;
        inner.iter().try_for_each(|inner| self.follow(inner, parts))
    }

    fn add_files(&mut self, folder: &Path, pattern: &OsStr, wanted: Wanted) -> Result<()> {
        for entry in folder::entries(folder, pattern, wanted)? {
            match folder::is_partition(&entry) {
                true => self.add_files(&entry, "*".as_ref(), Wanted::Shards)?,
                false => self.add(entry)?,
            }
        }
        Ok(())
    }

    fn add(&mut self, file: PathBuf) -> Result<()> {
        self.found.push(file);
        ensure!(
            self.found.len() <= MAX_SHARDS,
            InvalidArgument,
            "{} has more than {MAX_SHARDS} shards, which is the limit; join some of them",
            self.path.display()
        );
        Ok(())
    }
}
