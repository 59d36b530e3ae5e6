//! What the names of shards say: their order, which are backups, and how many there should be.
//!
//! The order fixes the row numbers of a table, so it depends on the names alone, and on no locale.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::extension::has_table_extension;

/// What editors and people add to the name of a backup or a draft.
const TEMPORARY_WORDS: [&str; 9] =
    ["backup", "bak", "lock", "old", "orig", "save", "swp", "temp", "tmp"];
/// What downloaders add until they have finished. aria2's file lies beside the unfinished one.
const DOWNLOAD_WORDS: [&str; 6] =
    ["aria2", "crdownload", "download", "incomplete", "part", "partial"];
/// Words that make `part1 copy.npy` or `part1_bak.npy` a spare of `part1.npy`.
const COPY_WORDS: [&str; 7] = ["backup", "bak", "copy", "draft", "orig", "temp", "tmp"];
/// Words that leave open which of the two files is meant.
const VERSION_WORDS: [&str; 3] = ["fixed", "new", "old"];
const SEPARATORS: &[u8] = b" -_.()";

/// The name in lower case, less any extension of a table.
pub(super) fn stem(path: &Path) -> Vec<u8> {
    let name = if has_table_extension(path) { path.file_stem() } else { path.file_name() };
    name.unwrap_or_default().as_bytes().to_ascii_lowercase()
}

fn runs(stem: &[u8]) -> impl Iterator<Item = &[u8]> {
    stem.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit())
}

/// `name` with each number as one `0`.
fn blank_numbers(name: &[u8]) -> Vec<u8> {
    let blanked = runs(name).map(|run| if run[0].is_ascii_digit() { &b"0"[..] } else { run });
    blanked.flatten().copied().collect()
}

/// What names have in common that differ only in their numbers.
pub(super) fn family(path: &Path) -> Vec<u8> {
    blank_numbers(&stem(path))
}

/// Sorts runs of digits by their value, however long.
pub(super) fn natural_key(path: &Path) -> Vec<(usize, Vec<u8>)> {
    let key = |run: &[u8]| {
        if !run[0].is_ascii_digit() {
            return (usize::MAX, run.to_vec());
        }
        let digits = &run[run.iter().take_while(|&&digit| digit == b'0').count()..];
        (digits.len(), digits.to_vec())
    };
    runs(&stem(path)).map(key).collect()
}

/// Puts `part2` before `part10`, and names of one length in the order of their letters, as `ls`
/// does. That keeps hexadecimal numbers and hashes in order, in which digits are no decimal numbers.
pub(super) fn sort(paths: &mut Vec<PathBuf>) {
    *paths = order(paths).into_iter().map(|i| std::mem::take(&mut paths[i])).collect();
}

/// The positions of the paths, in the order of [`sort`].
fn order(paths: &[PathBuf]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..paths.len());
    order.sort_by_cached_key(|&i| (natural_key(&paths[i]), &paths[i]));
    let mut lengths = HashMap::<_, HashSet<usize>>::new();
    for path in paths {
        lengths.entry(family(path)).or_default().insert(stem(path).len());
    }
    let mut by_length = BTreeMap::<usize, Vec<usize>>::new();
    for (place, &i) in order.iter().enumerate() {
        // Among `r2-10`, `r10-2` and `r2-9`, the numbers are plainly decimal and not padded.
        if lengths[&family(&paths[i])].len() == 1 {
            by_length.entry(stem(&paths[i]).len()).or_default().push(place);
        }
    }
    for places in by_length.into_values() {
        let mut group = Vec::from_iter(places.iter().map(|&place| order[place]));
        group.sort_by_cached_key(|&i| stem(&paths[i]));
        for (place, i) in places.into_iter().zip(group) {
            order[place] = i;
        }
    }
    order
}

