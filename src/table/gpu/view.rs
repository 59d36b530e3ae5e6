//! One GPU's view of a table: all that its kernels need in order to find any row.
//!
//! `segments` works out the addresses. The view uploads them with the id map, keeps alive what they
//! point into, and on being dropped waits for the gathers that were queued over it.

use parking_lot::Mutex;

use super::arguments::{
    self, GatherArguments, IdArguments, NO_ID_MAP, Segment, TIERS, TableArguments, Tier,
};
use super::in_flight::InFlight;
use super::launch;
use super::reports::{BadId, KernelReports};
use super::segments::Backing;
use crate::cuda::{Context, DeviceMemory, Gpu, Stream, ipc};
use crate::error::Result;
use crate::host::log::fallback;
use crate::table::format::GpuTarget;
use crate::table::id_map::IdMap;
use crate::table::placement::{HotRows, Placement};
use crate::table::selection::Selection;
use crate::table::shards::Shards;

/// From this many ids on, sorting the reads of host rows is taken to be worth three more launches.
const SORTED_FROM: u64 = 16384;
/// Sorting saves address translations, which a wider row takes too few of, for its bytes, to gain.
const WIDEST_SORTED_ROW: u64 = 512;

pub(super) struct GpuView {
    pub(super) gpu: &'static Gpu,
    pub(super) reports: KernelReports,
    table: TableArguments,
    /// Has a bit set wherever any row's address, or the row size, has one.
    misalignment: u64,
    in_flight: InFlight,
    /// Scratch memory that captured graphs use.
    captured: Mutex<Vec<DeviceMemory>>,
    segments: Vec<Segment>,
    hot_parts: Vec<Segment>,
    tier_bytes: [usize; TIERS],
    borrows_gpu_rows: bool,
    /// Whether it stages rows that were column-major or big-endian when it was made.
    stages_unconverted: bool,
    backing: Backing,
}

/// Whether reads of the table go to the caller's GPU memory.
fn borrows_gpu_rows(shards: &Shards, placement: &Placement) -> bool {
    placement.resident.as_deref().unwrap_or(shards).current().borrows_gpu_rows
}

/// The bytes of a table that its `segments` have in each tier.
fn tier_bytes(segments: &[Segment], shards: &Shards) -> [usize; TIERS] {
    let ends = segments.iter().skip(1).map(|next| next.first).chain([shards.len() as u64]);
    [Tier::Local, Tier::Peer, Tier::Pinned, Tier::Staged].map(|tier| {
        let own = segments.iter().zip(ends.clone()).filter(|(segment, _)| segment.is(tier));
        own.map(|(segment, end)| (end - segment.first) as usize * shards.row_bytes()).sum()
    })
}

impl GpuView {
    pub(super) fn new(
        context: &Context,
        shards: &Shards,
        selection: Option<&Selection>,
        placement: &Placement,
        id_map: Option<&IdMap>,
    ) -> Result<Self> {
        let kernels = arguments::gather_kernels().into_iter().chain(arguments::decode_kernels());
        for kernel in kernels.chain(arguments::sort_kernels()) {
            context.load(kernel)?;
        }
        let borrows_gpu_rows = borrows_gpu_rows(shards, placement);
        let stages_unconverted = shards.current().unconverted.is_some();
        let mut backing = Backing::default();
        let hot_parts = match &placement.hot {
            Some(hot) => backing.hot_parts(context, hot)?,
            None => Vec::new(),
        };
        let hot = placement.hot.as_ref().filter(|_| !hot_parts.is_empty());
        let reaches_all_hot = hot.is_some() && hot_parts.iter().all(|part| part.base != 0);
        let all_are_hot = reaches_all_hot && hot.is_some_and(|hot| hot.has_all(0..shards.len()));
        let segments = if all_are_hot || shards.row_bytes() == 0 {
            vec![Segment::unused(0)]
        } else {
            backing.segments(
                context,
                shards.current(),
                placement,
                hot.filter(|_| reaches_all_hot),
            )?
        };

        const LAYOUT: &str = "a table's layout";
        let ranks = hot.map(HotRows::rank_bytes).unwrap_or_default();
        // The kernel needs an address for a selection of no rows too.
        let selected =
            selection.map_or(&[][..], |all| if all.len() == 0 { &[-1] } else { all.shard_rows() });
        let table = TableArguments {
            rows: shards.len() as u64,
            selection: backing.upload(context, bytemuck::cast_slice(selected), "a selection")?,
            selected_rows: selected.len() as u64,
            row_bytes: shards.row_bytes() as u64,
            segments: backing.upload(context, bytemuck::cast_slice(&segments), LAYOUT)?,
            segment_count: segments.len() as u64,
            map_kind: id_map.map_or(NO_ID_MAP, |map| map.kind() as u64),
            map: backing.upload(
                context,
                id_map.map(IdMap::bytes).unwrap_or_default(),
                "the id map",
            )?,
            map_length: id_map.map_or(0, |map| (map.bytes().len() / map.entry_bytes()) as u64),
            hot_rows: hot.map_or(0, |hot| hot.rows as u64),
            hot_ranks: backing.upload(context, ranks, "the ranks of rows")?,
            hot_parts: backing.upload(context, bytemuck::cast_slice(&hot_parts), LAYOUT)?,
            hot_part_count: hot_parts.len() as u64,
        };
        let address_bits = |bits, segment: &Segment| bits | segment.base | segment.stride as u64;
        let misalignment = segments.iter().chain(&hot_parts).fold(table.row_bytes, address_bits);
        let tier_bytes = tier_bytes(&segments, shards);
        let staged = tier_bytes[Tier::Staged as usize];
        if staged > 0 && placement.cache.is_none() {
            fallback!(
                "GPU {} cannot read {staged} bytes of rows in place, since they could not be pinned \
                 or are on a GPU that is no peer, so the host copies them for each gather",
                context.ordinal
            );
        }
        if placement.hot.is_some() && !reaches_all_hot {
            fallback!(
                "GPU {} cannot reach all of a store's rows on other GPUs, so it reads those by way \
                 of the host; give it a device group of its own",
                context.ordinal
            );
        }
        Ok(Self {
            gpu: context.gpu,
            reports: KernelReports::new(context)?,
            table,
            misalignment,
            in_flight: InFlight::default(),
            captured: Mutex::default(),
            segments,
            hot_parts,
            tier_bytes,
            borrows_gpu_rows,
            stages_unconverted,
            backing,
        })
    }

