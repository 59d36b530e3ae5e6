//! Lays the merged lists out as an index file, with the maps of ids that Faiss keeps beside them.

use super::base_index::{BaseIndex, Receipt};
use super::fingerprint::StreamingFingerprint;
use super::output_path::OutputPath;
use super::record;
use super::work_folder::WorkFolder;
use crate::error::Result;
use crate::host::atomic_file::AtomicFile;
use crate::host::memory;
use crate::index::faiss::{self, DirectMap, ID_SIZE};
use crate::index::model::Model;
use crate::index::spec::FaissIdMap;

/// What a merge gives, in this order for each list that has rows.
#[derive(Clone, Copy)]
pub(super) enum ListChunk<'a> {
    Codes(&'a [u8]),
    EndOfCodes,
    /// Of rows of the base index. In an inverted list they are as stored, before any id map.
    OldIds(&'a [i64]),
    NewIds(&'a [i64]),
}

/// Why the lists are merged. Only the pass that copies them counts as progress.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MergePass {
    Copy,
    ReadIds,
}

/// Hands every chunk of the lists to a function. It may be called several times.
pub(super) type Merge<'a> =
    &'a mut dyn FnMut(MergePass, &mut dyn FnMut(ListChunk) -> Result<()>) -> Result<()>;

type Write<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// The index file that is to be written.
pub(super) struct IndexWriter<'a> {
    pub(super) model: &'a Model,
    pub(super) base: Option<&'a BaseIndex>,
    /// Of each list.
    pub(super) lengths: &'a [usize],
    pub(super) id_map: Option<FaissIdMap>,
}

/// A direct map that is ready to be written.
enum NewDirectMap {
    None,
    /// The place of each id, from 0 on.
    Array(Vec<i64>),
    /// It is streamed.
    Hashtable,
}

