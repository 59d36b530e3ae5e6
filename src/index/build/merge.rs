//! Streams the blocks into an index file.
//!
//! A list's rows keep the order in which they were added, so the file does not depend on where the
//! blocks' edges are. At most [`FAN_IN`] files are open at a time: while there are more, ranks merge
//! neighbours into longer files. Memory is that many buffers, and a length for each list.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::add::Add;
use super::base_index::{Receipt, Start};
use super::context::{Job, Pulse};
use super::index_writer::{Output, Pass, Piece};
use super::output_path::Target;
use super::record::{Key, Place};
use super::sorted_run::{Reader, Summary};
use super::stage::Stage;
use super::work_folder::MERGED;
use crate::error::Result;
use crate::host::{interrupt, memory, parallel};
use crate::index::faiss::{ID_SIZE, List};
use crate::index::model::{Ivf, Model};
use crate::index::spec::IdMap;

const FAN_IN: usize = 128;
/// The bytes that are copied from one pulse to the next.
const PULSE_BYTES: usize = 64 << 20;
/// The ids in a piece.
const PIECE_IDS: usize = 1 << 12;

/// The files that are left after `level` rounds of merging, which are the blocks at first.
#[derive(Clone, Copy)]
struct Level<'a> {
    job: &'a Job<'a>,
    model: &'a Model,
    adds: &'a [Add],
    level: usize,
    files: usize,
}

/// Collective. `start` is the index that the adds go after. Rank 0 has the `target`.
pub(super) fn write(
    job: &Job,
    (model, id_map): (&Model, Option<IdMap>),
    start: Option<&Start>,
    adds: &[Add],
    (target, receipt): (Option<&mut Target>, Option<Receipt>),
) -> Result<()> {
    let files = adds.iter().map(Add::blocks).sum();
    let mut level = Level { job, model, adds, level: 0, files };
    let rounds = std::iter::successors(Some(files), |files| Some(files.div_ceil(FAN_IN)));
    let rounds = rounds.take_while(|&files| files > FAN_IN).count();
    let added: usize = adds.iter().map(|add| add.count).sum();
    let (mut done, total) = (0, added * (rounds + 1) + start.map_or(0, |start| start.lists.rows()));
    for _ in 0..rounds {
        let next = Level { level: level.level + 1, files: level.files.div_ceil(FAN_IN), ..level };
        job.in_step(Stage::Write, &mut done, total, |pulse| {
            job.part(next.files).try_for_each(|group| level.combine(group, &next, pulse))
        })?;
        level = next;
    }
    job.in_step(Stage::Write, &mut done, total, |pulse| match target {
        Some(target) => level.finish(start, id_map, target, receipt, pulse),
        None => Ok(()),
    })
}

