//! A gather: ids in, rows out. Tensors and stores share all of it.
//!
//! On the host it has three steps: turn the ids into row numbers, bring those rows from the disk if
//! need be, and copy them. Only the last touches the output, so a bad id leaves it as it was. A
//! gather into a GPU goes on in `gpu/gather.rs`.

use std::borrow::Cow;
use std::sync::atomic::Ordering;

use super::Table;
use super::codec::Form;
use super::format::{ABSENT, GatherOptions, RowFormat};
use super::id_map::{check_row_number, check_row_numbers};
use super::look_ahead::look_up;
use crate::array::{Array, ArrayMut, Position, RowsMut};
use crate::cuda::array::{Input, Output};
use crate::cuda::{NvtxRange, Stream};
use crate::error::{ErrorKind, Result, ensure};
use crate::host::arrays;

impl Table {
    /// Fills `out` with the rows of `ids`, in their order. The ids may be of any integer dtype and
    /// any shape. After a bad id, an `out` on the host is as it was.
    pub fn gather<'a>(&self, ids: impl Into<Input<'a>>, out: impl Into<Output<'a>>) -> Result<()> {
        self.lookup(ids, &GatherOptions::default(), out, Stream::default())
    }

    /// [`gather`](Self::gather) with options. Work on a GPU is queued on `stream`.
    pub fn lookup<'a>(
        &self,
        ids: impl Into<Input<'a>>,
        options: &GatherOptions,
        out: impl Into<Output<'a>>,
        stream: Stream,
    ) -> Result<()> {
        let _range = NvtxRange::push(c"rowfeed gather");
        self.report_earlier_bad_id()?;
        let format = self.format(options)?;
        let ids = &ids.into().named("ids");
        match (ids, out.into().named("out")) {
            (Input::Host(ids), Output::Host(out)) => self.gather_to_host(ids, &format, out),
            (Input::Device(ids), Output::Host(out)) => {
                self.gather_to_host(ids.download(stream)?.array(), &format, out)
            }
            (_, Output::Device(out)) => self.gather_to_gpu(ids, &format, &out, stream),
        }
    }

    /// What a gather with those options makes of this table's rows.
    pub(crate) fn format(&self, options: &GatherOptions) -> Result<RowFormat> {
        let own = match &self.codec {
            Some(codec) => RowFormat::decoding(codec),
            None => RowFormat::plain(self.dtype(), self.row_shape().iter().product()),
        };
        own.with(options)
    }

    fn gather_to_host(&self, ids: &Array, format: &RowFormat, out: ArrayMut) -> Result<()> {
        ensure!(!out.overlaps(ids), InvalidArgument, "out overlaps ids");
        let values = arrays::ids(ids)?;
        let out = self.host_target(&[ids.shape(), self.row_shape()].concat(), format, out)?;
        let rows = self.rows_of(&values, ids.shape(), format)?;
        self.serve(&rows, format, out)
    }

    /// The last step of a lookup on the host: fills `out` with what [`Self::rows_of`] found.
    pub(crate) fn serve(&self, rows: &[i64], format: &RowFormat, mut out: RowsMut) -> Result<()> {
        let is_plain = format.dtype == self.dtype() && !(format.fills() && rows.contains(&ABSENT));
        match out.as_packed().filter(|_| is_plain) {
            Some(out) => self.read_existing(rows, Form::Decoded, out)?,
            None => self.read_as(rows, format, out)?,
        }
        let absent = if is_plain { 0 } else { rows.iter().filter(|&&row| row == ABSENT).count() };
        self.hits.host.fetch_add((rows.len() - absent) as u64, Ordering::Relaxed);
        Ok(())
    }

    /// The rows of `out`, after a check that it can take a result of that shape from this table.
    pub(crate) fn host_target<'a>(
        &self,
        shape: &[usize],
        format: &RowFormat,
        out: ArrayMut<'a>,
    ) -> Result<RowsMut<'a>> {
        let span = out.span();
        self.ensure_apart(span.start as u64..span.end as u64, out.name())?;
        out.into_rows(format.dtype, shape, self.row_shape().len())
    }

    /// The row of each of `ids`, which are the elements of a batch of that shape. An id that has
    /// none is an error, or [`ABSENT`] if the format can fill its row.
    pub(crate) fn rows_of<'a>(
        &self,
        ids: &'a [i64],
        shape: &[usize],
        format: &RowFormat,
    ) -> Result<Cow<'a, [i64]>> {
        if format.fills() {
            return self.find_rows(ids).map(Cow::from);
        }
        let found = match self.id_map() {
            None => check_row_numbers(ids, self.len(), self.kind).map(|()| ids.into()),
            Some(id_map) => id_map.rows(ids).map(Cow::from),
        };
        let rows = found.map_err(|error| {
            if error.kind != ErrorKind::BadId || shape.len() < 2 {
                return error;
            }
            // Find it again, to name it by its place on each axis.
            let named = |(i, &id)| self.row_of(Position::new(i, shape), id).err();
            ids.iter().enumerate().find_map(named).unwrap_or(error)
        })?;
        self.shards.prepare_lookups()?;
        Ok(rows)
    }

    /// The row of one id. `position` is for the message.
    pub(super) fn row_of(&self, position: Position, id: i64) -> Result<i64> {
        match self.id_map() {
            None => check_row_number(position, id, self.len(), self.kind).map(|()| id),
            Some(id_map) => id_map.row(position, id),
        }
    }

    /// Fails if the id map is in a file that has been rewritten.
    pub(super) fn ensure_id_map_unchanged(&self) -> Result<()> {
        self.id_map().iter().try_for_each(|id_map| id_map.entries().ensure_unchanged())
    }

    /// The row of each id, or [`ABSENT`] for an id that the table does not hold.
    pub(crate) fn find_rows(&self, ids: &[i64]) -> Result<Vec<i64>> {
        self.shards.prepare_lookups()?;
        let first = match self.id_map() {
            None => 0,
            Some(id_map) => match id_map.first_of_consecutive_ids() {
                Some(first) => first,
                None => return id_map.find(ids),
            },
        };
        let count = self.len() as u64;
        look_up(ids, drop, |id| {
            let row = id.wrapping_sub(first);
            std::hint::select_unpredictable((row as u64) < count, row, ABSENT)
        })
    }
}