impl IndexWriter<'_> {
    pub(super) fn write(
        &self,
        merge: Merge,
        folder: &WorkFolder,
        target: &mut OutputPath,
        receipt: Option<Receipt>,
    ) -> Result<()> {
        let places = self.places(merge)?;
        let mut file = AtomicFile::create(target.path(), self.size(&places)? as u64)?;
        folder.note_temporary(&file);
        let mut fingerprint = StreamingFingerprint::default();
        let write = &mut |bytes: &[u8]| {
            if receipt.is_some() {
                fingerprint.update(bytes);
            }
            file.write(bytes)
        };
        record::for_each_chunk(
            &|out| faiss::write_front(out, self.model, self.rows(), self.id_map),
            &mut *write,
        )?;
        if self.model.ivf.is_some() {
            self.write_direct_map(&places, merge, write)?;
            self.write_lists(merge, write)?;
        } else {
            self.write_flat(merge, write)?;
        }
        if let Some(base) = self.base {
            base.ensure_unchanged()?;
        }
        if let Some(receipt) = receipt {
            receipt.save(folder, fingerprint.fingerprint())?;
        }
        target.commit(file)
    }

    fn rows(&self) -> usize {
        self.lengths.iter().sum()
    }

    fn size(&self, places: &NewDirectMap) -> Result<usize> {
        let rows = self.rows();
        let head =
            record::length(&|out| faiss::write_head(out, self.model, self.lengths, self.id_map))?;
        let direct_map = match places {
            NewDirectMap::None => 0,
            NewDirectMap::Array(_) => rows,
            NewDirectMap::Hashtable => 1 + 2 * rows,
        };
        let in_lists = if self.model.ivf.is_some() { rows } else { 0 };
        let id_map = if self.id_map.is_some() { 1 + rows } else { 0 };
        Ok(head + rows * self.model.code_size() + (direct_map + in_lists + id_map) * ID_SIZE)
    }

    fn write_flat(&self, merge: Merge, write: Write) -> Result<()> {
        let with_ids = self.id_map.is_some();
        let count = self.rows().to_le_bytes();
        merge(MergePass::Copy, &mut |chunk| match chunk {
            ListChunk::Codes(codes) => write(codes),
            _ if !with_ids => Ok(()),
            ListChunk::EndOfCodes => write(&count),
            ListChunk::OldIds(ids) | ListChunk::NewIds(ids) => write(bytemuck::cast_slice(ids)),
        })?;
        // A list without rows has no chunks.
        if with_ids && self.rows() == 0 { write(&count) } else { Ok(()) }
    }

    /// All that follows the direct map.
    fn write_lists(&self, merge: Merge, write: Write) -> Result<()> {
        record::for_each_chunk(
            &|out| faiss::write_back(out, self.model, self.lengths),
            &mut *write,
        )?;
        self.merge_as_stored(merge, MergePass::Copy, |chunk| match chunk {
            ListChunk::Codes(codes) => write(codes),
            ListChunk::EndOfCodes => Ok(()),
            ListChunk::OldIds(ids) | ListChunk::NewIds(ids) => write(bytemuck::cast_slice(ids)),
        })?;
        if self.id_map.is_none() {
            return Ok(());
        }
        write(&self.rows().to_le_bytes())?;
        write(self.base.map_or(&[], BaseIndex::id_map))?;
        merge(MergePass::ReadIds, &mut |chunk| match chunk {
            ListChunk::NewIds(ids) => write(bytemuck::cast_slice(ids)),
            _ => Ok(()),
        })
    }

    /// The chunks with the ids that inverted lists store. Under an id map those are places in that
    /// map, which new rows take in the order of the file.
    fn merge_as_stored(
        &self,
        merge: Merge,
        pass: MergePass,
        mut take: impl FnMut(ListChunk) -> Result<()>,
    ) -> Result<()> {
        let mut unused = self.base.map_or(0, |base| base.lists.rows() as i64)..;
        let mut numbers = Vec::new();
        merge(pass, &mut |chunk| match chunk {
            ListChunk::NewIds(ids) if self.id_map.is_some() => {
                numbers.clear();
                numbers.extend(unused.by_ref().take(ids.len()));
                take(ListChunk::NewIds(&numbers))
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
        self.merge_as_stored(merge, MergePass::ReadIds, |chunk| match chunk {
            ListChunk::OldIds(ids) | ListChunk::NewIds(ids) => {
                ids.iter().zip(&mut places).try_for_each(|(&id, place)| visit(id, place))
            }
            _ => Ok(()),
        })
    }

    /// A map of the base index's kind. An array holds only the ids from 0 to the number of
    /// rows, so with others it becomes a hash table.
    fn places(&self, merge: Merge) -> Result<NewDirectMap> {
        match self.base.map_or(DirectMap::None, |base| base.lists.direct_map) {
            DirectMap::None => return Ok(NewDirectMap::None),
            DirectMap::Hashtable => return Ok(NewDirectMap::Hashtable),
            DirectMap::Array => {}
        }
        let mut places = memory::filled(-1, self.rows(), "the direct map")?;
        self.each_place(merge, |id, place| {
            if let Some(slot) = places.get_mut(id as usize) {
                *slot = place;
            }
            Ok(())
        })?;
        Ok(if places.contains(&-1) { NewDirectMap::Hashtable } else { NewDirectMap::Array(places) })
    }

    fn write_direct_map(&self, places: &NewDirectMap, merge: Merge, write: Write) -> Result<()> {
        let kind = match places {
            NewDirectMap::None => DirectMap::None,
            NewDirectMap::Array(_) => DirectMap::Array,
            NewDirectMap::Hashtable => DirectMap::Hashtable,
        };
        record::for_each_chunk(
            &|out| faiss::write_direct_map_head(out, kind, self.rows()),
            &mut *write,
        )?;
        match places {
            NewDirectMap::None => Ok(()),
            NewDirectMap::Array(places) => write(bytemuck::cast_slice(places)),
            NewDirectMap::Hashtable => {
                self.each_place(merge, |id, place| write(bytemuck::bytes_of(&[id, place])))
            }
        }
    }
}
