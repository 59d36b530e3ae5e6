//! Searching an index file.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null;
use std::sync::Mutex;

use super::array::{self, rowfeed_array};
use super::guard::guard;
use super::sized::{self, Options, Versioned};
use super::status::rowfeed_status;
use super::store::rowfeed_store;
use super::tensor::rowfeed_tensor;
use super::{assigner, handle, ptr};
use crate::cuda::Stream;
use crate::cuda::array::HostCopy;
use crate::error::{Result, ensure};
use crate::host::fork::ProcessLocal;
use crate::index::{Index, MAX_K, SearchOptions};

/// The largest k, nprobe and ef_search of a search.
pub const ROWFEED_INDEX_MAX_K: i64 = 1048576;

const _: () = assert!(ROWFEED_INDEX_MAX_K as usize == MAX_K);

/// A Faiss index file, mapped for searching. Any number of threads may search it at once.
pub struct rowfeed_index {
    index: Index,
    spec: &'static CStr,
}

/// A copy that is never freed, so that it can outlive its index. Each distinct text is kept once.
fn lasting(text: String) -> &'static CStr {
    static TEXTS: ProcessLocal<Mutex<BTreeMap<String, &'static CStr>>> = ProcessLocal::new();
    let mut texts = TEXTS.lock();
    texts.entry(text).or_insert_with_key(|text| {
        Box::leak(CString::new(text.as_str()).unwrap_or_default().into_boxed_c_str())
    })
}

/// What an index is.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_index_info {
    /// Set this to sizeof(rowfeed_index_info).
    pub struct_size: usize,
    /// The factory string of its kind. It stays valid after the handle is freed.
    pub spec: *const c_char,
    /// A ROWFEED_METRIC_ code. The inner product after an L2norm is ROWFEED_METRIC_COSINE.
    pub metric: i64,
    /// The columns of a query.
    pub dim: i64,
    /// The number of rows.
    pub count: i64,
    /// The number of inverted lists, or 0 for Flat.
    pub lists: i64,
    /// Bytes in one row's code, without its id.
    pub code_bytes: i64,
    /// The nprobe that the file sets, or 0 for Flat.
    pub nprobe: i64,
    /// The ef_search that the file sets, or 0 if it has no graph.
    pub ef_search: i64,
    /// Stands for the file on this machine. It is another once the file is replaced or rewritten.
    pub file_id: u64,
}

// SAFETY: integers and a pointer, without padding.
unsafe impl Versioned for rowfeed_index_info {}

/// How hard a search looks. An option that has no meaning for the kind of index is ignored.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_index_search_options {
    /// Set by rowfeed_index_search_options_init.
    pub struct_size: usize,
    /// How many lists a query visits; more than there are means all. 0, the default, is the file's.
    pub nprobe: i64,
    /// How many centroids a walk through the graph keeps in play, raised to nprobe if it is less.
    /// 0, the default, is the file's.
    pub ef_search: i64,
    /// The rows of the index, of which row i has the id i, or NULL. With it, the index only finds
    /// candidates, and exact distances to these rows choose the results and are their distances.
    pub rerank_tensor: *const rowfeed_tensor,
    /// In place of rerank_tensor, a store that has the rows by their ids, or NULL.
    pub rerank_store: *const rowfeed_store,
    /// How many candidates of each query are reranked. 0, the default, is 4 k and at least 100.
    pub candidates: i64,
}

// SAFETY: integers and nullable pointers, without padding.
unsafe impl Versioned for rowfeed_index_search_options {}

impl Options for rowfeed_index_search_options {
    const DEFAULT: Self = Self {
        struct_size: 0,
        nprobe: 0,
        ef_search: 0,
        rerank_tensor: null(),
        rerank_store: null(),
        candidates: 0,
    };
}

