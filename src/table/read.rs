//! Reads by row number: the calls through which the rest of the crate gets at a table's rows.
//!
//! [`Table::read`] stands alone: it checks the files that it touches, brings its rows from the disk
//! all at once, and uses the pool. The others are for a worker in the middle of a long pass, which
//! takes a small block at a time. They read ahead, and leave the check of the files to the
//! [`Table::while_unchanged`] around that pass.

use std::ops::Range;
use std::sync::atomic::Ordering;

use super::codec::{Codec, Form};
use super::id_map::check_row_numbers;
use super::merge::MergeSource;
use super::shards::{PlainShards, Shards};
use super::{Table, row_loop};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::host::mapped_file::Access;
use crate::host::{interrupt, memory, parallel};
use crate::simd::copy::{CACHE_LINE, prefetch};
use crate::simd::{self, InstructionSet};

/// How far ahead scattered rows are asked for.
const PREFETCHED_BYTES: usize = 4096;
/// Bytes of rows that a sequential scan takes at a time.
const SCAN_BYTES: usize = 8 << 20;

/// The most pages of files that a read brings in before it copies their rows. More might not stay.
const BROUGHT_BYTES: usize = 1 << 30;
const PAGE_BYTES: usize = 4096;

impl Table {
    /// Fills `out` with the numbered rows, in that order.
    pub(crate) fn read(&self, rows: &[i64], form: Form, out: &mut [u8]) -> Result<()> {
        check_row_numbers(rows, self.len(), self.kind)?;
        self.read_existing(rows, form, out)
    }

    /// [`Self::read`] for rows that are known to exist.
    pub(super) fn read_existing(&self, rows: &[i64], form: Form, out: &mut [u8]) -> Result<()> {
        if !self.has_files() || out.is_empty() {
            return self.shards.read(self.decoder(form), rows, out);
        }
        let step = BROUGHT_BYTES.div_ceil(self.shards.row_bytes() + PAGE_BYTES);
        for (rows, out) in rows.chunks(step).zip(out.chunks_mut(step * self.row_bytes_as(form))) {
            if self.placement.cache.is_some() {
                self.merge_as(form, &[MergeSource::Table(self)], rows, out)?;
            } else {
                self.shards.read(self.decoder(form), rows, out)?;
                self.note_disk_hits(rows);
            }
        }
        Ok(())
    }

    pub(super) fn note_disk_hits(&self, rows: &[i64]) {
        self.hits.disk.fetch_add(self.shards.count_in_files(rows) as u64, Ordering::Relaxed);
    }

    /// Consecutive decoded rows, if they lie so in host memory.
    pub(crate) fn in_place(&self, rows: Range<usize>) -> Option<&[u8]> {
        if self.codec.is_some() || rows.end > self.len() {
            return None;
        }
        self.shards.in_place(rows)
    }

    /// Consecutive rows: lent in place where they can be, and otherwise read into `buffer`.
    pub(crate) fn block<'a>(
        &'a self,
        rows: Range<usize>,
        form: Form,
        buffer: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        self.ensure_has(&rows)?;
        self.shards.block(self.decoder(form), rows, buffer)
    }

    /// [`Self::block`] as `f32`, for a table of real numbers.
    pub(crate) fn block_f32<'a>(
        &'a self,
        rows: Range<usize>,
        buffer: &'a mut [f32],
    ) -> Result<&'a [f32]> {
        self.ensure_has(&rows)?;
        self.shards.ensure_readable(rows.clone())?;
        let dtype = self.dtype();
        let buffer = &mut buffer[..rows.len() * self.row_bytes() / dtype.size()];
        let Some(bytes) = self.in_place(rows.clone()) else {
            self.read_f32(&memory::collect(rows, "a block of rows")?, buffer)?;
            return Ok(buffer);
        };
        if let (DType::F32, Ok(values)) = (dtype, bytemuck::try_cast_slice(bytes)) {
            return Ok(values);
        }
        simd::to_f32(InstructionSet::chosen()?, dtype, bytes, buffer);
        Ok(buffer)
    }

    /// Fills `out` with the numbered rows as `f32`, for a table of real numbers. Rows on a GPU cost
    /// one round trip for all.
    pub(crate) fn read_f32(&self, rows: &[usize], out: &mut [f32]) -> Result<()> {
        let numbers = bytemuck::cast_slice(rows);
        check_row_numbers(numbers, self.len(), self.kind)?;
        let set = InstructionSet::chosen()?;
        let dtype = self.dtype();
        assert_eq!(out.len() * dtype.size(), rows.len() * self.row_bytes());
        if out.is_empty() {
            return Ok(());
        }
        let access = self.shards.ready_for_pass(rows)?;
        if let (None, Some(shards)) = (&self.codec, self.shards.plain(access)) {
            convert_rows(set, dtype, shards, rows, out);
        } else if dtype == DType::F32 {
            self.shards.decode_rows(
                access,
                self.codec(),
                numbers,
                bytemuck::cast_slice_mut(out),
            )?;
        } else {
            let mut bytes = memory::zeroed(rows.len() * self.row_bytes(), "a block of rows")?;
            self.shards.decode_rows(access, self.codec(), numbers, &mut bytes)?;
            simd::to_f32(set, dtype, &bytes, out);
        }
        Ok(())
    }

    /// Gives `take` all the rows as they are stored, in order, a block at a time.
    pub(crate) fn scan(&self, take: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.shards.scan(0..self.len(), take)
    }

    fn ensure_has(&self, rows: &Range<usize>) -> Result<()> {
        let len = self.len();
        ensure!(rows.end <= len, BadId, "rows {rows:?} are not all among the table's {len}");
        Ok(())
    }
}

