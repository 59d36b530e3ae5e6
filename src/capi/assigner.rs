//! The C functions of the assigner. Each converts its pointers and calls the method of its name.

use std::ffi::{c_char, c_void};
use std::ptr::null;

use super::array::{self, rowfeed_array};
use super::comm::{self, rowfeed_comm};
use super::guard::guard;
use super::kept::Kept;
use super::sized::{self, Options, Versioned};
use super::status::rowfeed_status;
use super::tensor::{rowfeed_layout, rowfeed_tensor, write_layout};
use super::{handle, ptr};
use crate::cluster::{AssignOutputs, Assigner};
use crate::comm::Communicator;
use crate::cuda::Stream;
use crate::cuda::array::{HostCopy, Output};
use crate::distance::Metric;
use crate::error::{Result, error};
use crate::simd::InstructionSet;

/// The least squared Euclidean distance wins.
pub const ROWFEED_METRIC_L2: i64 = 0;
/// The largest dot product wins.
pub const ROWFEED_METRIC_INNER_PRODUCT: i64 = 1;
/// The largest cosine wins. Indexes and the search for duplicates take it, and the assigner does not.
pub const ROWFEED_METRIC_COSINE: i64 = 2;

/// As the only one of a list of devices: work on the CPU, even if the rows are on a GPU.
pub const ROWFEED_ON_CPU: i32 = -1;

/// Labels a table's rows with their nearest centroids, and adds them up per centroid.
pub struct rowfeed_assigner {
    assigner: Assigner,
    options: Kept<rowfeed_assigner_options>,
}

/// How an assigner compares and weighs rows.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_assigner_options {
    /// Set by rowfeed_assigner_options_init.
    pub struct_size: usize,
    /// A ROWFEED_METRIC_ code. The default is ROWFEED_METRIC_L2.
    pub metric: i64,
    /// A vector with each row's weight, from 0 to 1e19, or NULL for ones. It is copied.
    pub weights: *const rowfeed_array,
    /// Joins the tables of all ranks into one, in rank order, or NULL. With it, _new, _subset and
    /// _assign are collective. Labels and distances are of this rank's rows, and all else is of all.
    pub comm: *const rowfeed_comm,
    /// The ordinals of the GPUs to work on, or ROWFEED_ON_CPU alone. With none, the default, the
    /// work is done where the rows are. No result depends on them, and ranks may differ.
    pub devices: *const i32,
    /// The length of devices.
    pub device_count: usize,
}

// SAFETY: integers and pointers, without padding.
unsafe impl Versioned for rowfeed_assigner_options {}

impl Options for rowfeed_assigner_options {
    const DEFAULT: Self = Self {
        struct_size: 0,
        metric: ROWFEED_METRIC_L2,
        weights: null(),
        comm: null(),
        devices: null(),
        device_count: 0,
    };
}

pub(super) fn metric(code: i64) -> Result<Metric> {
    match code {
        ROWFEED_METRIC_L2 => Ok(Metric::L2),
        ROWFEED_METRIC_INNER_PRODUCT => Ok(Metric::InnerProduct),
        ROWFEED_METRIC_COSINE => Ok(Metric::Cosine),
        _ => Err(error!(InvalidArgument, "metric is {code}, but must be a ROWFEED_METRIC_ code")),
    }
}

pub(super) fn metric_code(metric: Metric) -> i64 {
    match metric {
        Metric::L2 => ROWFEED_METRIC_L2,
        Metric::InnerProduct => ROWFEED_METRIC_INNER_PRODUCT,
        Metric::Cosine => ROWFEED_METRIC_COSINE,
    }
}

/// An output on the host or on a GPU, which may be NULL.
pub(super) unsafe fn optional_output<'a>(
    array: *const rowfeed_array,
    name: &'static str,
) -> Result<Option<Output<'a>>> {
    if array.is_null() {
        return Ok(None);
    }
    array::any_output(array, name).map(Some)
}

/// Passes on the arguments of a collective call. If they could not be converted, it takes that
/// call's place, so that the other ranks fail too and do not wait.
pub(super) fn or_fail_on_all_ranks<T>(
    comm: &dyn Communicator,
    call: &str,
    arguments: Result<T>,
) -> Result<T> {
    if arguments.is_ok() {
        return arguments;
    }
    comm.begin(call, arguments).map(|(_turn, arguments)| arguments)
}

