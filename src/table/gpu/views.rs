//! A table's view on each GPU, in this process.
//!
//! A view is made at first use. It is made again if an exporter that it needs has died, or if
//! borrowed rows that it reads have been copied. The old one stays, since a graph may have captured
//! its addresses.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::arguments::{TIERS, Tier};
use super::reports::BadId;
use super::view::GpuView;
use crate::cuda::Stream;
use crate::error::Result;
use crate::host::fork::ProcessLocal;

#[derive(Default)]
pub(in crate::table) struct GpuViews {
    /// The standard library's lock, since a forked child takes it for a store's statistics.
    all: ProcessLocal<Mutex<Vec<Arc<GpuView>>>>,
    /// Set by the first gather by ids on a GPU. Until then no gather looks for their bad ids.
    unchecked_ids: AtomicBool,
}

/// Bytes and hits of gathers into device memory, over all GPUs.
#[derive(Default)]
pub(crate) struct GpuStats {
    /// The most host bytes that one GPU reads in place.
    pub(crate) pinned_bytes: usize,
    /// The most bytes that one GPU can get only by a copy through the host.
    pub(crate) staged_bytes: usize,
    /// Rows from the same GPU, from a peer, from pinned memory, and through the host.
    pub(crate) hits: [u64; TIERS],
}

impl GpuViews {
    /// The GPU's latest view if that `is_current`, and otherwise one from `make`.
    pub(super) fn get_or_make(
        &self,
        ordinal: i32,
        is_current: impl Fn(&GpuView) -> bool,
        make: impl FnOnce() -> Result<GpuView>,
    ) -> Result<Arc<GpuView>> {
        let current = |views: &[Arc<GpuView>]| {
            let latest = views.iter().rfind(|view| view.gpu.ordinal == ordinal);
            latest.filter(|view| is_current(view)).cloned()
        };
        if let Some(view) = current(&self.all.lock()) {
            return Ok(view);
        }
        let fresh = Arc::new(make()?);
        let mut views = self.all.lock();
        if let Some(another_threads) = current(&views) {
            return Ok(another_threads);
        }
        views.push(fresh.clone());
        Ok(fresh)
    }

    pub(super) fn note_unchecked_ids(&self) {
        self.unchecked_ids.store(true, Ordering::Relaxed);
    }

    /// Takes a bad id that this thread is to be told of, from a stream that it has waited for.
    pub(super) fn take_bad_id_on(&self, ordinal: i32, stream: Stream) -> Option<BadId> {
        let views = self.all.lock();
        let mut here = views.iter().filter(|view| view.gpu.ordinal == ordinal);
        here.find_map(|view| view.reports.take(Some(stream)))
    }

    /// Takes such a bad id from any kernel that has run, with its GPU. It makes no call to CUDA.
    pub(super) fn take_bad_id(&self) -> Option<(BadId, i32)> {
        if !self.unchecked_ids.load(Ordering::Relaxed) {
            return None;
        }
        self.all.lock().iter().find_map(|view| Some((view.reports.take(None)?, view.gpu.ordinal)))
    }

    pub(in crate::table) fn stats(&self) -> Result<GpuStats> {
        let mut stats = GpuStats::default();
        let views = self.all.lock().clone();
        for view in views {
            stats.pinned_bytes = stats.pinned_bytes.max(view.bytes(Tier::Pinned));
            stats.staged_bytes = stats.staged_bytes.max(view.bytes(Tier::Staged));
            let hits = view.reports.hits(&view.gpu.enter()?)?;
            stats.hits.iter_mut().zip(hits).for_each(|(total, hits)| *total += hits);
        }
        Ok(stats)
    }
}
