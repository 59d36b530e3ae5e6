//! Background lookups in a table of this process. Only rows that are in files need bringing, so a
//! lookup in any other table is ready as soon as it is planned.

use std::sync::Arc;

use super::disk_reads::{self, DiskRead};
use super::future::{Fetch, PendingLookup};
use super::replies::Replies;
use crate::cuda::Stream;
use crate::cuda::array::{Input, Output};
use crate::error::Result;
use crate::host::scratch::Scratch;
use crate::table::{GatherOptions, PlannedGather, Store, Table, Tensor};

impl Tensor {
    /// Starts to read the rows of `ids` from the disk, and returns at once.
    pub fn prefetch<'a>(&self, ids: impl Into<Input<'a>>, stream: Stream) -> Result<()> {
        prefetch(self.clone().into(), &ids.into().named("ids"), stream)
    }

    /// Starts a lookup, whose rows are read from the disk in the background. A bad id fails at
    /// once.
    pub fn gather_async<'a>(
        &self,
        ids: impl Into<Input<'a>>,
        options: &GatherOptions,
        stream: Stream,
    ) -> Result<Fetch> {
        gather_async(self.clone().into(), &ids.into().named("ids"), options, stream)
    }
}

impl Store {
    /// As [`Tensor::prefetch`].
    pub fn prefetch<'a>(&self, ids: impl Into<Input<'a>>, stream: Stream) -> Result<()> {
        prefetch(self.clone().into(), &ids.into().named("ids"), stream)
    }

    /// As [`Tensor::gather_async`].
    pub fn gather_async<'a>(
        &self,
        ids: impl Into<Input<'a>>,
        options: &GatherOptions,
        stream: Stream,
    ) -> Result<Fetch> {
        gather_async(self.clone().into(), &ids.into().named("ids"), options, stream)
    }
}

/// Starts to bring the rows of `ids` into memory. Ids on a GPU are first copied to the host, in the
/// order of `stream`.
pub(crate) fn prefetch(table: Arc<Table>, ids: &Input, stream: Stream) -> Result<()> {
    let gather =
        PlannedGather::new(table, ids.to_host(stream)?.array(), &GatherOptions::default())?;
    if needs_disk(&gather) {
        disk_reads::offer(DiskRead::new(&gather, None))?;
    }
    Ok(())
}

/// [`prefetch`], with a fetch that is done once the rows are in memory.
pub(crate) fn gather_async(
    table: Arc<Table>,
    ids: &Input,
    options: &GatherOptions,
    stream: Stream,
) -> Result<Fetch> {
    let gather = PlannedGather::new(table, ids.to_host(stream)?.array(), options)?;
    let needs_disk = needs_disk(&gather);
    let replies = Replies::new(usize::from(needs_disk));
    if needs_disk {
        disk_reads::submit(DiskRead::new(&gather, Some(replies.sender(0))))?;
    }
    Ok(Fetch::new(Box::new(gather), replies))
}

fn needs_disk(gather: &PlannedGather) -> bool {
    gather.table.has_files() && !gather.rows.is_empty()
}

impl PendingLookup for PlannedGather {
    fn check_output(&self, out: Output, _stream: Stream) -> Result<()> {
        PlannedGather::check_output(self, out)
    }

    fn read(
        &self,
        wait: &dyn Fn() -> Result<Vec<Arc<Scratch>>>,
        out: Output,
        stream: Stream,
    ) -> Result<()> {
        wait()?;
        self.finish(out, stream)
    }
}
