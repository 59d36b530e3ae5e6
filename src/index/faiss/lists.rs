//! Finds the rows in an index file.
//!
//! The file holds the length of each list, and then each list's codes followed by its ids.
//! [`InvertedLists`] keeps the running sum of the lengths, and lends a list as slices of the mapped
//! file.

use std::ops::Range;

use super::field_reader::{FieldReader, same};
use super::format::{ARRAY_LISTS, EVERY_LENGTH, Fourcc, ID_SIZE, SPARSE_LENGTHS};
use crate::error::{Result, ensure, error};
use crate::host::memory;
use crate::index::spec::FaissIdMap;

/// The places of the lists in a file. `Flat` has one list.
#[derive(Debug)]
pub(crate) struct InvertedLists {
    /// The offset of the first list.
    start: usize,
    code_size: usize,
    /// The rows before each list, and then all rows.
    before: Vec<usize>,
    /// Whether each list's ids follow its codes. In `Flat` they are the row numbers.
    inverted: bool,
    /// The kind of id map, and the offset of its ids. The lists' own ids are then places in it.
    id_map: Option<(FaissIdMap, usize)>,
    pub(crate) direct_map: DirectMap,
}

/// How Faiss finds the place of an id in inverted lists. The numbers are the file's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DirectMap {
    None = 0,
    Array = 1,
    Hashtable = 2,
}

/// One list, in place. No part is aligned.
#[derive(Clone, Copy)]
pub(crate) struct InvertedList<'a> {
    pub(crate) len: usize,
    pub(crate) codes: &'a [u8],
    /// Empty if the stored ids are the row numbers.
    ids: &'a [u8],
    /// Empty if the file has none.
    id_map: &'a [u8],
}

fn id_at(ids: &[u8], place: usize) -> Option<i64> {
    ids.as_chunks().0.get(place).map(|id| i64::from_le_bytes(*id))
}

impl<'a> InvertedList<'a> {
    /// Rows of `dim` columns that go by their numbers.
    pub(crate) fn of_rows(values: &'a [f32], dim: usize) -> Self {
        Self { len: values.len() / dim, codes: bytemuck::cast_slice(values), ids: &[], id_map: &[] }
    }

    /// The codes from that of `row`, which must exist, to the last.
    pub(crate) fn codes_from(&self, row: usize) -> &'a [u8] {
        &self.codes[row * (self.codes.len() / self.len)..]
    }

    /// The row's id before any id map.
    pub(crate) fn stored_id(&self, row: usize) -> i64 {
        id_at(self.ids, row).unwrap_or(row as i64)
    }

    /// -1 for a row that a damaged id map lacks.
    pub(crate) fn id(&self, row: usize) -> i64 {
        let stored = self.stored_id(row);
        if self.id_map.is_empty() {
            stored
        } else {
            id_at(self.id_map, stored as usize).unwrap_or(-1)
        }
    }
}

impl InvertedLists {
    pub(super) fn flat(start: usize, code_size: usize, rows: usize) -> Self {
        let before = vec![0, rows];
        Self {
            start,
            code_size,
            before,
            inverted: false,
            id_map: None,
            direct_map: DirectMap::None,
        }
    }

    /// Reads the ids with which an id map ends.
    pub(super) fn read_id_map(&mut self, fields: &mut FieldReader, kind: FaissIdMap) -> Result<()> {
        fields.expect(self.rows(), "the number of ids")?;
        self.id_map = Some((kind, fields.at));
        fields.take(self.rows(), ID_SIZE, "the ids").map(drop)
    }

    /// Reads the block of an index with `lists` lists and `rows` rows.
    pub(super) fn read(
        fields: &mut FieldReader,
        lists: usize,
        code_size: usize,
        rows: usize,
        direct_map: DirectMap,
    ) -> Result<Self> {
        match &fields.get("the tag of the lists")? {
            &ARRAY_LISTS => {}
            b"ilod" => {
                return Err(error!(
                    BadFormat,
                    "its lists are in another file (OnDiskInvertedLists), which is not supported; \
                     merge them into an ArrayInvertedLists in Faiss, and write the index again"
                ));
            }
            tag => {
                let tag = tag.escape_ascii();
                return Err(error!(BadFormat, "its lists have the unsupported tag \"{tag}\""));
            }
        }
        fields.expect(lists, "the number of lists")?;
        fields.expect(code_size, "the lists' code size")?;
        let mut before = lengths(fields, lists)?;
        let mut sum = 0usize;
        for slot in &mut before {
            sum = sum.saturating_add(std::mem::replace(slot, sum));
        }
        same(rows, sum, "the number of rows")?;
        let start = fields.at;
        fields.take(rows, code_size + ID_SIZE, "the lists")?;
        Ok(Self { start, code_size, before, inverted: true, id_map: None, direct_map })
    }

    /// How many lists there are.
    pub(crate) fn len(&self) -> usize {
        self.before.len() - 1
    }

    /// How many rows they hold.
    pub(crate) fn rows(&self) -> usize {
        self.before[self.len()]
    }

    pub(crate) fn rows_before(&self, list: usize) -> usize {
        self.before[list]
    }

    /// Whether the file stores ids. A plain `Flat` one does not.
    pub(crate) fn has_ids(&self) -> bool {
        self.inverted || self.id_map.is_some()
    }

    pub(crate) fn id_map_kind(&self) -> Option<FaissIdMap> {
        self.id_map.map(|(kind, _)| kind)
    }

    /// The ids of the id map, if there is one. `file` is what was read.
    pub(crate) fn id_map<'a>(&self, file: &'a [u8]) -> &'a [u8] {
        self.id_map.map_or(&[], |(_, start)| &file[start..][..self.rows() * ID_SIZE])
    }

    /// Where a list's codes and ids are in the file.
    pub(crate) fn byte_range(&self, list: usize) -> Range<usize> {
        let row_bytes = self.code_size + if self.inverted { ID_SIZE } else { 0 };
        self.start + self.before[list] * row_bytes..self.start + self.before[list + 1] * row_bytes
    }

    /// `file` is what was read.
    pub(crate) fn get<'a>(&self, file: &'a [u8], list: usize) -> InvertedList<'a> {
        let len = self.before[list + 1] - self.before[list];
        let (codes, ids) = file[self.byte_range(list)].split_at(len * self.code_size);
        InvertedList { len, codes, ids, id_map: self.id_map(file) }
    }
}

/// Each list's length, and a zero. The file held as many centroids, which justifies the memory.
fn lengths(fields: &mut FieldReader, lists: usize) -> Result<Vec<usize>> {
    let mut lengths = memory::zeroed(lists + 1, "the lists' lengths")?;
    let tag: Fourcc = fields.get("the layout of the lists' lengths")?;
    let stored: Vec<usize> = fields.vec("the lists' lengths")?;
    if tag == EVERY_LENGTH {
        same(stored.len(), lists, "the number of lengths")?;
        lengths[..lists].copy_from_slice(&stored);
        return Ok(lengths);
    }
    let (pairs, odd) = stored.as_chunks();
    ensure!(
        tag == SPARSE_LENGTHS && odd.is_empty(),
        BadFormat,
        "the lists' lengths are {} numbers tagged \"{}\", which is no known layout",
        stored.len(),
        tag.escape_ascii()
    );
    let mut next = 0;
    for &[list, length] in pairs {
        ensure!(
            (next..lists).contains(&list),
            BadFormat,
            "it gives a length for list {list}, which is out of order or not among its {lists}"
        );
        lengths[list] = length;
        next = list + 1;
    }
    Ok(lengths)
}
