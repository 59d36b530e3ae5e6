//! Streams the blocks into an index file.
//!
//! A list's rows keep the order in which they were added, so the file does not depend on where the
//! blocks' edges are. At most [`FAN_IN`] files are open at a time: while there are more, ranks
//! merge neighbours into longer files. Memory is that many buffers, and a length for each list.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::add::AddCall;
use super::base_index::{BaseIndex, Receipt};
use super::context::{BuildContext, Heartbeat};
use super::index_writer::{IndexWriter, ListChunk, MergePass};
use super::output_path::OutputPath;
use super::record::{RecordFile, RecordKey};
use super::sorted_run::{RunHeader, RunReader};
use super::stage::BuildStage;
use super::work_folder::MERGED;
use crate::error::Result;
use crate::host::{interrupt, memory, parallel};
use crate::index::faiss::{ID_SIZE, InvertedList};
use crate::index::model::{Ivf, Model};
use crate::index::spec::FaissIdMap;

const FAN_IN: usize = 128;
/// The bytes that are copied from one heartbeat to the next.
const HEARTBEAT_BYTES: usize = 64 << 20;
/// The ids in a chunk.
const IDS_PER_CHUNK: usize = 1 << 12;

/// The files that are left after `level` rounds of merging, which are the blocks at first.
#[derive(Clone, Copy)]
struct MergeLevel<'a> {
    context: &'a BuildContext<'a>,
    model: &'a Model,
    adds: &'a [AddCall],
    level: usize,
    files: usize,
}

/// Collective. `base` is the index that the adds go after. Rank 0 has the `target`.
pub(super) fn write(
    context: &BuildContext,
    model: &Model,
    id_map: Option<FaissIdMap>,
    base: Option<&BaseIndex>,
    adds: &[AddCall],
    target: Option<&mut OutputPath>,
    receipt: Option<Receipt>,
) -> Result<()> {
    let files = adds.iter().map(AddCall::blocks).sum();
    let mut level = MergeLevel { context, model, adds, level: 0, files };
    let rounds = std::iter::successors(Some(files), |files| Some(files.div_ceil(FAN_IN)));
    let rounds = rounds.take_while(|&files| files > FAN_IN).count();
    let added: usize = adds.iter().map(|add| add.count).sum();
    let mut done = 0;
    let total = added * (rounds + 1) + base.map_or(0, |base| base.lists.rows());
    for _ in 0..rounds {
        let next =
            MergeLevel { level: level.level + 1, files: level.files.div_ceil(FAN_IN), ..level };
        context.with_heartbeats(BuildStage::Write, &mut done, total, |heartbeat| {
            context.part(next.files).try_for_each(|group| level.combine(group, &next, heartbeat))
        })?;
        level = next;
    }
    context.with_heartbeats(BuildStage::Write, &mut done, total, |heartbeat| match target {
        Some(target) => level.finish(base, id_map, target, receipt, heartbeat),
        None => Ok(()),
    })
}

