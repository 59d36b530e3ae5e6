//! Gives the flat scan the rows of a list, in a form that it can turn into `f32`.
//!
//! The rows of `Flat`, SQfp16 and SQ8 lists are lent from the mapped file. Codes come with the
//! offset, and for SQ8 the step, that decode each column.

use std::ops::Range;

use crate::distance::StoredRows;
use crate::error::Result;
use crate::index::faiss::{InvertedList, InvertedLists};
use crate::index::model::{FineQuantizer, Ivf};

/// Lists of rows that can be turned into `f32`.
pub(super) trait ListRows: Sync {
    fn len(&self, list: usize) -> usize;
    /// The rows of all lists.
    fn total(&self) -> usize {
        self.len(0)
    }
    /// How many values [`Self::rows`] needs in its buffer for `count` rows.
    fn buffer_len(&self, _count: usize) -> usize {
        0
    }
    fn id(&self, list: usize, row: usize) -> i64;
    /// Some rows of a list, which may use `buffer`.
    fn rows<'a>(
        &'a self,
        list: usize,
        rows: Range<usize>,
        buffer: &'a mut Vec<f32>,
    ) -> Result<StoredRows<'a>>;
}

/// One list of `f32` rows.
impl ListRows for InvertedList<'_> {
    fn len(&self, _: usize) -> usize {
        self.len
    }

    fn id(&self, _: usize, row: usize) -> i64 {
        InvertedList::id(self, row)
    }

    fn rows(&self, _: usize, rows: Range<usize>, _: &mut Vec<f32>) -> Result<StoredRows<'_>> {
        Ok(StoredRows::Floats(self.codes_from(rows.start)))
    }
}

/// Rows of `f16` to which nothing is added. `buffer` has room for one row.
pub(super) fn plain_halves<'a>(
    codes: &'a [u8],
    dim: usize,
    buffer: &'a mut Vec<f32>,
) -> StoredRows<'a> {
    buffer.clear();
    buffer.resize(dim, 0.0);
    StoredRows::Halves { codes, start: buffer }
}

/// The lists of an IVF index, where its file is mapped.
#[derive(Clone, Copy)]
pub(super) struct IvfLists<'a> {
    pub(super) ivf: &'a Ivf,
    pub(super) lists: &'a InvertedLists,
    pub(super) file: &'a [u8],
}

impl<'a> IvfLists<'a> {
    pub(super) fn list(&self, list: usize) -> InvertedList<'a> {
        self.lists.get(self.file, list)
    }
}

/// Lists whose codes are the rows themselves, or have a number for each column.
pub(super) struct IvfRows<'a> {
    index: IvfLists<'a>,
    /// `None` unless the codes are SQ8.
    steps: Option<Sq8Steps>,
}

/// For each column, what code 0 stands for, and what each further code adds.
struct Sq8Steps {
    start: Vec<f32>,
    step: Vec<f32>,
}

impl<'a> IvfRows<'a> {
    pub(super) fn new(index: IvfLists<'a>) -> Self {
        let FineQuantizer::Sq8 { low, span } = &index.ivf.fine_quantizer else {
            return Self { index, steps: None };
        };
        let step: Vec<_> = span.iter().map(|span| span / 255.0).collect();
        let start = low.iter().zip(&step).map(|(low, step)| low + 0.5 * step).collect();
        Self { index, steps: Some(Sq8Steps { start, step }) }
    }
}

impl ListRows for IvfRows<'_> {
    fn len(&self, list: usize) -> usize {
        self.index.list(list).len
    }

    fn total(&self) -> usize {
        self.index.lists.rows()
    }

    fn buffer_len(&self, _: usize) -> usize {
        self.index.ivf.inner_dim
    }

    fn id(&self, list: usize, row: usize) -> i64 {
        self.index.list(list).id(row)
    }

    fn rows<'a>(
        &'a self,
        list: usize,
        rows: Range<usize>,
        buffer: &'a mut Vec<f32>,
    ) -> Result<StoredRows<'a>> {
        let codes = self.index.list(list).codes_from(rows.start);
        if self.index.ivf.fine_quantizer == FineQuantizer::Fp16 {
            let ivf = self.index.ivf;
            return Ok(match ivf.residual {
                true => StoredRows::Halves { codes, start: ivf.centroid(list) },
                false => plain_halves(codes, ivf.inner_dim, buffer),
            });
        }
        let Some(Sq8Steps { start, step }) = &self.steps else {
            return Ok(StoredRows::Floats(codes));
        };
        if !self.index.ivf.residual {
            return Ok(StoredRows::Bytes { codes, start, step });
        }
        buffer.clear();
        buffer.extend(
            start.iter().zip(self.index.ivf.centroid(list)).map(|(start, centre)| start + centre),
        );
        Ok(StoredRows::Bytes { codes, start: buffer, step })
    }
}
