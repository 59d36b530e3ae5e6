//! The C functions of k-means. Each converts its pointers and calls the method of its name.

use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};

use super::array::{self, rowfeed_array};
use super::assigner::{optional_output, or_fail_on_all_ranks};
use super::comm::{self, rowfeed_comm};
use super::guard::guard;
use super::kept::Kept;
use super::sized::{self, Options, Versioned};
use super::status::rowfeed_status;
use super::tensor::rowfeed_tensor;
use super::{handle, ptr};
use crate::cluster::{self, Ending, Init, KMeans, KMeansStats};
use crate::cuda::Stream;
use crate::cuda::array::HostCopy;
use crate::error::{Result, ensure, error};
use crate::host::float_mode;

/// Start from k different rows, each drawn in proportion to its weight.
pub const ROWFEED_KMEANS_INIT_RANDOM: i32 = 0;
/// Start from k rows drawn by k-means++, which makes a pass for each.
pub const ROWFEED_KMEANS_INIT_PLUS_PLUS: i32 = 1;

/// It ran every iteration that it was allowed.
pub const ROWFEED_KMEANS_ITERATION_LIMIT: i64 = 0;
/// No centroid moved, or the objective improved by no more than the tolerance.
pub const ROWFEED_KMEANS_CONVERGED: i64 = 1;
/// There are fewer than k distinct rows. Each is a centroid, and the other centroids repeat them.
pub const ROWFEED_KMEANS_FEW_DISTINCT_ROWS: i64 = 2;

/// The result of k-means: centroids, and how they came about.
pub struct rowfeed_kmeans {
    pub(super) kmeans: KMeans,
    options: Kept<rowfeed_kmeans_options>,
}

impl rowfeed_kmeans {
    pub(super) fn new(kmeans: KMeans, given: rowfeed_kmeans_options, devices: &[i32]) -> Self {
        let options = Kept::new(devices, |devices| rowfeed_kmeans_options {
            init_centroids: null(),
            weights: null(),
            progress: None,
            progress_context: null_mut(),
            comm: null(),
            devices,
            checkpoint: null(),
            spherical: kmeans.is_spherical().into(),
            ..given
        });
        Self { kmeans, options }
    }
}

/// What happened in one iteration.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_kmeans_stats {
    /// Set this to sizeof(rowfeed_kmeans_stats).
    pub struct_size: usize,
    /// Which run, from 0.
    pub restart: i64,
    /// Which iteration of that run, from 0.
    pub iteration: i64,
    /// The sum of weight times squared distance, or times dot product if spherical, under the
    /// centroids that the iteration began with.
    pub objective: f64,
    /// How long it took.
    pub seconds: f64,
    /// k times the sum of the squares of the clusters' shares of the weight: 1 if all are equal.
    pub imbalance: f64,
    /// Empty clusters that were refilled by splitting others.
    pub splits: i64,
}

// SAFETY: numbers, without padding.
unsafe impl Versioned for rowfeed_kmeans_stats {}

impl From<&KMeansStats> for rowfeed_kmeans_stats {
    fn from(iteration: &KMeansStats) -> Self {
        Self {
            struct_size: size_of::<Self>(),
            restart: iteration.restart as i64,
            iteration: iteration.iteration as i64,
            objective: iteration.objective,
            seconds: iteration.seconds,
            imbalance: iteration.imbalance,
            splits: iteration.splits as i64,
        }
    }
}

