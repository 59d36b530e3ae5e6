//! What a result can hold for each of the rows that were fitted: a label, a distance and an id.

use crate::array::Array;
use crate::error::{Result, ensure, error};
use crate::host::{arrays, interrupt, memory};
use crate::table::Strings;

/// The label of each row, and its canonical distance or dot product with that centroid.
pub(super) struct Labelling {
    pub(super) labels: Vec<u32>,
    pub(super) distances: Vec<f32>,
}

impl Labelling {
    pub(super) fn zeroed(len: usize) -> Result<Self> {
        Ok(Self {
            labels: memory::zeroed(len, "labels")?,
            distances: memory::zeroed(len, "distances")?,
        })
    }

    /// A checked copy of a caller's arrays, for `k` centroids.
    pub(super) fn copy_of(labels: &Array, distances: &Array, k: usize) -> Result<Self> {
        let len = labels.vector_len()?;
        let found = distances.vector_len()?;
        ensure!(
            found == len,
            InvalidArgument,
            "labels has {len} values, but distances has {found}"
        );
        let mut copy = Self::zeroed(len)?;
        copy.distances.copy_from_slice(&arrays::elements(distances)?);
        for (i, (slot, &label)) in copy.labels.iter_mut().zip(&*arrays::ids(labels)?).enumerate() {
            interrupt::check_at(i)?;
            let known = (0..k as i64).contains(&label);
            ensure!(known, InvalidArgument, "labels[{i}] is {label}, but there are {k} centroids");
            *slot = label as u32;
        }
        Ok(copy)
    }
}

/// The id of each row.
pub(super) enum RowIds {
    Integers(Vec<i64>),
    /// Id `i` is the UTF-8 from `offsets[i]` up to `offsets[i + 1]`.
    Strings {
        offsets: Vec<i64>,
        text: Vec<u8>,
    },
}

impl RowIds {
    pub(super) fn of_integers(ids: &Array) -> Result<Self> {
        ids.vector_len()?;
        memory::collect(arrays::ids(ids)?.iter().copied(), "ids").map(Self::Integers)
    }

    /// Fails unless each string lies within the text, and is UTF-8.
    pub(super) fn of_strings(ids: Strings) -> Result<Self> {
        let mut offsets = memory::with_capacity(ids.len() + 1, "ids")?;
        let mut text = Vec::new();
        offsets.push(0);
        for (i, (&start, &end)) in ids.starts.iter().zip(ids.ends).enumerate() {
            interrupt::check_at(i)?;
            let id = ids.text.get(start as usize..end as usize);
            let id = id.filter(|id| str::from_utf8(id).is_ok()).ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "ids[{i}] is bytes {start} to {end}, which are no UTF-8 text"
                )
            })?;
            memory::reserve(&mut text, id.len(), "ids")?;
            text.extend_from_slice(id);
            offsets.push(text.len() as i64);
        }
        Ok(Self::Strings { offsets, text })
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Integers(ids) => ids.len(),
            Self::Strings { offsets, .. } => offsets.len() - 1,
        }
    }
}
