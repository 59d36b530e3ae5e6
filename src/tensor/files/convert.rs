//! Rows that cannot be read in place, since they are compressed, column-major or big-endian. They
//! go to shared memory, from where they export like any others.

use std::path::PathBuf;
use std::sync::Arc;

use super::Layout;
use crate::array::Array;
use crate::dtype::DType;
use crate::error::Result;
use crate::host::log::fallback;
use crate::host::mapped_file::MappedFile;
use crate::host::shared::SharedMemory;
use crate::host::{memory, parallel};
use crate::tensor::shard::{Place, Shard};
use crate::tensor::{Tensor, copy_in_parallel};

/// A table whose `layout` is known to fit its file, or its member of that.
pub(super) struct Conversion {
    pub(super) path: PathBuf,
    pub(super) file: Arc<MappedFile>,
    pub(super) layout: Layout,
    pub(super) row_bytes: usize,
}

impl Conversion {
    fn len(&self) -> usize {
        self.layout.shape[0] * self.row_bytes
    }

    fn fill(&self, out: &mut [u8]) -> Result<()> {
        let Layout { dtype, ref shape, offset, column_major, big_endian, .. } = self.layout;
        let mut inflated;
        let stored = match &self.layout.deflated {
            None => Some(&self.file.bytes()[offset..][..out.len()]),
            Some(member) if column_major => {
                inflated = memory::zeroed(out.len(), "a compressed array in Fortran order")?;
                member.inflate(self.file.bytes(), offset, &mut inflated)?;
                Some(&inflated[..])
            }
            Some(member) => member.inflate(self.file.bytes(), offset, out).map(|()| None)?,
        };
        let columns = stored.filter(|_| column_major);
        let columns = columns.map(|bytes| Array::column_major(bytes, dtype, shape)).transpose()?;
        let number = dtype.size() / if matches!(dtype, DType::C64 | DType::C128) { 2 } else { 1 };
        copy_in_parallel(out, self.row_bytes, |rows, out| {
            if let Some(columns) = &columns {
                columns.copy_rows(rows, out);
            } else if let Some(stored) = stored {
                out.copy_from_slice(&stored[rows.start * self.row_bytes..][..out.len()]);
            }
            if big_endian {
                out.chunks_exact_mut(number).for_each(<[u8]>::reverse);
            }
        })
    }
}

/// A tensor for each. All share one piece of memory, since each piece costs a descriptor.
pub(super) fn all(conversions: &[Conversion]) -> Result<Vec<Tensor>> {
    if conversions.is_empty() {
        return Ok(Vec::new());
    }
    fallback!(
        "{} is compressed, big-endian or in Fortran order, so it is copied to memory and not \
         mapped; save it as a plain .npy file to avoid that",
        conversions[0].path.display()
    );
    let total = conversions.iter().map(Conversion::len).fold(0, usize::saturating_add);
    let mut memory =
        SharedMemory::new(total).map_err(|error| error.about(conversions[0].path.display()))?;
    let mut rest = memory.bytes_mut();
    let tasks = conversions.iter().map(|one| (one, rest.split_off_mut(..one.len())));
    parallel::for_each(tasks, |(one, out)| {
        one.file.ensure_unchanged()?;
        let filled = one.fill(out.expect("the lengths add up"));
        one.file.ensure_unchanged()?;
        filled.map_err(|error| error.about(one.path.display()))
    })?;
    let (place, mut end) = (Place::Shared(Arc::new(memory)), 0);
    let tensors = conversions.iter().map(|one| {
        let (Layout { dtype, shape, .. }, bytes) = (&one.layout, one.row_bytes);
        let shard = Shard::within(place.clone(), end, shape[0], bytes, bytes as isize)?;
        end += one.len();
        Tensor::from_shards(*dtype, &shape[1..], vec![shard])
    });
    tensors.collect()
}
