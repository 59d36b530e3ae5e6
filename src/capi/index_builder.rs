//! Building indexes. Shims over `IndexBuilder` and `build`.

use std::ffi::{c_char, c_void};
use std::path::Path;
use std::ptr::{null, null_mut};

use super::array::{self, rowfeed_array};
use super::assigner::{self, ROWFEED_METRIC_L2};
use super::comm::{self, rowfeed_comm};
use super::guard::guard;
use super::kept::Kept;
use super::sized::{self, Options, Versioned};
use super::status::rowfeed_status;
use super::tensor::rowfeed_tensor;
use super::{handle, ptr};
use crate::cluster;
use crate::cuda::array::HostCopy;
use crate::error::{Result, error};
use crate::host::float_mode;
use crate::index::build::{self, BlockRequest, BuildStage, IndexBuilder};

/// Trains and fills an index in Faiss's format, and keeps its progress in a work folder.
///
/// After a failure or a kill, make the same calls again: each skips the work that it had finished.
pub struct rowfeed_index_builder {
    builder: IndexBuilder,
    options: Kept<rowfeed_index_builder_options>,
}

/// Where a callback of rowfeed_index_builder_add_blocks puts its rows.
pub struct rowfeed_index_block(BlockRequest);

/// How far a build has come.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_index_progress {
    /// The size of this struct in the library.
    pub struct_size: usize,
    /// "rotation", "centroids", "codebooks", "add" or "write", a static string. Later versions may
    /// have more.
    pub stage: *const c_char,
    /// How much of the stage is done, over all ranks and earlier runs: iterations, codebooks or rows.
    pub done: i64,
    /// How much there is. A stage that converges ends before that.
    pub total: i64,
}

/// How an index is built.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_index_builder_options {
    /// Set by rowfeed_index_builder_options_init.
    pub struct_size: usize,
    /// A ROWFEED_METRIC_ code. The default is ROWFEED_METRIC_L2. ROWFEED_METRIC_COSINE is written
    /// as the inner product after Faiss's L2norm transform.
    pub metric: i64,
    /// Decides every random choice; 1234 by default.
    pub seed: u64,
    /// The rows that are read, encoded and saved at a time. The default, 0, is 65536, or fewer for
    /// rows of over 128 columns. The index does not depend on it.
    pub block_rows: i64,
    /// Makes all but _get_, _retain and _free collective, or NULL. All ranks pass the same tables
    /// and ids, and share the work folder. Rank 0 writes the index.
    pub comm: *const rowfeed_comm,
    /// The ordinals of the GPUs to work on, or ROWFEED_ON_CPU alone. With none, the default, a
    /// table is worked on where it is, and a callback's rows on the CPU. No result depends on them.
    pub devices: *const i32,
    /// The length of devices.
    pub device_count: usize,
    /// Called on the calling thread after each saved step, or NULL. If it returns non-zero, the
    /// call ends with ROWFEED_ERROR_CANCELLED. The builder keeps it, and it may not use the builder.
    pub progress: Option<
        unsafe extern "C" fn(context: *mut c_void, progress: *const rowfeed_index_progress) -> i32,
    >,
    /// Passed to progress, for as long as the builder lives.
    pub progress_context: *mut c_void,
}

// SAFETY: numbers and nullable pointers, without padding.
unsafe impl Versioned for rowfeed_index_builder_options {}

impl Options for rowfeed_index_builder_options {
    const DEFAULT: Self = Self {
        struct_size: 0,
        metric: ROWFEED_METRIC_L2,
        seed: cluster::KMeansOptions::DEFAULT.seed,
        block_rows: 0,
        comm: null(),
        devices: null(),
        device_count: 0,
        progress: None,
        progress_context: null_mut(),
    };
}

/// Runs collective `work` on the options and its `arguments`, or tells the other ranks why it cannot.
pub(super) unsafe fn with_options<A, T>(
    options: *const rowfeed_index_builder_options,
    arguments: impl FnOnce() -> Result<A>,
    work: impl FnOnce(A, build::IndexBuilderOptions) -> Result<T>,
) -> Result<T> {
    let given = sized::read(options)?;
    let comm = comm::or_alone(given.comm)?;
    let report = given.progress;
    let context = given.progress_context.expose_provenance();
    let progress = move |stage: BuildStage, done: usize, total: usize| {
        let stage = stage.name().as_ptr();
        let done = done as i64;
        let total = total as i64;
        let struct_size = size_of::<rowfeed_index_progress>();
        let progress = rowfeed_index_progress { struct_size, stage, done, total };
        let context = std::ptr::with_exposed_provenance_mut(context);
        report.is_none_or(|report| float_mode::with_callers(|| report(context, &progress)) == 0)
    };
    let converted = arguments().and_then(|arguments| {
        let options = build::IndexBuilderOptions {
            metric: assigner::metric(given.metric)?,
            seed: given.seed,
            block_rows: given.block_rows,
            devices: ptr::list(given.devices, given.device_count, "devices")?.to_vec(),
            comm: comm.clone(),
            progress: Box::new(progress),
        };
        Ok((arguments, options))
    });
    let (arguments, options) = assigner::or_fail_on_all_ranks(&*comm, "build an index", converted)?;
    work(arguments, options)
}

