//! The lists of a file whose codes are the rows themselves, or a byte for each column.

use std::ops::Range;

use super::Index;
use super::dense::Source;
use crate::distance::StoredRows;
use crate::error::Result;
use crate::index::model::{Codec, Ivf};

pub(super) struct Stored<'a> {
    index: &'a Index,
    ivf: &'a Ivf,
    /// For SQ8, what code 0 stands for in each column, and what each further code adds.
    steps: Option<[Vec<f32>; 2]>,
}

impl<'a> Stored<'a> {
    pub(super) fn new(index: &'a Index, ivf: &'a Ivf) -> Self {
        let Codec::Sq8 { low, span } = &ivf.codec else { return Self { index, ivf, steps: None } };
        let step: Vec<_> = span.iter().map(|span| span / 255.0).collect();
        let start = low.iter().zip(&step).map(|(low, step)| low + 0.5 * step).collect();
        Self { index, ivf, steps: Some([start, step]) }
    }
}

impl Source for Stored<'_> {
    fn len(&self, list: usize) -> usize {
        self.index.list(list).len
    }

    fn total(&self) -> usize {
        self.index.lists.rows()
    }

    fn room(&self, _: usize) -> usize {
        self.ivf.inner_dim
    }

    fn id(&self, list: usize, row: usize) -> i64 {
        self.index.list(list).id(row)
    }

    fn rows<'a>(
        &'a self,
        list: usize,
        rows: Range<usize>,
        room: &'a mut Vec<f32>,
    ) -> Result<StoredRows<'a>> {
        let codes = self.index.list(list).codes_from(rows.start);
        let Some([start, step]) = &self.steps else { return Ok(StoredRows::Floats(codes)) };
        if !self.ivf.residual {
            return Ok(StoredRows::Bytes { codes, start, step });
        }
        room.clear();
        room.extend(
            start.iter().zip(self.ivf.centroid(list)).map(|(start, centre)| start + centre),
        );
        Ok(StoredRows::Bytes { codes, start: room, step })
    }
}