/// The positions of listed paths: in the order of a folder's shards if the paths differ only in
/// their numbers, also in their folders' names, and otherwise as they are listed.
pub(crate) fn shard_order(paths: &[&Path]) -> Vec<usize> {
    let mut whole_paths = paths.iter().map(|path| blank_numbers(path.as_os_str().as_bytes()));
    let first = whole_paths.next();
    if !whole_paths.all(|other| Some(other) == first) {
        return Vec::from_iter(0..paths.len());
    }
    // Only a path's last name counts in a folder, so each path becomes one name.
    let as_one_name = |path: &&Path| {
        let bytes = path.as_os_str().as_bytes().iter();
        let name = bytes.map(|&byte| if byte == b'/' { b'_' } else { byte });
        PathBuf::from(OsString::from_vec(name.collect()))
    };
    order(&Vec::from_iter(paths.iter().map(as_one_name)))
}

/// For each path, what tells it from another shard. `part1.npy` and `part01.npz` get the same.
pub(super) fn identities(paths: &[PathBuf]) -> impl Iterator<Item = Vec<(usize, Vec<u8>)>> {
    // In `01a1` and `1a01`, the zeros are no padding.
    let one_length = paths.windows(2).all(|pair| stem(&pair[0]).len() == stem(&pair[1]).len());
    paths.iter().map(move |path| if one_length { vec![(0, stem(path))] } else { natural_key(path) })
}

/// A name that is a backup's, a draft's or an unfinished download's, whatever else is in its folder.
pub(super) struct TemporaryName {
    /// The name of the real file.
    pub(super) finished: PathBuf,
    /// The word that says so, if it is a download.
    pub(super) download: Option<&'static str>,
}

impl TemporaryName {
    pub(super) fn parse(name: &Path) -> Option<Self> {
        let bytes = name.as_os_str().as_bytes();
        // `numpy.save("part1.tmp", ...)` writes part1.tmp.npy.
        let (finished, added) = split_after_table_name(bytes).unwrap_or_else(|| {
            let stem = if has_table_extension(name) { name.file_stem() } else { name.file_name() };
            let stem = stem.unwrap_or_default().as_bytes();
            let dot = stem.iter().rposition(|&byte| byte == b'.').unwrap_or(stem.len());
            ([&stem[..dot], &bytes[stem.len()..]].concat(), &stem[dot..])
        });
        let added = added.to_ascii_lowercase();
        let words = Vec::from_iter(added.split(|byte| !byte.is_ascii_alphanumeric()));
        let download = DOWNLOAD_WORDS.into_iter().find(|word| words.contains(&word.as_bytes()));
        let is_temporary_word = |word: &&[u8]| {
            TEMPORARY_WORDS
                .iter()
                .any(|known| known.as_bytes() == trim_end(word, u8::is_ascii_digit))
        };
        let by_an_editor = bytes.ends_with(b"~") || bytes.ends_with(b"#");
        let finished = OsStr::from_bytes(finished.strip_prefix(b"#").unwrap_or(&finished)).into();
        (by_an_editor || download.is_some() || words.iter().any(is_temporary_word))
            .then_some(Self { finished, download })
    }
}

/// `part1.npy` and `.bak2` of `part1.npy.bak2`.
pub(super) fn split_after_table_name(name: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let is_table = |len: usize| has_table_extension(OsStr::from_bytes(&name[..len]).as_ref());
    let end = (1..name.len()).find(|&at| !name[at].is_ascii_alphanumeric() && is_table(at))?;
    Some((name[..end].to_vec(), &name[end..]))
}

/// The parts of a stem before and after each separator, such as `part1` of `part1_v2`.
pub(super) fn stem_parts(stem: &[u8]) -> impl Iterator<Item = &[u8]> {
    let cuts = (0..stem.len()).filter(|&at| SEPARATORS.contains(&stem[at]));
    cuts.flat_map(|at| [&stem[..at], &stem[at + 1..]])
}

fn trim_end(mut text: &[u8], unwanted: impl Fn(&u8) -> bool) -> &[u8] {
    while let [rest @ .., last] = text
        && unwanted(last)
    {
        text = rest;
    }
    text
}

/// What comes before one of `words` at the end of `stem`, as in `part1 - copy (2)`.
fn before_word<'a>(stem: &'a [u8], words: &[&str]) -> Option<&'a [u8]> {
    let is_separator = |byte: &u8| SEPARATORS.contains(byte);
    let stem = trim_end(stem, |byte| byte.is_ascii_digit() || is_separator(byte));
    let before = words.iter().find_map(|word| stem.strip_suffix(word.as_bytes()))?;
    before.last().is_some_and(is_separator).then(|| trim_end(before, is_separator))
}