/// The whole body of an export that makes a builder.
unsafe fn new_builder<'a, A>(
    options: *const rowfeed_index_builder_options,
    work_dir: *const c_char,
    out: *mut *mut rowfeed_index_builder,
    arguments: impl FnOnce() -> Result<A>,
    make: impl FnOnce(A, &'a Path, build::IndexBuilderOptions) -> Result<IndexBuilder>,
) -> rowfeed_status {
    handle::new_with(out, "builder", |can_return| {
        let arguments = || {
            can_return.and(ptr::get(work_dir, "work_dir"))?;
            Ok((arguments()?, ptr::path(work_dir)?))
        };
        let given = sized::read(options)?;
        with_options(options, arguments, |(arguments, work_dir), options| {
            let devices = options.devices.clone();
            let builder = make(arguments, work_dir, options)?;
            let metric = assigner::metric_code(builder.metric()?);
            let options = Kept::new(&devices, |devices| rowfeed_index_builder_options {
                metric,
                comm: null(),
                devices,
                progress: None,
                progress_context: null_mut(),
                ..given
            });
            Ok(rowfeed_index_builder { builder, options })
        })
    })
}

/// The whole body of a collective call on a builder.
unsafe fn on_builder<A>(
    builder: *mut rowfeed_index_builder,
    arguments: impl FnOnce() -> Result<A>,
    work: impl FnOnce(&IndexBuilder, A) -> Result<()>,
) -> rowfeed_status {
    guard(|| {
        let builder = &handle::get(builder, "builder")?.builder;
        match arguments() {
            Ok(arguments) => work(builder, arguments),
            Err(error) => builder.refuse(error),
        }
    })
}

unsafe fn spec<'a>(text: *const c_char) -> Result<&'a str> {
    ptr::optional_text(text, "spec")?.ok_or_else(|| error!(InvalidArgument, "spec is NULL"))
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_builder_options_init(
    options: *mut rowfeed_index_builder_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Trains an index on `rows`, adds them, and writes it to `path`, as a builder would.
///
/// `rows` is a table as for rowfeed_assigner_new. `ids` and `work_dir` may be NULL. Without a work
/// folder, the blocks wait in a hidden one beside `path`, and a rerun starts afresh. To index a
/// store, pass what rowfeed_store_get_rows_of_ids and rowfeed_store_get_ids give.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_build(
    rows: *const rowfeed_tensor,
    ids: *const rowfeed_array,
    spec: *const c_char,
    path: *const c_char,
    work_dir: *const c_char,
    options: *const rowfeed_index_builder_options,
) -> rowfeed_status {
    let arguments = || {
        let work_dir = if work_dir.is_null() { None } else { Some(ptr::path(work_dir)?) };
        let rows = handle::get(rows, "rows")?.0.clone();
        let ids = array::optional_on_host(ids, "ids")?;
        Ok((rows, ids, self::spec(spec)?, ptr::path(path)?, work_dir))
    };
    guard(|| {
        with_options(options, arguments, |arguments, options| {
            let (rows, ids, spec, path, work_dir) = arguments;
            build::build(rows, ids.as_ref().map(HostCopy::array), spec, path, work_dir, &options)
        })
    })
}

/// Makes a builder for rows of `dim` columns. `work_dir` is made if it is not there.
///
/// `spec` is a factory string of Faiss: Flat, SQfp16, or
/// [OPQm[_d],]IVFn[_HNSWm],{Flat|SQfp16|SQ8|PQm[xb][np]}. It may start with IDMap or IDMap2, and with
/// L2norm. Faiss's other spellings work too, such as IVF4k and IVFn(HNSWm). There is no polysemous
/// training, so np changes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_builder_new(
    spec: *const c_char,
    dim: i64,
    work_dir: *const c_char,
    options: *const rowfeed_index_builder_options,
    builder: *mut *mut rowfeed_index_builder,
) -> rowfeed_status {
    let make = |spec, work_dir, options| IndexBuilder::new(spec, dim, work_dir, options);
    new_builder(options, work_dir, builder, || self::spec(spec), make)
}

/// Makes a builder that adds to the trained index in the file at `path`, which may have rows.
///
/// The file decides the metric and nprobe, and its id map and direct map are kept. It is not changed,
/// unless the new index is written over it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_builder_open(
    path: *const c_char,
    work_dir: *const c_char,
    options: *const rowfeed_index_builder_options,
    builder: *mut *mut rowfeed_index_builder,
) -> rowfeed_status {
    let path = || ptr::path(path);
    new_builder(options, work_dir, builder, path, IndexBuilder::open)
}

/// Frees the handle. The work folder stays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_builder_free(builder: *mut rowfeed_index_builder) {
    handle::free(builder);
}