impl MergeLevel<'_> {
    fn record_file(&self, mut file: usize) -> RecordFile {
        let name = format!("{MERGED}-{}-{file}", self.level);
        let mut key = RecordKey::default().with(format_args!("{name}"));
        for add in self.adds {
            if self.level == 0 && file < add.blocks() {
                let (name, key) = add.block(file);
                return self.context.folder.record_file(&name, key);
            }
            file = file.saturating_sub(add.blocks());
            key = key.with(add.key);
        }
        self.context.folder.record_file(&name, key)
    }

    fn lists(&self) -> usize {
        self.model.ivf.as_ref().map_or(1, Ivf::lists)
    }

    /// The files that merge into file `group` of the next level.
    fn open(&self, group: usize) -> Result<Vec<RunReader>> {
        let open =
            |file| RunReader::open(&self.record_file(file), self.lists(), self.model.code_size());
        (group * FAN_IN..self.files.min((group + 1) * FAN_IN)).map(open).collect()
    }

    /// What a group and `base` come to, and the length of each list.
    fn count(&self, group: usize, base: Option<&BaseIndex>) -> Result<(RunHeader, Vec<usize>)> {
        let mut lengths = memory::zeroed(self.lists(), "the lists' lengths")?;
        let mut given_ids = 0;
        if let Some(base) = base {
            lengths.iter_mut().enumerate().for_each(|(list, len)| *len = base.list(list).len);
        }
        for mut reader in self.open(group)? {
            interrupt::check()?;
            given_ids |= reader.header.given_ids;
            while let Some((list, length)) = reader.next_list()? {
                lengths[list] += length;
            }
        }
        let lists = lengths.iter().filter(|&&length| length > 0).count();
        Ok((RunHeader { rows: lengths.iter().sum(), lists, given_ids }, lengths))
    }

    fn combine(&self, group: usize, next: &Self, heartbeat: Heartbeat) -> Result<()> {
        let (header, lengths) = self.count(group, None)?;
        let filled = lengths.iter().copied().enumerate().filter(|list| list.1 > 0);
        let mut writer = header.create(&next.record_file(group), self.model.code_size(), filled)?;
        self.merge(group, None, &lengths, heartbeat, |chunk| match chunk {
            ListChunk::Codes(codes) => writer.write(codes),
            ListChunk::OldIds(ids) | ListChunk::NewIds(ids) => {
                writer.write(bytemuck::cast_slice(ids))
            }
            ListChunk::EndOfCodes => Ok(()),
        })?;
        writer.commit()?;
        // Blocks stay, and whatever else cannot be deleted now goes when the call ends.
        for file in (group * FAN_IN..self.files).take(if self.level > 0 { FAN_IN } else { 0 }) {
            std::fs::remove_file(self.record_file(file).path).ok();
        }
        Ok(())
    }

    fn finish(
        &self,
        base: Option<&BaseIndex>,
        id_map: Option<FaissIdMap>,
        target: &mut OutputPath,
        receipt: Option<Receipt>,
        heartbeat: Heartbeat,
    ) -> Result<()> {
        let (header, lengths) = self.count(0, base)?;
        // An index without lists has no other place for ids.
        let needs_map = self.model.ivf.is_none() && header.given_ids != 0;
        let id_map = id_map.or(needs_map.then_some(FaissIdMap::PLAIN));
        let merge = &mut |pass, take: &mut dyn FnMut(ListChunk) -> Result<()>| {
            let heartbeat = &mut |rows| heartbeat(if pass == MergePass::Copy { rows } else { 0 });
            self.merge(0, base, &lengths, heartbeat, take)
        };
        let output = IndexWriter { model: self.model, base, lengths: &lengths, id_map };
        output.write(merge, &self.context.folder, target, receipt)
    }

    /// Hands `take` the lists of `base` and a group, which have these `lengths` together.
    fn merge(
        &self,
        group: usize,
        base: Option<&BaseIndex>,
        lengths: &[usize],
        heartbeat: Heartbeat,
        mut take: impl FnMut(ListChunk) -> Result<()>,
    ) -> Result<()> {
        let code_size = self.model.code_size();
        let mut unreported = 0;
        let row_size = code_size + ID_SIZE;
        let mut take = |chunk: ListChunk| {
            unreported += match chunk {
                ListChunk::Codes(codes) => codes.len(),
                ListChunk::EndOfCodes => 0,
                ListChunk::OldIds(ids) | ListChunk::NewIds(ids) => size_of_val(ids),
            };
            if unreported >= HEARTBEAT_BYTES {
                interrupt::check()?;
                heartbeat(unreported / row_size)?;
                unreported %= row_size;
                if let Some(base) = base {
                    base.ensure_unchanged()?;
                }
            }
            take(chunk)
        };
        if let Some(base) = base {
            base.ensure_unchanged()?;
        }
        let old_id =
            if self.model.ivf.is_some() { InvertedList::stored_id } else { InvertedList::id };
        let mut ids = memory::zeroed(IDS_PER_CHUNK, "a buffer")?;
        let mut readers = self.open(group)?;
        // For each reader, its next list, the reader's own number, and the list's length there.
        let mut waiting = BinaryHeap::new();
        let mut current = Vec::new();
        let entry = |reader: &mut RunReader, number| {
            Ok(reader.next_list()?.map(|(list, length)| Reverse((list, number, length))))
        };
        for (number, reader) in readers.iter_mut().enumerate() {
            waiting.extend(entry(reader, number)?);
        }
        for list in (0..lengths.len()).filter(|&list| lengths[list] > 0) {
            current.clear();
            while let Some(&Reverse((_, number, length))) = waiting.peek().filter(|e| e.0.0 == list)
            {
                waiting.pop();
                waiting.extend(entry(&mut readers[number], number)?);
                current.push((number, length));
            }
            let old = base.map(|base| base.list(list));
            let codes = old.iter().flat_map(|old| old.codes.chunks(HEARTBEAT_BYTES));
            codes.map(ListChunk::Codes).try_for_each(&mut take)?;
            for &(number, length) in &current {
                readers[number].copy(length * code_size, |codes| take(ListChunk::Codes(codes)))?;
            }
            take(ListChunk::EndOfCodes)?;
            for rows in parallel::ranges(old.map_or(0, |old| old.len), IDS_PER_CHUNK) {
                let ids = &mut ids[..rows.len()];
                let old_ids = old.iter().flat_map(|old| rows.clone().map(|row| old_id(old, row)));
                ids.iter_mut().zip(old_ids).for_each(|(slot, id)| *slot = id);
                take(ListChunk::OldIds(ids))?;
            }
            for &(number, length) in &current {
                for rows in parallel::ranges(length, IDS_PER_CHUNK) {
                    readers[number].read_ids(&mut ids[..rows.len()])?;
                    take(ListChunk::NewIds(&ids[..rows.len()]))?;
                }
            }
        }
        readers.into_iter().try_for_each(RunReader::finish)?;
        heartbeat(unreported / row_size)
    }
}
