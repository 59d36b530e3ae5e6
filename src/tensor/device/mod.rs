//! Tables on GPUs: gathers into device memory, and rows on their way to and from a GPU.

mod faults;
mod gather;
mod in_flight;
mod layout;
pub(crate) mod runs;
mod transfer;
mod view;

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use self::faults::BadId;
pub(crate) use self::layout::MapKind;
use self::view::View;
use super::codec::Codec;
use super::{Tensor, check_row, check_rows};
use crate::array::Position;
use crate::cuda::{Context, Gpu, Stream};
use crate::dtype::DType;
use crate::error::{Error, Kind, Result, error};
use crate::host::fork::ProcessLocal;

/// Turns ids into row numbers, or says what is wrong with one.
pub(crate) trait Lookup {
    fn rows<'a>(&self, ids: &'a [i64]) -> Result<Cow<'a, [i64]>>;
    /// `position` is for the message.
    fn row(&self, position: Position, id: i64) -> Result<i64>;
    /// Fails if the map is in a file that has been rewritten. `rows` asks this itself.
    fn ensure_unchanged(&self) -> Result<()>;
    /// What a kernel needs to do the same.
    fn for_kernel(&self) -> (MapKind, &[u8]);
}

/// Ids that are the row numbers of an `owner` with that many `rows`.
pub(crate) struct RowNumbers {
    pub(crate) rows: usize,
    pub(crate) owner: &'static str,
}

impl Lookup for RowNumbers {
    fn rows<'a>(&self, ids: &'a [i64]) -> Result<Cow<'a, [i64]>> {
        check_rows(ids, self.rows, self.owner).map(|()| ids.into())
    }

    fn ensure_unchanged(&self) -> Result<()> {
        Ok(())
    }

    fn row(&self, position: Position, id: i64) -> Result<i64> {
        check_row(position, id, self.rows, self.owner).map(|()| id)
    }

    fn for_kernel(&self) -> (MapKind, &[u8]) {
        (MapKind::RowNumbers, &[])
    }
}

/// Copies of a table's most wanted rows on GPUs.
pub(crate) struct Hot {
    /// Rows of a rank below this have copies.
    pub(crate) rows: usize,
    /// The rank of each row, as u32. Without it a row's rank is its number.
    pub(crate) ranks: Option<Tensor>,
    /// Each group has all the copies. Of its `n` parts, part `r % n` has rank `r` as row `r / n`.
    pub(crate) groups: Vec<Vec<Tensor>>,
}

/// What each GPU needs in order to read one table, in this process. A view that has been replaced
/// stays, since a graph may have captured its addresses.
#[derive(Default)]
pub(crate) struct Views {
    all: ProcessLocal<Mutex<Vec<Arc<View>>>>,
    /// Set by the first gather by ids on a GPU. Until then no gather looks for their bad ids.
    unchecked_ids: AtomicBool,
}

/// Bytes and hits of gathers into device memory, over all GPUs.
#[derive(Default)]
pub(crate) struct DeviceStats {
    /// The most host bytes that one GPU reads in place.
    pub(crate) pinned_bytes: usize,
    /// The most bytes that one GPU can get only by a copy through the host.
    pub(crate) staged_bytes: usize,
    /// Rows from the same GPU, from a peer, from pinned memory, and through the host.
    pub(crate) hits: [u64; layout::TIERS],
}

impl Views {
    pub(crate) fn stats(&self) -> Result<DeviceStats> {
        let mut stats = DeviceStats::default();
        let views = self.all.lock().clone();
        for view in views {
            stats.pinned_bytes = stats.pinned_bytes.max(view.bytes(layout::Tier::Pinned));
            stats.staged_bytes = stats.staged_bytes.max(view.bytes(layout::Tier::Staged));
            let hits = view.faults.hits(&view.gpu.enter()?)?;
            stats.hits.iter_mut().zip(hits).for_each(|(total, hits)| *total += hits);
        }
        Ok(stats)
    }
}

/// A table as a gather reads it. Of the places that have a row, a GPU uses the first within reach:
/// `hot`, `resident`, `rows`.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub(crate) rows: &'a Tensor,
    /// The same table with the same shards, some of them on GPUs.
    pub(crate) resident: Option<&'a Tensor>,
    pub(crate) hot: Option<&'a Hot>,
    pub(crate) lookup: &'a dyn Lookup,
    /// What decodes the rows, if they are compressed.
    pub(crate) codec: Option<&'a Codec>,
    pub(crate) views: &'a Views,
}