    /// False once an exporter that it needs has died, or once the table has copied rows that it reads
    /// where they were.
    pub(super) fn is_current(&self, shards: &Shards, placement: &Placement) -> bool {
        self.backing.is_alive()
            && (!self.backing.borrows_host_rows || shards.current().borrows_host_rows)
            && (!self.borrows_gpu_rows || borrows_gpu_rows(shards, placement))
            && (!self.stages_unconverted || shards.current().unconverted.is_some())
    }

    /// Bytes of the table whose own place, apart from any hot copy, is in that tier.
    pub(super) fn bytes(&self, tier: Tier) -> usize {
        self.tier_bytes[tier as usize]
    }

    /// Whether the kernel will look for this row of the shards in the staging buffer. See `locate` there.
    pub(super) fn is_staged(&self, row: usize, placement: &Placement) -> bool {
        let rank = placement.hot.as_ref().map_or(row, |hot| hot.rank_of(row));
        if rank < self.table.hot_rows as usize
            && self.hot_parts[rank % self.hot_parts.len()].base != 0
        {
            return false;
        }
        let segment = self.segments.partition_point(|segment| segment.first <= row as u64) - 1;
        self.segments[segment].is(Tier::Staged)
    }

    /// Whether a gather of that many ids is sorted first.
    pub(super) fn sorts(&self, count: u64) -> bool {
        self.bytes(Tier::Pinned) > 0
            && self.table.row_bytes <= WIDEST_SORTED_ROW
            && (SORTED_FROM..=u32::MAX.into()).contains(&count)
    }

    /// The arguments of a gather over this view.
    pub(super) fn job(&self, ids: IdArguments, out: &GpuTarget) -> GatherArguments {
        let mut job = GatherArguments::new(self.table, ids, out);
        job.hits = self.reports.counters.address;
        job
    }

    pub(super) fn launch(
        &self,
        context: &Context,
        job: GatherArguments,
        stream: Stream,
        capturing: bool,
    ) -> Result<()> {
        // Even a failure may have queued some of the work.
        let queued = self.queue(context, job, stream, capturing);
        self.in_flight.note(context, (!capturing).then_some(stream));
        queued
    }

    fn queue(
        &self,
        context: &Context,
        mut job: GatherArguments,
        stream: Stream,
        capturing: bool,
    ) -> Result<()> {
        if !capturing {
            ipc::reclaim();
        }
        let sorts = self.sorts(job.ids.count);
        let bytes = launch::sort_bytes(job.ids.count);
        // It goes back to the pool when it is dropped, which must be after the launch.
        let scratch;
        if sorts && !capturing {
            scratch = context.scratch(bytes, stream)?;
            job.order = launch::sort(context, &job, scratch.address, stream)?;
        } else if sorts {
            if let Some(spare) = context.spare_scratch(bytes)? {
                let address = spare.address;
                self.captured.lock().push(spare);
                job.order = launch::sort(context, &job, address, stream)?;
            } else {
                fallback!(
                    "a captured gather has no working memory, so it reads host rows unsorted; run \
                     a gather of that size before the capture"
                );
            }
        }
        launch::gather(context, job, self.misalignment, stream)
    }
}

impl Drop for GpuView {
    fn drop(&mut self) {
        // Gathers may still be queued on any stream. Better a leak than a fault.
        if self.gpu.enter().and_then(|context| self.in_flight.wait(&context)).is_err() {
            std::mem::forget(std::mem::take(&mut self.backing));
        } else if let Some(BadId { id, .. }) = self.reports.take_any() {
            fallback!(
                "a gather on GPU {} gave zeros for the bad id {id}, and its table was freed before \
                 a call could report that; call check after the last gather",
                self.gpu.ordinal
            );
        }
        ipc::reclaim();
    }
}