/// How k-means runs.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_kmeans_options {
    /// Set by rowfeed_kmeans_options_init.
    pub struct_size: usize,
    /// The most iterations in a run; 25 by default. With 0 the result is the start.
    pub iterations: i64,
    /// Decides every random choice; 1234 by default.
    pub seed: u64,
    /// A ROWFEED_KMEANS_INIT_ code; random by default.
    pub init: i32,
    /// 1 to keep centroids at length one and label by the largest dot product; 0 by default.
    pub spherical: i32,
    /// Centroids, [k, d], to start from instead of what init says, or NULL.
    pub init_centroids: *const rowfeed_array,
    /// A vector with each row's weight, from 0 to 1e19, or NULL for ones.
    pub weights: *const rowfeed_array,
    /// How many runs to make; 1 by default. The one whose last objective is best is kept.
    pub restarts: i64,
    /// If positive, a run ends once its objective improves by no more than this fraction.
    pub tolerance: f64,
    /// If positive, training uses a random sample of at most k times this many rows.
    pub max_rows_per_centroid: i64,
    /// Called on the calling thread after each iteration, or NULL. If it returns non-zero, the
    /// call ends with ROWFEED_ERROR_CANCELLED.
    pub progress: Option<
        unsafe extern "C" fn(context: *mut c_void, stats: *const rowfeed_kmeans_stats) -> i32,
    >,
    /// Passed to progress.
    pub progress_context: *mut c_void,
    /// Makes the call collective, over the tables of all ranks joined in rank order, or NULL. Only
    /// weights, progress, devices, memory_budget and the checkpoint's path may then
    /// differ between ranks.
    pub comm: *const rowfeed_comm,
    /// The ordinals of the GPUs to work on, or ROWFEED_ON_CPU alone. With none, the default, the
    /// work is done where the rows are. No result depends on them, and ranks may differ.
    /// rowfeed_kmeans_predict uses them too.
    pub devices: *const i32,
    /// The length of devices.
    pub device_count: usize,
    /// If positive, the most bytes of host memory that this rank's working state may take. It does
    /// not change the result. If it is too small, the error names the least that will do.
    pub memory_budget: i64,
    /// The path of a file that is replaced atomically after each iteration, or NULL. If the file
    /// exists, the call goes on from it, on any number of ranks. Only rank 0 opens it. A new
    /// file can be read by its owner alone.
    pub checkpoint: *const c_char,
    /// 1 to part the rows into about sqrt(k) groups and cluster each on its own, which is far faster
    /// for a large k; 0 by default. Statistics, progress and checkpoints then come once for the
    /// groups, and once for each batch of them.
    pub hierarchical: i64,
    /// If positive, no cluster gets more rows than this, over all ranks. It must be at least the
    /// rows divided by k. The result then holds the labels: see rowfeed_kmeans_get_labels.
    pub max_cluster_rows: i64,
}

// SAFETY: numbers and nullable pointers, without padding.
unsafe impl Versioned for rowfeed_kmeans_options {}

impl Options for rowfeed_kmeans_options {
    const DEFAULT: Self = Self {
        struct_size: 0,
        iterations: cluster::KMeansOptions::DEFAULT.iterations,
        seed: cluster::KMeansOptions::DEFAULT.seed,
        init: ROWFEED_KMEANS_INIT_RANDOM,
        spherical: 0,
        init_centroids: null(),
        weights: null(),
        restarts: cluster::KMeansOptions::DEFAULT.restarts,
        tolerance: cluster::KMeansOptions::DEFAULT.tolerance,
        max_rows_per_centroid: cluster::KMeansOptions::DEFAULT.max_rows_per_centroid,
        progress: None,
        progress_context: null_mut(),
        comm: null(),
        devices: null(),
        device_count: 0,
        memory_budget: 0,
        checkpoint: null(),
        hierarchical: 0,
        max_cluster_rows: 0,
    };
}

/// The arrays that the options point to, on the host.
#[derive(Default)]
struct OptionArrays<'a> {
    init: Option<HostCopy<'a>>,
    weights: Option<HostCopy<'a>>,
}

unsafe fn arrays<'a>(options: &rowfeed_kmeans_options, stream: Stream) -> Result<OptionArrays<'a>> {
    let read = |array: *const rowfeed_array, name| {
        if array.is_null() {
            return Ok(None);
        }
        array::any_input(array, name)?.to_host(stream).map(Some)
    };
    Ok(OptionArrays {
        init: read(options.init_centroids, "init")?,
        weights: read(options.weights, "weights")?,
    })
}