impl Reader<'_> {
    /// The same table, with its rows as they are stored.
    pub(crate) fn undecoded(&self) -> Self {
        Self { codec: None, ..*self }
    }

    pub(super) fn row_shape(&self) -> &[usize] {
        &self.codec.map_or(self.rows.shape(), Codec::shape)[1..]
    }

    pub(super) fn dtype(&self) -> DType {
        self.codec.map_or(self.rows.dtype(), Codec::dtype)
    }

    /// The row of each of `ids`, which are the elements of a batch of that shape.
    pub(super) fn rows_of<'a>(&self, ids: &'a [i64], shape: &[usize]) -> Result<Cow<'a, [i64]>> {
        self.lookup.rows(ids).map_err(|error| {
            if error.kind != Kind::BadId || shape.len() < 2 {
                return error;
            }
            let named = |(i, &id)| self.lookup.row(Position::new(i, shape), id).err();
            ids.iter().enumerate().find_map(named).unwrap_or(error)
        })
    }

    /// The GPU's view. It is made at first use, and again if an exporter that it needs has died,
    /// or if borrowed rows that it reads have been copied.
    fn view(&self, context: &Context) -> Result<Arc<View>> {
        let current = |views: &[Arc<View>]| {
            let latest = views.iter().rfind(|view| view.gpu.ordinal == context.ordinal);
            latest.filter(|view| view.is_alive() && !view.is_outdated(self)).cloned()
        };
        if let Some(view) = current(&self.views.all.lock()) {
            return Ok(view);
        }
        self.rows.ensure_unchanged()?;
        self.lookup.ensure_unchanged()?;
        let fresh = Arc::new(View::new(context, self)?);
        let mut views = self.views.all.lock();
        Ok(current(&views).unwrap_or_else(|| {
            views.push(fresh.clone());
            fresh.clone()
        }))
    }

    /// Does now what the first gather on that GPU would do.
    pub(crate) fn prepare(&self, ordinal: i32) -> Result<()> {
        self.view(&Gpu::get(ordinal)?.enter()?).map(drop)
    }

    /// Waits for the stream, and fails for a bad id that has not been reported: one of this thread's
    /// gathers on it, of a graph, or of a thread that has ended.
    pub(crate) fn check(&self, ordinal: i32, stream: Stream) -> Result<()> {
        let context = Gpu::get(ordinal)?.enter()?;
        crate::cuda::array::refuse_capture(&context, stream, "a check")?;
        context.wait(stream)?;
        crate::cuda::block::reclaim();
        let views = self.views.all.lock();
        let mut here = views.iter().filter(|view| view.gpu.ordinal == ordinal);
        let found = here.find_map(|view| view.faults.take(Some(stream)));
        found.map_or(Ok(()), |bad| Err(self.explain(&bad)))
    }

    /// Fails for such a bad id on any stream, if its kernel has run. It makes no call to CUDA.
    pub(crate) fn report_earlier_bad_id(&self) -> Result<()> {
        if !self.views.unchecked_ids.load(Ordering::Relaxed) {
            return Ok(());
        }
        for view in self.views.all.lock().iter() {
            if let Some(bad) = view.faults.take(None) {
                let gpu = view.gpu.ordinal;
                let earlier = format!("an earlier gather on GPU {gpu} gave zeros for a bad id");
                return Err(self.explain(&bad).about(earlier));
            }
        }
        Ok(())
    }

    fn explain(&self, BadId { id, position, batch }: &BadId) -> Error {
        let position = Position::new(*position, &batch.shape);
        if batch.unsigned && *id < 0 {
            return error!(BadId, "ids[{position}] is {}, which does not fit int64", *id as u64);
        }
        let reason = self.lookup.ensure_unchanged().and_then(|()| self.lookup.row(position, *id));
        reason.err().unwrap_or_else(|| error!(BadId, "ids[{position}] is {id}, which is bad"))
    }
}

impl Tensor {
    /// Calls `read` with this table as a gather reads it.
    pub(crate) fn with_reader<T>(&self, read: impl FnOnce(&Reader) -> T) -> T {
        let lookup = &RowNumbers { rows: self.len(), owner: "tensor" };
        read(&Reader {
            rows: self.current(),
            resident: None,
            hot: None,
            lookup,
            codec: None,
            views: &self.views,
        })
    }
}