/// Converts scattered rows to `f32`, asking for each some rows ahead of its turn.
fn convert_rows(
    set: InstructionSet,
    dtype: DType,
    shards: PlainShards,
    rows: &[usize],
    out: &mut [f32],
) {
    let values = out.len() / rows.len();
    let ahead = PREFETCHED_BYTES.div_ceil(values * dtype.size());
    let ask_for = |&row: &usize| {
        let lines = shards.row(row).chunks(CACHE_LINE).take(PREFETCHED_BYTES / CACHE_LINE);
        lines.for_each(|line| prefetch(line.as_ptr()));
    };
    // The processor sees consecutive rows coming by itself.
    let scattered = if rows[0] + rows.len() - 1 == rows[rows.len() - 1] { &[] } else { rows };
    scattered.iter().take(ahead).for_each(ask_for);
    for (i, (&row, out)) in rows.iter().zip(out.chunks_exact_mut(values)).enumerate() {
        if let Some(later) = scattered.get(i + ahead) {
            ask_for(later);
        }
        simd::to_f32(set, dtype, shards.row(row), out);
    }
}

impl Shards {
    /// Brings the numbered rows, which must exist, from their files, and fills `out` with them.
    pub(super) fn read(&self, codec: Option<&Codec>, rows: &[i64], out: &mut [u8]) -> Result<()> {
        self.bring(rows)?;
        self.decode_rows(Access::Scattered, codec, rows, out)
    }

    /// [`Self::copy_rows`], through the codec if there is one. Compressed shards are always plain.
    fn decode_rows(
        &self,
        access: Access,
        codec: Option<&Codec>,
        rows: &[i64],
        out: &mut [u8],
    ) -> Result<()> {
        let Some(codec) = codec else { return self.copy_rows(access, rows, out) };
        let shards = self.plain(access).expect("compressed rows are plain");
        match shards.only() {
            Some(only) => row_loop::decode_rows(|row| only.row_for(access, row), codec, rows, out),
            None => row_loop::decode_rows(|row| shards.row(row), codec, rows, out),
        }
    }

    /// Fills `out` with the numbered rows, which must exist, from wherever they are.
    pub(super) fn copy_rows(&self, access: Access, rows: &[i64], out: &mut [u8]) -> Result<()> {
        let bytes = self.row_bytes();
        let Some(shards) = self.plain(access) else {
            return match self.has_gpu_shards() {
                true => self.current().download_rows(rows, out),
                false => self.current().convert_rows(rows, out),
            };
        };
        match shards.only() {
            Some(only) => {
                row_loop::copy_rows(move |row| only.row_for(access, row), bytes, rows, out)
            }
            None => row_loop::copy_rows(move |row| shards.row(row), bytes, rows, out),
        }
    }

    /// [`Self::copy_rows`] for shards on the host, of which some are column-major or big-endian.
    fn convert_rows(&self, rows: &[i64], out: &mut [u8]) -> Result<()> {
        let bytes = self.row_bytes();
        let step = row_loop::task_rows(bytes);
        let tasks = rows.chunks(step).zip(out.chunks_mut((step * bytes).max(1)));
        parallel::for_each(tasks, |(rows, mut out)| {
            let shard_of = |row: &i64| self.shard_of(*row as usize);
            for run in rows.chunk_by(|one, next| shard_of(one) == shard_of(next)) {
                let (shard, first) = self.shard(shard_of(&run[0]));
                let (part, rest) = out.split_at_mut(run.len() * bytes);
                shard.read_on_host(first, run, part);
                out = rest;
            }
            Ok(())
        })
    }

    /// [`Table::block`] for rows that exist.
    pub(super) fn block<'a>(
        &'a self,
        codec: Option<&Codec>,
        rows: Range<usize>,
        buffer: &'a mut [u8],
    ) -> Result<&'a [u8]> {
        self.ensure_readable(rows.clone())?;
        if let (None, Some(bytes)) = (codec, self.in_place(rows.clone())) {
            return Ok(bytes);
        }
        let buffer = &mut buffer[..rows.len() * codec.map_or(self.row_bytes(), Codec::row_bytes)];
        let numbers = memory::collect(rows.map(|row| row as i64), "a block of rows")?;
        self.decode_rows(Access::Sequential, codec, &numbers, buffer)?;
        Ok(buffer)
    }

    /// Gives `take` these rows in order, a block at a time.
    pub(super) fn scan(
        &self,
        rows: Range<usize>,
        take: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        if self.row_bytes() == 0 {
            return Ok(());
        }
        // The numbers of narrow rows take more room than the rows.
        let step = SCAN_BYTES.div_ceil(self.row_bytes().max(size_of::<i64>()));
        let mut buffer =
            memory::zeroed(step.min(rows.len()) * self.row_bytes(), "a block of rows")?;
        self.while_unchanged(|| {
            for start in rows.clone().step_by(step) {
                interrupt::check()?;
                take(self.block(None, start..rows.end.min(start + step), &mut buffer)?)?;
            }
            Ok(())
        })
    }
}