unsafe fn convert<'a>(
    options: &rowfeed_kmeans_options,
    arrays: &'a OptionArrays,
) -> Result<cluster::KMeansOptions<'a>> {
    let rowfeed_kmeans_options { init, spherical, checkpoint, hierarchical, .. } = *options;
    for (name, flag) in [("spherical", spherical.into()), ("hierarchical", hierarchical)] {
        ensure!(matches!(flag, 0 | 1), InvalidArgument, "{name} is {flag}, but must be 0 or 1");
    }
    let drawn = match init {
        ROWFEED_KMEANS_INIT_RANDOM => Init::Random,
        ROWFEED_KMEANS_INIT_PLUS_PLUS => Init::PlusPlus,
        _ => {
            return Err(error!(
                InvalidArgument,
                "init is {init}, but must be a ROWFEED_KMEANS_INIT_ code"
            ));
        }
    };
    Ok(cluster::KMeansOptions {
        iterations: options.iterations,
        seed: options.seed,
        init: arrays.init.as_ref().map_or(drawn, |given| Init::Centroids(given.array().clone())),
        weights: arrays.weights.as_ref().map(|weights| weights.array().clone()),
        spherical: spherical == 1,
        restarts: options.restarts,
        tolerance: options.tolerance,
        max_rows_per_centroid: options.max_rows_per_centroid,
        devices: ptr::list(options.devices, options.device_count, "devices")?,
        memory_budget: options.memory_budget,
        checkpoint: if checkpoint.is_null() { None } else { Some(ptr::path(checkpoint)?) },
        hierarchical: hierarchical == 1,
        max_cluster_rows: options.max_cluster_rows,
    })
}

/// The size of a result, and how the run that was kept ended.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_kmeans_info {
    /// Set this to sizeof(rowfeed_kmeans_info).
    pub struct_size: usize,
    /// The number of centroids.
    pub k: i64,
    /// The number of columns.
    pub dim: i64,
    /// The number of iterations that it took.
    pub iterations: i64,
    /// ROWFEED_KMEANS_ITERATION_LIMIT, _CONVERGED or _FEW_DISTINCT_ROWS.
    pub ending: i64,
    /// The number of distinct training rows if the ending is _FEW_DISTINCT_ROWS, and otherwise 0.
    pub distinct_rows: i64,
    /// The number of rows whose labels it holds for rowfeed_kmeans_get_labels, or -1 if it holds no
    /// labels.
    pub labelled_rows: i64,
}

// SAFETY: integers, without padding.
unsafe impl Versioned for rowfeed_kmeans_info {}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_options_init(
    options: *mut rowfeed_kmeans_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Clusters `rows`, a table as for rowfeed_assigner_new, around `k` centroids.
///
/// The result does not hold on to the table. `stream` is as for rowfeed_assigner_assign.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_new(
    rows: *const rowfeed_tensor,
    k: i64,
    options: *const rowfeed_kmeans_options,
    kmeans: *mut *mut rowfeed_kmeans,
    stream: *mut c_void,
) -> rowfeed_status {
    let stream = Stream::from_raw(stream);
    handle::new_with(kmeans, "kmeans", |can_return| {
        let options = sized::read(options)?;
        let comm = comm::or_alone(options.comm)?;
        let arrays = can_return.and_then(|()| arrays(&options, stream));
        let arguments = arrays.as_ref().map_err(Clone::clone).and_then(|arrays| {
            Ok((handle::get(rows, "rows")?.0.clone(), convert(&options, arrays)?))
        });
        let (rows, settings) = or_fail_on_all_ranks(&*comm, KMeans::CALL, arguments)?;
        let mut progress = |iteration: &KMeansStats| {
            options.progress.is_none_or(|report| {
                float_mode::with_callers(|| report(options.progress_context, &iteration.into()))
                    == 0
            })
        };
        let fitted = KMeans::collective(rows, k, &settings, &*comm, &mut progress)?;
        Ok(rowfeed_kmeans::new(fitted, options, settings.devices))
    })
}

/// Makes a result from the `centroids`, [k, d], of an earlier one, to label rows as that one did.
///
/// Of `options`, which may be NULL, it uses spherical and devices. The result has no iterations.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_from_centroids(
    centroids: *const rowfeed_array,
    options: *const rowfeed_kmeans_options,
    kmeans: *mut *mut rowfeed_kmeans,
    stream: *mut c_void,
) -> rowfeed_status {
    let stream = Stream::from_raw(stream);
    handle::new(kmeans, "kmeans", || {
        let no_arrays = OptionArrays::default();
        let options = sized::read(options)?;
        let settings = convert(&options, &no_arrays)?;
        let centroids = array::any_input(centroids, "centroids")?.to_host(stream)?;
        let made = KMeans::from_centroids(centroids.array(), settings.spherical, settings.devices)?;
        Ok(rowfeed_kmeans::new(made, options, settings.devices))
    })
}