/// Trains the index on samples of `rows`, a table as for rowfeed_assigner_new. It adds none.
///
/// It also chooses the file's nprobe: the least that finds 90% of a row's 10 nearest in the sample.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_builder_train(
    builder: *mut rowfeed_index_builder,
    rows: *const rowfeed_tensor,
) -> rowfeed_status {
    let rows = || handle::get(rows, "rows");
    on_builder(builder, rows, |builder, rows| builder.train(&rows.0))
}

/// Adds a table's rows.
///
/// `ids` is a vector of integers, none of which is -1. With NULL, a row's id is the number of rows
/// that the index had before it, and the call fails if such an id is in use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_builder_add(
    builder: *mut rowfeed_index_builder,
    rows: *const rowfeed_tensor,
    ids: *const rowfeed_array,
) -> rowfeed_status {
    let arguments = || Ok((handle::get(rows, "rows")?, array::optional_on_host(ids, "ids")?));
    on_builder(builder, arguments, |builder, (rows, ids)| {
        builder.add(rows.0.clone(), ids.as_ref().map(HostCopy::array))
    })
}

/// Adds `count` rows, which `read_block` makes a block at a time.
///
/// It is called on the calling thread, on one rank, for each block that is not yet in the work
/// folder. It passes the rows from `start` up to `stop` to rowfeed_index_block_set, and returns 0;
/// anything else stops the call. A rerun also asks rank 0 for the first 8 rows of up to 8 finished
/// blocks, and fails if they have changed by more than rounding.
///
/// `ids` is as for rowfeed_index_builder_add. `fingerprint` is NULL, or any text that names what the
/// rows are made from: a rerun with other text is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_builder_add_blocks(
    builder: *mut rowfeed_index_builder,
    count: i64,
    read_block: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            start: i64,
            stop: i64,
            block: *mut rowfeed_index_block,
        ) -> i32,
    >,
    context: *mut c_void,
    ids: *const rowfeed_array,
    fingerprint: *const c_char,
) -> rowfeed_status {
    let arguments = || {
        let count = usize::try_from(count)
            .map_err(|_| error!(InvalidArgument, "count is {count}, but must be at least 0"))?;
        let read_block = read_block.ok_or_else(|| error!(InvalidArgument, "read_block is NULL"))?;
        let fingerprint = ptr::optional_text(fingerprint, "fingerprint")?;
        Ok((count, read_block, array::optional_on_host(ids, "ids")?, fingerprint))
    };
    on_builder(builder, arguments, |builder, arguments| {
        let (count, read_block, ids, fingerprint) = arguments;
        let read = &|block: BlockRequest| {
            let start = block.range.start as i64;
            let stop = block.range.end as i64;
            let mut block = handle::Tagged::new(rowfeed_index_block(block));
            let lent = handle::Tagged::handle(&raw mut block);
            let status = float_mode::with_callers(|| read_block(context, start, stop, lent));
            (block.value.0, status == 0)
        };
        builder.add_requested(count, read, ids.as_ref().map(HostCopy::array), fingerprint)
    })
}

/// Copies the rows of a block, [stop - start, dim], and their ids unless `ids` is NULL.
///
/// Only for the callback that was given `block`. For arrays on a GPU, this waits for the work
/// queued there. If it fails, the add fails with the same error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_block_set(
    block: *mut rowfeed_index_block,
    rows: *const rowfeed_array,
    ids: *const rowfeed_array,
) -> rowfeed_status {
    guard(|| {
        let block = &mut handle::get_mut(block, "block")?.0;
        let rows = array::any_input(rows, "rows").and_then(|rows| rows.settled_on_host());
        let given = rows.and_then(|rows| Ok((rows, array::optional_on_host(ids, "ids")?)));
        let arrays =
            given.as_ref().map(|(rows, ids)| (rows.array(), ids.as_ref().map(HostCopy::array)));
        block.set(arrays.map_err(Clone::clone))
    })
}

/// Writes the index, with the rows that this builder has added so far, if any.
///
/// The file appears whole and durable, or not at all; until then, one that is there stays as it is.
/// The call fails if that is a table, if another build is writing it, or if it has changed since
/// this builder read or wrote it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_builder_write(
    builder: *mut rowfeed_index_builder,
    path: *const c_char,
) -> rowfeed_status {
    on_builder(builder, || ptr::path(path), IndexBuilder::write)
}

/// As rowfeed_assigner_get_options. For a builder that opened a file, the metric is the file's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_builder_get_options(
    builder: *const rowfeed_index_builder,
    options: *mut rowfeed_index_builder_options,
) -> rowfeed_status {
    guard(|| handle::get(builder, "builder")?.options.write(options))
}

/// The number of rows that rowfeed_index_builder_write would write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_builder_get_count(
    builder: *const rowfeed_index_builder,
    count: *mut i64,
) -> rowfeed_status {
    guard(|| ptr::put(count, "count", handle::get(builder, "builder")?.builder.count()? as i64))
}