/// The vector instructions that clustering uses: "avx512", "avx2" or "portable", a static string.
///
/// It is the best that the processor has, unless ROWFEED_SIMD names a lesser one when it is first
/// needed. No result depends on it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_get_instruction_set(name: *mut *const c_char) -> rowfeed_status {
    guard(|| ptr::put(name, "name", InstructionSet::chosen()?.name().as_ptr()))
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_assigner_options_init(
    options: *mut rowfeed_assigner_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Makes an assigner over `rows`, without a copy, after a check of every value.
///
/// The table has shape [n, d] and holds integers, bools, float16, bfloat16, float32 or float64. Each
/// value is read as the nearest float32. For weights on a GPU, this waits for the work queued there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_assigner_new(
    rows: *const rowfeed_tensor,
    options: *const rowfeed_assigner_options,
    assigner: *mut *mut rowfeed_assigner,
) -> rowfeed_status {
    handle::new_with(assigner, "assigner", |can_return| {
        let options = sized::read(options)?;
        let comm = comm::or_alone(options.comm)?;
        let arguments = can_return.and_then(|()| {
            let weights = array::optional_on_host(options.weights, "weights")?;
            let devices = ptr::list(options.devices, options.device_count, "devices")?;
            let metric = Assigner::checked_metric(metric(options.metric)?)?;
            Ok((handle::get(rows, "rows")?.0.clone(), metric, weights, devices))
        });
        let (rows, metric, weights, devices) =
            or_fail_on_all_ranks(&*comm, Assigner::NEW_CALL, arguments)?;
        let weights = weights.as_ref().map(HostCopy::array);
        let assigner = Assigner::collective(rows, metric, weights, devices, comm)?;
        let options = Kept::new(devices, |devices| rowfeed_assigner_options {
            weights: null(),
            comm: null(),
            devices,
            ..options
        });
        Ok(rowfeed_assigner { assigner, options })
    })
}

/// Frees the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_assigner_free(assigner: *mut rowfeed_assigner) {
    handle::free(assigner);
}

/// The options that it was made with. Their pointers are NULL, but for devices, which lasts as long
/// as the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_assigner_get_options(
    assigner: *const rowfeed_assigner,
    options: *mut rowfeed_assigner_options,
) -> rowfeed_status {
    guard(|| handle::get(assigner, "assigner")?.options.write(options))
}

/// The shape and the dtype of this rank's rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_assigner_get_layout(
    assigner: *const rowfeed_assigner,
    layout: *mut rowfeed_layout,
) -> rowfeed_status {
    guard(|| {
        let rows = handle::get(assigner, "assigner")?.assigner.table();
        write_layout(rows.dtype(), rows.shape(), layout)
    })
}

/// The number of rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_assigner_get_count(
    assigner: *const rowfeed_assigner,
    count: *mut i64,
) -> rowfeed_status {
    guard(|| ptr::put(count, "count", handle::get(assigner, "assigner")?.assigner.count() as i64))
}

/// Fills `out`, float32 [m, d], with the rows that `ids`, m integers, number.
///
/// `stream` is as for rowfeed_assigner_assign.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_assigner_subset(
    assigner: *const rowfeed_assigner,
    ids: *const rowfeed_array,
    out: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    let stream = Stream::from_raw(stream);
    guard(|| {
        let assigner = &handle::get(assigner, "assigner")?.assigner;
        let arguments = || {
            array::ensure_apart(&[(out, "out")], &[(ids, "ids")])?;
            array::ensure_apart_from_table(&[(out, "out")], assigner.table())?;
            Ok((array::any_input(ids, "ids")?, array::any_output(out, "out")?))
        };
        let (ids, out) = or_fail_on_all_ranks(&*assigner.comm, Assigner::SUBSET_CALL, arguments())?;
        assigner.subset(ids, out, stream)
    })
}

/// Gives each row the nearest of `centroids`, [k, d], with ties going to the lowest index.
///
/// Any output may be NULL. One that overlaps another, the centroids or the rows is refused.
///
/// Each array may be on the host or on a GPU. Those on a GPU are read and
/// written in the order of `stream`, and the call returns when they are filled.
/// - `labels`, int64 [n].
/// - `distances`, float32 [n]: the squared distance from that centroid, or the dot product with it.
/// - `sums`, float64 [k, d]: weight times row, summed exactly per centroid and rounded once.
/// - `counts`, float64 [k]: the total weight of each centroid's rows, or else their number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_assigner_assign(
    assigner: *const rowfeed_assigner,
    centroids: *const rowfeed_array,
    labels: *const rowfeed_array,
    distances: *const rowfeed_array,
    sums: *const rowfeed_array,
    counts: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    let stream = Stream::from_raw(stream);
    guard(|| {
        let assigner = &handle::get(assigner, "assigner")?.assigner;
        let arguments = || {
            let named =
                [(labels, "labels"), (distances, "distances"), (sums, "sums"), (counts, "counts")];
            array::ensure_apart(&named, &[(centroids, "centroids")])?;
            array::ensure_apart_from_table(&named, assigner.table())?;
            let outputs = AssignOutputs {
                labels: optional_output(labels, "labels")?,
                distances: optional_output(distances, "distances")?,
                sums: optional_output(sums, "sums")?,
                counts: optional_output(counts, "counts")?,
            };
            Ok((array::any_input(centroids, "centroids")?, outputs))
        };
        let (centroids, outputs) =
            or_fail_on_all_ranks(&*assigner.comm, Assigner::ASSIGN_CALL, arguments())?;
        assigner.assign(centroids, outputs, stream)
    })
}