unsafe fn parameters<'a>(
    options: *const rowfeed_index_search_options,
) -> Result<SearchOptions<'a>> {
    let options = sized::read(options)?;
    let given = |value| (value != 0).then_some(value);
    let tensor = handle::optional(options.rerank_tensor, "rerank_tensor")?.map(|tensor| &*tensor.0);
    let store = handle::optional(options.rerank_store, "rerank_store")?.map(|store| &*store.0);
    ensure!(
        tensor.is_none() || store.is_none(),
        InvalidArgument,
        "both rerank_tensor and rerank_store are given; pass one of them"
    );
    Ok(SearchOptions {
        nprobe: given(options.nprobe),
        ef_search: given(options.ef_search),
        rerank: tensor.or(store),
        candidates: given(options.candidates),
    })
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_search_options_init(
    options: *mut rowfeed_index_search_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Opens an index that rowfeed or Faiss wrote, after a check of all but its rows.
///
/// The centroids, graph and codebooks are copied to memory. The rows stay in the mapped file, which
/// may be replaced or deleted while the handle lives. If it is rewritten in place, searches fail.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_open(
    path: *const c_char,
    index: *mut *mut rowfeed_index,
) -> rowfeed_status {
    handle::new(index, "index", || {
        let index = Index::open(ptr::path(path)?)?;
        let spec = lasting(index.info().spec);
        Ok(rowfeed_index { index, spec })
    })
}

/// Frees the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_free(index: *mut rowfeed_index) {
    handle::free(index);
}

/// Says what the index is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_get_info(
    index: *const rowfeed_index,
    info: *mut rowfeed_index_info,
) -> rowfeed_status {
    guard(|| {
        let rowfeed_index { index, spec } = handle::get(index, "index")?;
        let found = index.info();
        let value = rowfeed_index_info {
            struct_size: 0,
            spec: spec.as_ptr(),
            metric: assigner::metric_code(found.metric),
            dim: found.dim as i64,
            count: found.count as i64,
            lists: found.lists as i64,
            code_bytes: found.code_bytes as i64,
            nprobe: found.nprobe as i64,
            ef_search: found.ef_search as i64,
            file_id: found.file_id,
        };
        sized::write(info, "info", value)
    })
}

/// A number that stands for the bytes of the index's file, all of which it reads.
///
/// It is the same for equal files on any machine, so it tells whether two indexes are one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_checksum(
    index: *const rowfeed_index,
    checksum: *mut u64,
) -> rowfeed_status {
    guard(|| {
        let index = &handle::get(index, "index")?.index;
        ptr::put(checksum, "checksum", 0)?;
        ptr::put(checksum, "checksum", index.checksum()?)
    })
}

/// Finds the best `k` rows for each of `queries`, [n, d], best first, with ties to the lowest id.
///
/// `distances`, float32 [n, k], gets squared distances, dot products or cosines, and `ids`, int64
/// [n, k], their ids. One query of shape [d] has outputs of shape [k]. Where fewer than k rows are
/// found, the id is -1 and the distance is FLT_MAX, or -FLT_MAX where the largest wins. `options`
/// may be NULL.
///
/// The search runs on the CPU. Arrays on a GPU are read and written in the order of `stream`, and
/// the call returns when they are filled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_search(
    index: *const rowfeed_index,
    queries: *const rowfeed_array,
    k: i64,
    options: *const rowfeed_index_search_options,
    distances: *const rowfeed_array,
    ids: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    let stream = Stream::from_raw(stream);
    guard(|| {
        let index = &handle::get(index, "index")?.index;
        let parameters = parameters(options)?;
        array::ensure_apart(&[(distances, "distances"), (ids, "ids")], &[(queries, "queries")])?;
        let queries = array::any_input(queries, "queries")?;
        let distances = array::any_output(distances, "distances")?;
        let ids = array::any_output(ids, "ids")?;
        index.search(queries, k, parameters, distances, ids, stream)
    })
}

/// Measures the share of the queries' `k` exact neighbours that a search finds, from 0 to 1.
///
/// `rows` is the table that the index was built from, and every query is compared with all of it.
/// `ids` are the integer ids that its rows were given, or NULL for row numbers. For arrays
/// on a GPU, this waits for the work queued there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_recall(
    index: *const rowfeed_index,
    rows: *const rowfeed_tensor,
    ids: *const rowfeed_array,
    queries: *const rowfeed_array,
    k: i64,
    options: *const rowfeed_index_search_options,
    recall: *mut f64,
) -> rowfeed_status {
    guard(|| {
        let index = &handle::get(index, "index")?.index;
        let parameters = parameters(options)?;
        ptr::put(recall, "recall", 0.0)?;
        let ids = array::optional_on_host(ids, "ids")?;
        let ids = ids.as_ref().map(HostCopy::array);
        let rows = &handle::get(rows, "rows")?.0;
        let queries = array::any_input(queries, "queries")?.settled_on_host()?;
        ptr::put(recall, "recall", index.recall(rows, ids, queries.array(), k, parameters)?)
    })
}
