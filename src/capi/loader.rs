//! The loader.

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use super::array::{self, rowfeed_array};
use super::batch::rowfeed_batch;
use super::gather_options::{self, rowfeed_gather_options};
use super::graph::rowfeed_graph;
use super::graph_sample::{self, rowfeed_graph_sample, rowfeed_graph_sample_options};
use super::guard::guard;
use super::partitioned::{rowfeed_partitioned, seconds, text};
use super::sampler::rowfeed_sampler;
use super::sequence_sampler::rowfeed_sequence_sampler;
use super::sized::{self, Options, Versioned};
use super::status::{self, ROWFEED_OK, rowfeed_status};
use super::store::rowfeed_store;
use super::table::{self, TableHandle};
use super::tensor::rowfeed_tensor;
use super::{handle, ptr};
use crate::cuda::Stream;
use crate::cuda::array::HostCopy;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::host::float_mode;
use crate::loader::{BatchIds, CallbackSource, Loader, LoaderOptions, LoaderTable, LookUpBy};

/// Hands out the batches of a source of ids, with their rows in one table or several. Threads of its
/// own look the next batches up while the caller works on one.
///
/// A forked child goes on from its parent's place, on its own.
pub struct rowfeed_loader(Loader);

/// Where a rowfeed_batch_callback puts the ids of a batch.
pub struct rowfeed_batch_ids {
    /// For each table.
    ids: Vec<Option<Arc<BatchIds>>>,
    /// Of the first call that failed to set some.
    failure: Option<Error>,
}

/// Gives the batch `step` of `epoch` to rowfeed_batch_ids_set. Setting no ids ends the epoch.
///
/// It is called inside rowfeed_loader_next, for steps in order, some batches before each is handed
/// out. It must not use the loader. ROWFEED_ERROR_CANCELLED ends that call at once, and the step is
/// asked for again. Any other failure is returned when the batch's turn comes. A saved state holds
/// just an epoch and a step, so it resumes exactly if the ids depend on nothing else.
pub type rowfeed_batch_callback = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        epoch: u64,
        step: i64,
        ids: *mut rowfeed_batch_ids,
    ) -> rowfeed_status,
>;

/// Options of the rowfeed_loader_new functions.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_loader_options {
    /// Set by rowfeed_loader_options_init.
    pub struct_size: usize,
    /// How many batches are looked up while the caller works on one, from 0 to 1024. Each has a
    /// thread, up to 16. Default 2.
    pub ahead: i32,
    /// The GPU to which the rows go, or -1, the default, for the host.
    pub device: i32,
    /// The seconds within which other ranks must answer, as for rowfeed_fetch_new. Default 60.
    pub timeout: f64,
}

// SAFETY: numbers, without padding.
unsafe impl Versioned for rowfeed_loader_options {}

impl Options for rowfeed_loader_options {
    const DEFAULT: Self = Self { struct_size: 0, ahead: 2, device: -1, timeout: 60.0 };
}

/// Where a loader stands.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_loader_info {
    /// Set this to sizeof(rowfeed_loader_info).
    pub struct_size: usize,
    /// How many tables have been added.
    pub table_count: usize,
    /// The present epoch.
    pub epoch: u64,
    /// The step after that of the last batch handed out in it. Reading ahead does not count.
    pub step: i64,
    /// The batches in an epoch of a rowfeed_sampler, or else -1.
    pub steps: i64,
    /// If the latest rowfeed_loader_next returned a batch's failure, that batch's step, or else -1.
    pub failed_step: i64,
}

// SAFETY: integers, without padding.
unsafe impl Versioned for rowfeed_loader_info {}

