//! The compressed arrays of .npz files, which cannot be read in place.
//!
//! They are inflated into shared memory, from where they export like any other rows.

use std::path::PathBuf;
use std::sync::Arc;

use super::npz::DeflatedMember;
use crate::error::Result;
use crate::host::log::fallback;
use crate::host::mapped_file::MappedFile;
use crate::host::parallel;
use crate::host::shared::SharedMemory;
use crate::table::{Extent, Place, Tensor};

/// A table whose `extent` is known to fit its `member`, once that is inflated.
pub(super) struct DeflatedTable {
    pub(super) path: PathBuf,
    pub(super) file: Arc<MappedFile>,
    pub(super) member: DeflatedMember,
    pub(super) extent: Extent,
    /// Of all its rows.
    pub(super) bytes: usize,
}

impl DeflatedTable {
    fn inflate(&self, out: &mut [u8]) -> Result<()> {
        self.file.ensure_unchanged()?;
        let filled = self.member.inflate(self.file.bytes(), self.extent.offset, out);
        self.file.ensure_unchanged()?;
        filled.map_err(|error| error.about(self.path.display()))?;
        self.extent.make_plain(out)
    }
}

/// A tensor for each. All share one piece of memory, since each piece costs a descriptor.
pub(super) fn all(tables: &[DeflatedTable]) -> Result<Vec<Tensor>> {
    let Some(first) = tables.first() else { return Ok(Vec::new()) };
    fallback!(
        "{} is compressed, so it is copied to memory and not mapped; save it as a plain .npy file \
         to avoid that",
        first.path.display()
    );
    let total = tables.iter().map(|table| table.bytes).fold(0, usize::saturating_add);
    let mut memory = SharedMemory::new(total).map_err(|error| error.about(first.path.display()))?;
    let mut rest = memory.bytes_mut();
    let tasks = tables.iter().map(|table| (table, rest.split_off_mut(..table.bytes)));
    parallel::for_each(tasks, |(table, out)| table.inflate(out.expect("the lengths add up")))?;

    let place = Place::Shared(Arc::new(memory));
    let mut tensors = Vec::new();
    let mut offset = 0;
    for table in tables {
        let plain = Extent::row_major(table.extent.dtype, table.extent.shape.clone(), offset);
        tensors.push(Tensor::from_extents(&place, &[plain])?);
        offset += table.bytes;
    }
    Ok(tensors)
}
