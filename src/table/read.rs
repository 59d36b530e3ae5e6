//! Reads by row number: the calls through which the rest of the crate gets at a table's rows.
//!
//! [`Table::read`] stands alone: it checks the files that it touches, brings its rows from the disk
//! all at once, and uses the pool. The others are for a worker in the middle of a long pass, which
//! takes a small block at a time. They read ahead, and leave the check of the files to the
//! [`Table::while_unchanged`] around that pass.

use std::ops::Range;
use std::sync::atomic::Ordering;

use super::codec::{Codec, Form};
use super::format::{ABSENT, GatherOptions, RowFormat};
use super::id_map::check_row_numbers;
use super::merge::MergeSource;
use super::shards::{PlainShards, Shards};
use super::{Table, row_loop};
use crate::array::RowsMut;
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
        if self.placement.cache.is_some() {
            let format = match form {
                Form::Decoded => self.format(&GatherOptions::default())?,
                Form::Stored => RowFormat::bytes(self.shards.row_bytes()),
            };
            return self.read_as(rows, &format, RowsMut::packed(out, rows.len()));
        }
        let rows = self.shard_rows(rows)?;
        if !self.has_files() || out.is_empty() {
            return self.shards.read(self.decoder(form), &rows, out);
        }
        let step = self.rows_brought_at_once();
        for (rows, out) in rows.chunks(step).zip(out.chunks_mut(step * self.row_bytes_as(form))) {
            self.shards.read(self.decoder(form), rows, out)?;
            self.note_disk_hits(rows);
        }
        Ok(())
    }

    /// [`Self::read_existing`] for any format and any output.
    pub(super) fn read_as(&self, rows: &[i64], format: &RowFormat, mut out: RowsMut) -> Result<()> {
        let step = if self.has_files() { self.rows_brought_at_once() } else { rows.len().max(1) };
        for (rows, out) in rows.chunks(step).zip(out.chunks(step)) {
            self.merge(&[MergeSource::Table(self)], rows, format, out)?;
        }
        Ok(())
    }

    /// Fills `out` with the rows that [`Self::find_rows`] has found, as they are stored, and with
    /// zeros for those that are absent.
    pub(crate) fn read_found(&self, rows: &[i64], out: &mut [u8]) -> Result<()> {
        if !rows.contains(&ABSENT) {
            return self.read(rows, Form::Stored, out);
        }
        let zeros = GatherOptions { missing: Some(0.0), ..GatherOptions::default() };
        let format = RowFormat::bytes(self.shards.row_bytes()).with(&zeros)?;
        self.read_as(rows, &format, RowsMut::packed(out, rows.len()))
    }

    fn rows_brought_at_once(&self) -> usize {
        BROUGHT_BYTES.div_ceil(self.shards.row_bytes() + PAGE_BYTES)
    }

    /// `rows` are the shards'.
    pub(super) fn note_disk_hits(&self, rows: &[i64]) {
        self.hits.disk.fetch_add(self.shards.count_in_files(rows) as u64, Ordering::Relaxed);
    }

    /// Consecutive decoded rows, if they lie so in host memory.
    pub(crate) fn in_place(&self, rows: Range<usize>) -> Option<&[u8]> {
        if self.codec.is_some() || self.selection.is_some() || rows.end > self.len() {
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
        let Some(selection) = &self.selection else {
            return self.shards.block(self.decoder(form), rows, buffer);
        };
        let buffer = &mut buffer[..rows.len() * self.row_bytes_as(form)];
        let rows = &selection.shard_rows()[rows];
        let access = self.shards.ready_for_pass(bytemuck::cast_slice(rows))?;
        self.shards.decode_rows(access, self.decoder(form), rows, buffer)?;
        Ok(buffer)
    }

    /// [`Self::block`] as `f32`, for a table of real numbers.
    pub(crate) fn block_f32<'a>(
        &'a self,
        rows: Range<usize>,
        buffer: &'a mut [f32],
    ) -> Result<&'a [f32]> {
        self.ensure_has(&rows)?;
        let dtype = self.dtype();
        let buffer = &mut buffer[..rows.len() * self.row_bytes() / dtype.size()];
        let Some(bytes) = self.in_place(rows.clone()) else {
            self.read_f32(&memory::collect(rows, "a block of rows")?, buffer)?;
            return Ok(buffer);
        };
        self.shards.ensure_readable(rows)?;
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
        let numbers = &*self.shard_rows(numbers)?;
        let rows = bytemuck::cast_slice(numbers);
        let access = self.shards.ready_for_pass(rows)?;
        if let (None, Some(shards)) = (&self.codec, self.shards.plain(access)) {
            scattered_to_f32(set, dtype, shards, rows, out);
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

    /// Gives `take` all the rows in that form, in order, a block at a time.
    pub(crate) fn scan(&self, form: Form, take: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let row_bytes = self.row_bytes_as(form);
        if row_bytes == 0 {
            return Ok(());
        }
        // The numbers of narrow rows take more room than the rows.
        let step = SCAN_BYTES.div_ceil(row_bytes.max(size_of::<i64>()));
        let mut buffer = memory::zeroed(step.min(self.len()) * row_bytes, "a block of rows")?;
        self.while_unchanged(|| {
            for rows in parallel::ranges(self.len(), step) {
                interrupt::check()?;
                take(self.block(rows, form, &mut buffer)?)?;
            }
            Ok(())
        })
    }

    fn ensure_has(&self, rows: &Range<usize>) -> Result<()> {
        let len = self.len();
        ensure!(rows.end <= len, BadId, "rows {rows:?} are not all among the table's {len}");
        Ok(())
    }
}

/// Converts scattered rows to `f32`, asking for each some rows ahead of its turn.
fn scattered_to_f32(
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

    /// [`Self::copy_rows`], through the codec if there is one.
    fn decode_rows(
        &self,
        access: Access,
        codec: Option<&Codec>,
        rows: &[i64],
        out: &mut [u8],
    ) -> Result<()> {
        let Some(codec) = codec else { return self.copy_rows(access, rows, out) };
        let format = RowFormat::decoding(codec);
        let out = RowsMut::packed(out, rows.len());
        let Some(shards) = self.plain(access) else {
            let bytes = self.row_bytes();
            let mut stored = memory::zeroed(rows.len() * bytes, "rows from a GPU")?;
            self.copy_rows(access, rows, &mut stored)?;
            let in_order = memory::collect(0..rows.len() as i64, "row numbers")?;
            let row = |i: usize| &stored[i * bytes..][..bytes];
            return row_loop::convert_rows(row, &format, &in_order, out);
        };
        match shards.only() {
            Some(only) => {
                row_loop::convert_rows(|row| only.row_for(access, row), &format, rows, out)
            }
            None => row_loop::convert_rows(|row| shards.row(row), &format, rows, out),
        }
    }

    /// Fills `out` with the numbered rows, which must exist, from wherever they are.
    pub(super) fn copy_rows(&self, access: Access, rows: &[i64], out: &mut [u8]) -> Result<()> {
        let bytes = self.row_bytes();
        let Some(shards) = self.plain(access) else {
            return match self.has_gpu_shards() {
                true => self.current().download_rows(rows, out),
                false => self.current().copy_unconverted(rows, out),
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
    fn copy_unconverted(&self, rows: &[i64], out: &mut [u8]) -> Result<()> {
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
}