unsafe fn read_options(options: *const rowfeed_loader_options) -> Result<LoaderOptions> {
    let options = sized::read(options)?;
    Ok(LoaderOptions {
        ahead: options.ahead.into(),
        device: Some(options.device).filter(|&device| device != -1),
        timeout: seconds(options.timeout, "timeout")?,
    })
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_options_init(
    options: *mut rowfeed_loader_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Makes a loader, as yet without tables, whose ids come from `callback`. It starts at step 0 of
/// epoch 0. Keep `context` valid while you ask it for batches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_new(
    callback: rowfeed_batch_callback,
    context: *mut c_void,
    options: *const rowfeed_loader_options,
    loader: *mut *mut rowfeed_loader,
) -> rowfeed_status {
    handle::new(loader, "loader", || {
        let callback = callback.ok_or_else(|| error!(InvalidArgument, "callback is NULL"))?;
        let source = CallbackSource(Box::new(move |epoch, step, ids| {
            let mut given =
                handle::Tagged::new(rowfeed_batch_ids { ids: ids.to_vec(), failure: None });
            let lent = handle::Tagged::handle(&raw mut given);
            let returned = float_mode::with_callers(|| callback(context, epoch, step as i64, lent));
            ids.clone_from_slice(&given.value.ids);
            match given.value.failure {
                Some(error) => Err(error),
                None if returned == ROWFEED_OK => Ok(()),
                None => Err(Error {
                    kind: status::kind(returned).unwrap_or(ErrorKind::InvalidArgument),
                    message: format!("the source of ids has returned status {returned}"),
                }),
            }
        }));
        Loader::with_source(Box::new(source), read_options(options)?).map(rowfeed_loader)
    })
}

/// Copies the ids of a batch, of any integer dtype and at least one axis, for the table that was
/// added as number `table`, from 0, or with -1 for all tables.
///
/// Only for the callback that was given `batch`. Ids on a GPU are copied in the order of `stream`.
/// If it fails, the batch fails with the same error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_batch_ids_set(
    batch: *mut rowfeed_batch_ids,
    table: i64,
    ids: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    guard(|| {
        let batch = handle::get_mut(batch, "batch")?;
        let count = batch.ids.len();
        let mut set = || {
            ensure!(
                (-1..count as i64).contains(&table),
                InvalidArgument,
                "table is {table}, but the loader has {count} tables"
            );
            let tables = if table < 0 { 0..count } else { table as usize..table as usize + 1 };
            let ids = array::any_input(ids, "ids")?.to_host(Stream::from_raw(stream))?;
            batch.ids[tables].fill(Some(Arc::new(BatchIds::copy_of(ids.array())?)));
            Ok(())
        };
        set().inspect_err(|error| _ = batch.failure.get_or_insert_with(|| error.clone()))
    })
}

/// rowfeed_loader_new for the epochs of a sampler, from its cursor on. The cursor stays where it
/// is. The loader's state is a state of that sampler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_new_sampler(
    sampler: *const rowfeed_sampler,
    options: *const rowfeed_loader_options,
    loader: *mut *mut rowfeed_loader,
) -> rowfeed_status {
    handle::new(loader, "loader", || {
        let sampler = handle::get(sampler, "sampler")?.0.clone();
        Loader::from_sampler(sampler, read_options(options)?).map(rowfeed_loader)
    })
}

/// rowfeed_loader_new for the endless batches of a sequence sampler, from its present step on. The
/// sampler stays at that step. The loader's state is a state of that sampler, and has no epoch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_new_sequence(
    sampler: *const rowfeed_sequence_sampler,
    options: *const rowfeed_loader_options,
    loader: *mut *mut rowfeed_loader,
) -> rowfeed_status {
    handle::new(loader, "loader", || {
        let sampler = &handle::get(sampler, "sampler")?.0;
        Loader::from_sequence(sampler, read_options(options)?).map(rowfeed_loader)
    })
}

/// Stops the lookups in progress, waits for the loader's threads, and frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_free(loader: *mut rowfeed_loader) {
    handle::free(loader);
}

unsafe fn add(
    loader: *mut rowfeed_loader,
    table: *const impl TableHandle,
    name: *const c_char,
    options: *const rowfeed_gather_options,
) -> rowfeed_status {
    guard(|| {
        let table = LoaderTable::local(table::shared(table)?, ptr::optional_text(name, "name")?);
        handle::get_mut(loader, "loader")?
            .0
            .add(table.with_options(gather_options::read(options)?)?)
    })
}

