//! The C function that finds near-duplicates. It converts its pointers and calls `find_duplicates`.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use super::array::{self, rowfeed_array};
use super::assigner::{ROWFEED_METRIC_COSINE, metric, or_fail_on_all_ranks};
use super::comm::{self, rowfeed_comm};
use super::guard::guard;
use super::sized::{self, Options, Versioned};
use super::status::rowfeed_status;
use super::tensor::rowfeed_tensor;
use super::{handle, ptr};
use crate::cluster::duplicates::{self, DuplicatesOptions, DuplicatesProgress, DuplicatesStage};
use crate::cuda::Stream;
use crate::error::Result;
use crate::host::float_mode;

/// k-means runs on a sample. This stage has no count.
pub const ROWFEED_DUPLICATES_CLUSTERING: i64 = 0;
/// Each row finds its clusters.
pub const ROWFEED_DUPLICATES_ASSIGNING: i64 = 1;
/// The rows of each cluster are compared. A row counts once for each of its clusters.
pub const ROWFEED_DUPLICATES_COMPARING: i64 = 2;
/// The rule is applied in row order.
pub const ROWFEED_DUPLICATES_RESOLVING: i64 = 3;

/// How near-duplicates are found.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_duplicates_options {
    /// Set by rowfeed_duplicates_options_init.
    pub struct_size: usize,
    /// ROWFEED_METRIC_COSINE, the default: duplicates have a cosine of at least the threshold.
    /// ROWFEED_METRIC_L2: they have a Euclidean distance, not squared, of at most the threshold.
    pub metric: i64,
    /// The most clusters, or 0, the default, to choose by the number of rows. With 1, all pairs are
    /// compared.
    pub clusters: i64,
    /// Decides the sample that the clusters are fitted to; 1234 by default.
    pub seed: u64,
    /// Up to 7 thresholds for which the dropped rows are only counted, or NULL. They compare the
    /// same pairs as the main threshold, and do not change its result.
    pub other_thresholds: *const f64,
    /// The length of other_thresholds.
    pub other_threshold_count: usize,
    /// Called now and then on the calling thread, or NULL. It gets a ROWFEED_DUPLICATES_ code, the
    /// rows done in that stage, and their total. If it returns non-zero, the call ends with
    /// ROWFEED_ERROR_CANCELLED.
    pub progress: Option<
        unsafe extern "C" fn(context: *mut c_void, stage: i64, done: i64, total: i64) -> i32,
    >,
    /// Passed to progress.
    pub progress_context: *mut c_void,
    /// Makes the call collective, over the tables of all ranks joined in rank order, or NULL. Only
    /// progress may then differ between ranks.
    pub comm: *const rowfeed_comm,
}

// SAFETY: integers and nullable pointers, without padding.
unsafe impl Versioned for rowfeed_duplicates_options {}

impl Options for rowfeed_duplicates_options {
    const DEFAULT: Self = Self {
        struct_size: 0,
        metric: ROWFEED_METRIC_COSINE,
        clusters: DuplicatesOptions::DEFAULT.clusters,
        seed: DuplicatesOptions::DEFAULT.seed,
        other_thresholds: null(),
        other_threshold_count: 0,
        progress: None,
        progress_context: null_mut(),
        comm: null(),
    };
}

unsafe fn convert<'a>(options: &rowfeed_duplicates_options) -> Result<DuplicatesOptions<'a>> {
    let metric = metric(options.metric)?;
    let count = options.other_threshold_count;
    Ok(DuplicatesOptions {
        metric,
        clusters: options.clusters,
        seed: options.seed,
        other_thresholds: ptr::list(options.other_thresholds, count, "other_thresholds")?,
    })
}

fn stage_code(stage: DuplicatesStage) -> i64 {
    match stage {
        DuplicatesStage::Clustering => ROWFEED_DUPLICATES_CLUSTERING,
        DuplicatesStage::Assigning => ROWFEED_DUPLICATES_ASSIGNING,
        DuplicatesStage::Comparing => ROWFEED_DUPLICATES_COMPARING,
        DuplicatesStage::Resolving => ROWFEED_DUPLICATES_RESOLVING,
    }
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_duplicates_options_init(
    options: *mut rowfeed_duplicates_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Finds the near-duplicates among `rows`, a table as for rowfeed_assigner_new.
///
/// The rows are taken in order. A row is dropped if an earlier kept row that it is compared with is
/// within `threshold`. `keep`, int64 [n], gets the number of the first such row, or the row's own
/// number if it is kept. With a communicator it is of this rank's rows, and numbers count all ranks'.
///
/// `other_dropped` gets how many rows of all ranks each of the other_thresholds would drop. It may
/// be NULL if there are none. `stream` is as for rowfeed_assigner_assign.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_duplicates_find(
    rows: *const rowfeed_tensor,
    threshold: f64,
    options: *const rowfeed_duplicates_options,
    keep: *const rowfeed_array,
    other_dropped: *mut i64,
    stream: *mut c_void,
) -> rowfeed_status {
    let stream = Stream::from_raw(stream);
    guard(|| {
        let options = sized::read(options)?;
        let comm = comm::or_alone(options.comm)?;
        let arguments = || {
            let rows = &handle::get(rows, "rows")?.0;
            let settings = convert(&options)?;
            ptr::list(other_dropped, settings.other_thresholds.len(), "other_dropped")?;
            array::ensure_apart_from_table(&[(keep, "keep")], rows)?;
            Ok((rows.clone(), settings, array::any_output(keep, "keep")?))
        };
        let (rows, settings, keep) = or_fail_on_all_ranks(&*comm, duplicates::CALL, arguments())?;
        let progress = &mut |DuplicatesProgress { stage, done, total }| {
            options.progress.is_none_or(|report| {
                let context = options.progress_context;
                let call = || report(context, stage_code(stage), done as i64, total as i64);
                float_mode::with_callers(call) == 0
            })
        };
        let counts =
            duplicates::find_into(rows, threshold, &settings, &*comm, progress, keep, stream)?;
        ptr::list_mut(other_dropped, counts.len(), "other_dropped")?.copy_from_slice(&counts);
        Ok(())
    })
}
