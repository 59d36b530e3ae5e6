//! Lays the merged lists out as an index file, with the maps of ids that Faiss keeps beside them.

use super::base_index::{Receipt, Start};
use super::fingerprint::Passing;
use super::output_path::Target;
use super::record;
use super::work_folder::Folder;
use crate::error::Result;
use crate::host::atomic_file::AtomicFile;
use crate::host::memory;
use crate::index::faiss::{self, DirectMap, ID_SIZE};
use crate::index::model::Model;
use crate::index::spec::IdMap;

/// What a merge gives, in this order for each list that has rows.
#[derive(Clone, Copy)]
pub(super) enum Piece<'a> {
    Codes(&'a [u8]),
    EndOfCodes,
    /// Of rows of the starting file. In an inverted list they are as stored, before any id map.
    OldIds(&'a [i64]),
    NewIds(&'a [i64]),
}

/// Why the lists are merged. Only the pass that copies them counts as progress.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    Copy,
    ReadIds,
}

/// Hands every piece of the lists to a function. It may be called several times.
pub(super) type Merge<'a> =
    &'a mut dyn FnMut(Pass, &mut dyn FnMut(Piece) -> Result<()>) -> Result<()>;

type Write<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// The index file that is to be written.
pub(super) struct Output<'a> {
    pub(super) model: &'a Model,
    pub(super) start: Option<&'a Start>,
    /// Of each list.
    pub(super) lengths: &'a [usize],
    pub(super) id_map: Option<IdMap>,
}

/// A direct map that is ready to be written.
enum Places {
    None,
    /// The place of each id, from 0 on.
    Array(Vec<i64>),
    /// It is streamed.
    Hashtable,
}