/// The stem of which this one would be a spare copy.
pub(super) fn original_of_copy(stem: &[u8]) -> Option<&[u8]> {
    let after_word = |word: &&str| {
        let (separator, rest) = stem.strip_prefix(word.as_bytes())?.split_first()?;
        SEPARATORS.contains(separator).then(|| rest.strip_prefix(b"of ").unwrap_or(rest))
    };
    before_word(stem, &COPY_WORDS).or_else(|| COPY_WORDS.iter().find_map(after_word))
}

/// The stem of which this one would be another version. A second download is `part1 (1)`.
pub(super) fn original_of_version(stem: &[u8]) -> Option<&[u8]> {
    let downloaded = || {
        let before = trim_end(stem.strip_suffix(b")")?, u8::is_ascii_digit).strip_suffix(b"(")?;
        Some(before.trim_ascii_end())
    };
    before_word(stem, &VERSION_WORDS).or_else(downloaded)
}

/// A name such as `train-00001-of-00004`.
pub(super) struct CountedName {
    pub(super) prefix: Vec<u8>,
    pub(super) number: usize,
    pub(super) total: usize,
}

impl CountedName {
    pub(super) fn parse(name: &Path) -> Option<Self> {
        let stem = stem(name);
        let runs = Vec::from_iter(runs(&stem));
        let is_of = |run: &&[u8]| matches!(*run, b"-of-" | b"_of_" | b" of " | b"of");
        let at = runs.iter().rposition(is_of)?;
        let value = |run: &[u8]| str::from_utf8(run).ok()?.parse::<u32>().ok();
        let number = value(runs[at.checked_sub(1)?])? as usize;
        let total = value(runs.get(at + 1)?)? as usize;
        (number <= total).then(|| Self { prefix: runs[..at - 1].concat(), number, total })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_sorted(ordered: &[impl AsRef<Path>]) {
        let ordered = Vec::from_iter(ordered.iter().map(|name| name.as_ref().to_path_buf()));
        let mut paths = ordered.clone();
        paths.reverse();
        sort(&mut paths);
        assert_eq!(paths, ordered);
    }

    #[test]
    fn numbers_sort_by_value_even_past_64_bits() {
        assert_sorted(&[
            "9.npy",
            "10.npy",
            "a.npy",
            "part.npy",
            "part0.npy",
            "Part2.npy",
            "part2-9.npy",
            "part2-10.npy",
            "part00010.NPY",
            "part99999999999999999999.npy",
            "part100000000000000000000.npy",
            "part.2",
            "part.10000",
        ]);
    }

    #[test]
    fn listed_paths_are_sorted_only_if_they_differ_in_nothing_but_numbers() {
        let order = |paths: &[&str]| shard_order(&Vec::from_iter(paths.iter().map(Path::new)));
        assert_eq!(order(&["part10.npy", "part2.npy", "part2.npy", "part1.npy"]), [3, 1, 2, 0]);
        assert_eq!(order(&["day10/0.npy", "day2/10.npy", "day2/9.npy"]), [2, 1, 0]);
        // Names of one length go by their letters, as in a folder.
        assert_eq!(order(&["d/r2-10.npy", "d/r10-2.npy"]), [1, 0]);
        assert_eq!(order(&["b2.npy", "a1.npy"]), [0, 1]);
        assert_eq!(order(&["2.npy", "1.npz"]), [0, 1]);
        assert_eq!(order(&["", ""]), [0, 1]);
        assert!(order(&[]).is_empty());
    }

    #[test]
    fn a_grid_of_unpadded_numbers_keeps_its_order() {
        let name = |cell| format!("rank{}-step{}.npy", cell / 12, cell % 12);
        assert_sorted(&Vec::from_iter((0..144).map(name).chain(["valid0.npy".into()])));
    }

    #[test]
    fn hexadecimal_names_sort_by_their_letters_in_each_set() {
        let set = |prefix| (0..0x300).map(move |number| format!("{prefix}-{number:03x}.npy"));
        assert_sorted(&Vec::from_iter(set("test").chain(set("train"))));
    }
}