/// Frees the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_free(kmeans: *mut rowfeed_kmeans) {
    handle::free(kmeans);
}

/// The size of the result, and how it ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_get_info(
    kmeans: *const rowfeed_kmeans,
    info: *mut rowfeed_kmeans_info,
) -> rowfeed_status {
    guard(|| {
        let kmeans = &handle::get(kmeans, "kmeans")?.kmeans;
        let (ending, distinct_rows) = match kmeans.ending {
            Ending::IterationLimit => (ROWFEED_KMEANS_ITERATION_LIMIT, 0),
            Ending::Converged => (ROWFEED_KMEANS_CONVERGED, 0),
            Ending::FewDistinctRows(count) => (ROWFEED_KMEANS_FEW_DISTINCT_ROWS, count as i64),
        };
        let value = rowfeed_kmeans_info {
            struct_size: 0,
            k: kmeans.k() as i64,
            dim: kmeans.dim as i64,
            iterations: kmeans.iterations.len() as i64,
            ending,
            distinct_rows,
            labelled_rows: kmeans.labelled_rows().map_or(-1, |rows| rows as i64),
        };
        sized::write(info, "info", value)
    })
}

/// As rowfeed_assigner_get_options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_get_options(
    kmeans: *const rowfeed_kmeans,
    options: *mut rowfeed_kmeans_options,
) -> rowfeed_status {
    guard(|| handle::get(kmeans, "kmeans")?.options.write(options))
}

/// What happened in one iteration, counted from 0, of the run that was kept.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_get_stats(
    kmeans: *const rowfeed_kmeans,
    iteration: i64,
    stats: *mut rowfeed_kmeans_stats,
) -> rowfeed_status {
    guard(|| {
        let found = handle::get(kmeans, "kmeans")?.kmeans.stats(iteration)?;
        sized::write(stats, "stats", found.into())
    })
}

/// Fills `out`, float32 [k, d], with the centroids. `stream` is as for rowfeed_assigner_assign.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_get_centroids(
    kmeans: *const rowfeed_kmeans,
    out: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    let stream = Stream::from_raw(stream);
    guard(|| {
        let kmeans = &handle::get(kmeans, "kmeans")?.kmeans;
        kmeans.get_centroids(array::any_output(out, "out")?, stream)
    })
}

/// A number that changes with the values of `rows`, a table of d columns, at the cost of one pass.
///
/// To label borrowed rows later, take it after the fit, and compare it before you predict. Compare
/// only numbers from one handle. Rows on a GPU stay there: their distances from a centroid stand
/// for them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_checksum_rows(
    kmeans: *const rowfeed_kmeans,
    rows: *const rowfeed_tensor,
    checksum: *mut u64,
) -> rowfeed_status {
    guard(|| {
        let kmeans = &handle::get(kmeans, "kmeans")?.kmeans;
        ptr::put(checksum, "checksum", 0)?;
        ptr::put(checksum, "checksum", kmeans.checksum_rows(handle::get(rows, "rows")?.0.clone())?)
    })
}

/// Labels any table of d columns, the training rows included, with the centroids.
///
/// Each row gets its nearest centroid, also after a fit with max_cluster_rows.
/// `labels`, `distances` and `stream` are as for rowfeed_assigner_assign.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_predict(
    kmeans: *const rowfeed_kmeans,
    rows: *const rowfeed_tensor,
    labels: *const rowfeed_array,
    distances: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    let stream = Stream::from_raw(stream);
    guard(|| {
        let kmeans = &handle::get(kmeans, "kmeans")?.kmeans;
        let rows = &handle::get(rows, "rows")?.0;
        let named = [(labels, "labels"), (distances, "distances")];
        array::ensure_apart(&named, &[])?;
        array::ensure_apart_from_table(&named, rows)?;
        let labels = optional_output(labels, "labels")?;
        let distances = optional_output(distances, "distances")?;
        kmeans.predict_into(rows.clone(), labels, distances, stream)
    })
}