impl Output<'_> {
    pub(super) fn write(
        &self,
        merge: Merge,
        folder: &Folder,
        target: &mut Target,
        receipt: Option<Receipt>,
    ) -> Result<()> {
        let places = self.places(merge)?;
        let mut file = AtomicFile::create(target.path(), self.size(&places)? as u64)?;
        folder.watch(&file);
        let mut passing = Passing::default();
        let write = &mut |bytes: &[u8]| {
            if receipt.is_some() {
                passing.update(bytes);
            }
            file.write(bytes)
        };
        record::pour(
            &|out| faiss::write_front(out, self.model, self.rows(), self.id_map),
            &mut *write,
        )?;
        if self.model.ivf.is_some() {
            self.write_direct_map(&places, merge, write)?;
            self.write_lists(merge, write)?;
        } else {
            self.write_flat(merge, write)?;
        }
        self.start.map(Start::ensure_unchanged).transpose()?;
        if let Some(receipt) = receipt {
            receipt.save(folder, passing.fingerprint())?;
        }
        target.commit(file)
    }

    fn rows(&self) -> usize {
        self.lengths.iter().sum()
    }

    fn size(&self, places: &Places) -> Result<usize> {
        let rows = self.rows();
        let head =
            record::length(&|out| faiss::write_head(out, self.model, self.lengths, self.id_map))?;
        let direct_map = match places {
            Places::None => 0,
            Places::Array(_) => rows,
            Places::Hashtable => 1 + 2 * rows,
        };
        let in_lists = if self.model.ivf.is_some() { rows } else { 0 };
        let id_map = if self.id_map.is_some() { 1 + rows } else { 0 };
        Ok(head + rows * self.model.code_size() + (direct_map + in_lists + id_map) * ID_SIZE)
    }

    fn write_flat(&self, merge: Merge, write: Write) -> Result<()> {
        let with_ids = self.id_map.is_some();
        let count = self.rows().to_le_bytes();
        merge(Pass::Copy, &mut |piece| match piece {
            Piece::Codes(codes) => write(codes),
            _ if !with_ids => Ok(()),
            Piece::EndOfCodes => write(&count),
            Piece::OldIds(ids) | Piece::NewIds(ids) => write(bytemuck::cast_slice(ids)),
        })?;
        // A list without rows has no pieces.
        if with_ids && self.rows() == 0 { write(&count) } else { Ok(()) }
    }

    /// All that follows the direct map.
    fn write_lists(&self, merge: Merge, write: Write) -> Result<()> {
        record::pour(&|out| faiss::write_back(out, self.model, self.lengths), &mut *write)?;
        self.merge_as_stored(merge, Pass::Copy, |piece| match piece {
            Piece::Codes(codes) => write(codes),
            Piece::EndOfCodes => Ok(()),
            Piece::OldIds(ids) | Piece::NewIds(ids) => write(bytemuck::cast_slice(ids)),
        })?;
        if self.id_map.is_none() {
            return Ok(());
        }
        write(&self.rows().to_le_bytes())?;
        write(self.start.map_or(&[], Start::id_map))?;
        merge(Pass::ReadIds, &mut |piece| match piece {
            Piece::NewIds(ids) => write(bytemuck::cast_slice(ids)),
            _ => Ok(()),
        })
    }

    /// The pieces with the ids that inverted lists store. Under an id map those are places in that
    /// map, which new rows take in the order of the file.
    fn merge_as_stored(
        &self,
        merge: Merge,
        pass: Pass,
        mut take: impl FnMut(Piece) -> Result<()>,
    ) -> Result<()> {
        let mut unused = self.start.map_or(0, |start| start.lists.rows() as i64)..;
        let mut numbers = Vec::new();
        merge(pass, &mut |piece| match piece {
            Piece::NewIds(ids) if self.id_map.is_some() => {
                numbers.clear();
                numbers.extend(unused.by_ref().take(ids.len()));
                take(Piece::NewIds(&numbers))
            }
            other => take(other),
        })
    }

    /// Calls `visit` with each stored id and its place: its list times 2^32, plus its row there.
    fn each_place(
        &self,
        merge: Merge,
        mut visit: impl FnMut(i64, i64) -> Result<()>,
    ) -> Result<()> {
        let lists = (0i64..).zip(self.lengths);
        let mut places = lists.flat_map(|(list, &len)| (list << 32..).take(len));
        self.merge_as_stored(merge, Pass::ReadIds, |piece| match piece {
            Piece::OldIds(ids) | Piece::NewIds(ids) => {
                ids.iter().zip(&mut places).try_for_each(|(&id, place)| visit(id, place))
            }
            _ => Ok(()),
        })
    }

    /// A map of the starting file's kind. An array holds only the ids from 0 to the number of
    /// rows, so with others it becomes a hash table.
    fn places(&self, merge: Merge) -> Result<Places> {
        match self.start.map_or(DirectMap::None, |start| start.lists.direct_map) {
            DirectMap::None => return Ok(Places::None),
            DirectMap::Hashtable => return Ok(Places::Hashtable),
            DirectMap::Array => {}
        }
        let mut places = memory::filled(-1, self.rows(), "the direct map")?;
        self.each_place(merge, |id, place| {
            if let Some(slot) = places.get_mut(id as usize) {
                *slot = place;
            }
            Ok(())
        })?;
        Ok(if places.contains(&-1) { Places::Hashtable } else { Places::Array(places) })
    }

    fn write_direct_map(&self, places: &Places, merge: Merge, write: Write) -> Result<()> {
        let kind = match places {
            Places::None => DirectMap::None,
            Places::Array(_) => DirectMap::Array,
            Places::Hashtable => DirectMap::Hashtable,
        };
        record::pour(&|out| faiss::write_direct_map_head(out, kind, self.rows()), &mut *write)?;
        match places {
            Places::None => Ok(()),
            Places::Array(places) => write(bytemuck::cast_slice(places)),
            Places::Hashtable => {
                self.each_place(merge, |id, place| write(bytemuck::bytes_of(&[id, place])))
            }
        }
    }
}