/// Adds a table, before the first batch. `name` is for messages. It and `options` may be NULL. Rows
/// that the tensor borrows are read at any time until the loader is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_add_tensor(
    loader: *mut rowfeed_loader,
    tensor: *const rowfeed_tensor,
    name: *const c_char,
    options: *const rowfeed_gather_options,
) -> rowfeed_status {
    add(loader, tensor, name, options)
}

/// As rowfeed_loader_add_tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_add_store(
    loader: *mut rowfeed_loader,
    store: *const rowfeed_store,
    name: *const c_char,
    options: *const rowfeed_gather_options,
) -> rowfeed_status {
    add(loader, store, name, options)
}

/// Adds the table `name` of a partitioned store, whose rows come as by rowfeed_fetch_new.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_add_partitioned(
    loader: *mut rowfeed_loader,
    parts: *const rowfeed_partitioned,
    name: *const c_char,
    options: *const rowfeed_gather_options,
) -> rowfeed_status {
    guard(|| {
        let parts = &handle::get(parts, "parts")?.parts;
        let table = LoaderTable::partitioned(parts, text(name, "name")?)?;
        handle::get_mut(loader, "loader")?
            .0
            .add(table.with_options(gather_options::read(options)?)?)
    })
}

/// Makes one table of the last `count` that were added, so that they fill the columns of one batch.
/// Each gives its rows as vectors, and all must give one dtype.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_join_columns(
    loader: *mut rowfeed_loader,
    count: usize,
) -> rowfeed_status {
    guard(|| handle::get_mut(loader, "loader")?.0.join_columns(count))
}

/// Has the loader's threads sample the neighbourhood of each batch of the source's ids, as
/// rowfeed_graph_sample_new does. Each step of each epoch has other random choices, so a loader that
/// is restored with the same options gives the same samples. Call it once, before the first batch.
///
/// `input_nodes` is NULL, or a vector of nodes in which the source's ids are positions. It is copied.
/// If the source gives each table its own ids, those of the first are used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_set_graph(
    loader: *mut rowfeed_loader,
    graph: *const rowfeed_graph,
    input_nodes: *const rowfeed_array,
    fanouts: *const rowfeed_array,
    options: *const rowfeed_graph_sample_options,
) -> rowfeed_status {
    guard(|| {
        let input_nodes = array::optional_on_host(input_nodes, "input_nodes")?;
        handle::get_mut(loader, "loader")?.0.set_graph(
            &handle::get(graph, "graph")?.graph,
            input_nodes.as_ref().map(HostCopy::array),
            &array::input(fanouts, "fanouts")?,
            &graph_sample::read_options(options)?,
        )
    })
}

/// Has the table that was added last be looked up by the sampled nodes of the type with that number,
/// and not by the source's ids. The loader must have a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_look_up_by_nodes(
    loader: *mut rowfeed_loader,
    node_type: i64,
) -> rowfeed_status {
    guard(|| handle::get_mut(loader, "loader")?.0.look_up_by(LookUpBy::Nodes(node_type)))
}

/// As rowfeed_loader_look_up_by_nodes, for the ids of the sampled edges of that type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_look_up_by_edges(
    loader: *mut rowfeed_loader,
    edge_type: i64,
) -> rowfeed_status {
    guard(|| handle::get_mut(loader, "loader")?.0.look_up_by(LookUpBy::Edges(edge_type)))
}

/// Gives the sample of the batch that rowfeed_loader_next has just handed out. It can be taken once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_take_sample(
    loader: *mut rowfeed_loader,
    sample: *mut *mut rowfeed_graph_sample,
) -> rowfeed_status {
    handle::new(sample, "sample", || {
        handle::get_mut(loader, "loader")?.0.take_sample().map(rowfeed_graph_sample)
    })
}