impl Level<'_> {
    fn place(&self, mut file: usize) -> Place {
        let name = format!("{MERGED}-{}-{file}", self.level);
        let mut key = Key::default().with(format_args!("{name}"));
        for add in self.adds {
            if self.level == 0 && file < add.blocks() {
                let (name, key) = add.block(file);
                return self.job.folder.place(&name, key);
            }
            (file, key) = (file.saturating_sub(add.blocks()), key.with(add.key));
        }
        self.job.folder.place(&name, key)
    }

    fn lists(&self) -> usize {
        self.model.ivf.as_ref().map_or(1, Ivf::lists)
    }

    /// The files that merge into file `group` of the next level.
    fn open(&self, group: usize) -> Result<Vec<Reader>> {
        let open = |file| Reader::open(&self.place(file), self.lists(), self.model.code_size());
        (group * FAN_IN..self.files.min((group + 1) * FAN_IN)).map(open).collect()
    }

    /// What a group and `start` come to, and the length of each list.
    fn count(&self, group: usize, start: Option<&Start>) -> Result<(Summary, Vec<usize>)> {
        let mut lengths = memory::zeroed(self.lists(), "the lists' lengths")?;
        let mut given_ids = 0;
        if let Some(start) = start {
            lengths.iter_mut().enumerate().for_each(|(list, len)| *len = start.list(list).len);
        }
        for mut reader in self.open(group)? {
            interrupt::check()?;
            given_ids |= reader.summary.given_ids;
            while let Some((list, length)) = reader.next_list()? {
                lengths[list] += length;
            }
        }
        let lists = lengths.iter().filter(|&&length| length > 0).count();
        Ok((Summary { rows: lengths.iter().sum(), lists, given_ids }, lengths))
    }

    fn combine(&self, group: usize, next: &Self, pulse: Pulse) -> Result<()> {
        let (summary, lengths) = self.count(group, None)?;
        let filled = lengths.iter().copied().enumerate().filter(|list| list.1 > 0);
        let mut writer = summary.create(&next.place(group), self.model.code_size(), filled)?;
        self.merge(group, None, &lengths, pulse, |piece| match piece {
            Piece::Codes(codes) => writer.write(codes),
            Piece::OldIds(ids) | Piece::NewIds(ids) => writer.write(bytemuck::cast_slice(ids)),
            Piece::EndOfCodes => Ok(()),
        })?;
        writer.commit()?;
        // Blocks stay, and whatever else cannot be deleted now goes when the call ends.
        for file in (group * FAN_IN..self.files).take(if self.level > 0 { FAN_IN } else { 0 }) {
            std::fs::remove_file(self.place(file).path).ok();
        }
        Ok(())
    }

    fn finish(
        &self,
        start: Option<&Start>,
        id_map: Option<IdMap>,
        target: &mut Target,
        receipt: Option<Receipt>,
        pulse: Pulse,
    ) -> Result<()> {
        let (summary, lengths) = self.count(0, start)?;
        // `Flat` has no other place for ids.
        let needs_map = self.model.ivf.is_none() && summary.given_ids != 0;
        let id_map = id_map.or(needs_map.then_some(IdMap::Plain));
        let merge = &mut |pass, take: &mut dyn FnMut(Piece) -> Result<()>| {
            let pulse = &mut |rows| pulse(if pass == Pass::Copy { rows } else { 0 });
            self.merge(0, start, &lengths, pulse, take)
        };
        let output = Output { model: self.model, start, lengths: &lengths, id_map };
        output.write(merge, &self.job.folder, target, receipt)
    }

    /// Hands `take` the lists of `start` and a group, which have these `lengths` together.
    fn merge(
        &self,
        group: usize,
        start: Option<&Start>,
        lengths: &[usize],
        pulse: Pulse,
        mut take: impl FnMut(Piece) -> Result<()>,
    ) -> Result<()> {
        let (code_size, mut unreported) = (self.model.code_size(), 0);
        let row_size = code_size + ID_SIZE;
        let mut take = |piece: Piece| {
            unreported += match piece {
                Piece::Codes(codes) => codes.len(),
                Piece::EndOfCodes => 0,
                Piece::OldIds(ids) | Piece::NewIds(ids) => size_of_val(ids),
            };
            if unreported >= PULSE_BYTES {
                interrupt::check()?;
                pulse(unreported / row_size)?;
                unreported %= row_size;
                start.map(Start::ensure_unchanged).transpose()?;
            }
            take(piece)
        };
        start.map(Start::ensure_unchanged).transpose()?;
        let old_id = if self.model.ivf.is_some() { List::stored_id } else { List::id };
        let mut ids = memory::zeroed(PIECE_IDS, "a buffer")?;
        let mut readers = self.open(group)?;
        // For each reader, its next list, the reader's own number, and the list's length there.
        let (mut waiting, mut current) = (BinaryHeap::new(), Vec::new());
        let entry = |reader: &mut Reader, number| {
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
            let old = start.map(|start| start.list(list));
            let codes = old.iter().flat_map(|old| old.codes.chunks(PULSE_BYTES));
            codes.map(Piece::Codes).try_for_each(&mut take)?;
            for &(number, length) in &current {
                readers[number].copy(length * code_size, |codes| take(Piece::Codes(codes)))?;
            }
            take(Piece::EndOfCodes)?;
            for rows in parallel::ranges(old.map_or(0, |old| old.len), PIECE_IDS) {
                let ids = &mut ids[..rows.len()];
                let old_ids = old.iter().flat_map(|old| rows.clone().map(|row| old_id(old, row)));
                ids.iter_mut().zip(old_ids).for_each(|(slot, id)| *slot = id);
                take(Piece::OldIds(ids))?;
            }
            for &(number, length) in &current {
                for rows in parallel::ranges(length, PIECE_IDS) {
                    readers[number].read_ids(&mut ids[..rows.len()])?;
                    take(Piece::NewIds(&ids[..rows.len()]))?;
                }
            }
        }
        readers.into_iter().try_for_each(Reader::finish)?;
        pulse(unreported / row_size)
    }
}