/// Waits for the next batch, and puts a new handle for each of the loader's `count` tables in
/// `batches`. At the end of an epoch it puts NULLs there, and moves to the start of the next epoch.
///
/// With rows on a GPU, the later work on `stream` waits for them, and the host does not.
///
/// A failure of the source or of a lookup is returned at the batch that caused it. That batch is not
/// counted, so a state saved now resumes at it, and the next call gives the batch after it. After any
/// other failure, such as an interrupt, the next call gives the batch that was due.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_next(
    loader: *mut rowfeed_loader,
    batches: *mut *mut rowfeed_batch,
    count: usize,
    stream: *mut c_void,
) -> rowfeed_status {
    guard(|| {
        ptr::list(batches.cast_const(), count, "batches")?;
        (0..count).for_each(|i| batches.add(i).write(null_mut()));
        let loader = &mut handle::get_mut(loader, "loader")?.0;
        let tables = loader.tables();
        ensure!(
            count == tables,
            InvalidArgument,
            "count is {count}, but there are {tables} tables"
        );
        for (i, batch) in loader.next(Stream::from_raw(stream))?.into_iter().flatten().enumerate() {
            batches.add(i).write(handle::give(rowfeed_batch::new(batch)));
        }
        Ok(())
    })
}

/// Moves to the start of `epoch`. A loader that is in that epoch, as after a restore, keeps its
/// place, and so does that of a sequence sampler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_set_epoch(
    loader: *mut rowfeed_loader,
    epoch: u64,
) -> rowfeed_status {
    guard(|| {
        handle::get_mut(loader, "loader")?.0.set_epoch(epoch);
        Ok(())
    })
}

/// Makes the next batch that of `step` in the present epoch, whether it is ahead or behind.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_seek(
    loader: *mut rowfeed_loader,
    step: i64,
) -> rowfeed_status {
    guard(|| handle::get_mut(loader, "loader")?.0.seek(step))
}

/// The loader's place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_get_info(
    loader: *const rowfeed_loader,
    info: *mut rowfeed_loader_info,
) -> rowfeed_status {
    guard(|| {
        let loader = &handle::get(loader, "loader")?.0;
        let value = rowfeed_loader_info {
            struct_size: 0,
            table_count: loader.tables(),
            epoch: loader.place().epoch,
            step: loader.place().step as i64,
            steps: loader.steps().map_or(-1, |steps| steps as i64),
            failed_step: loader.failed_step().map_or(-1, |step| step as i64),
        };
        sized::write(info, "info", value)
    })
}

/// The options that it was made with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_get_options(
    loader: *const rowfeed_loader,
    options: *mut rowfeed_loader_options,
) -> rowfeed_status {
    guard(|| {
        let kept = handle::get(loader, "loader")?.0.options();
        let value = rowfeed_loader_options {
            struct_size: 0,
            ahead: kept.ahead as i32,
            device: kept.device.unwrap_or(-1),
            timeout: if kept.timeout == Duration::MAX {
                f64::INFINITY
            } else {
                kept.timeout.as_secs_f64()
            },
        };
        sized::write(options, "options", value)
    })
}

/// The state after the batches that have been handed out: a versioned JSON object of a few hundred
/// bytes, without a NUL. Sets `*size`, and fills `state` unless it is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_save(
    loader: *const rowfeed_loader,
    state: *mut c_char,
    capacity: usize,
    size: *mut usize,
) -> rowfeed_status {
    guard(|| {
        let text = handle::get(loader, "loader")?.0.save()?;
        ptr::put_list(text.as_bytes(), state.cast(), capacity, (size, "size"))
    })
}

/// Moves to the place of a saved state. Fails, naming the difference, unless the loader's source is
/// like the one that the state is of.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_restore(
    loader: *mut rowfeed_loader,
    state: *const c_char,
    size: usize,
) -> rowfeed_status {
    guard(|| handle::get_mut(loader, "loader")?.0.restore(ptr::list(state.cast(), size, "state")?))
}
