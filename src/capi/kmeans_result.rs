//! The C functions that save and load the result of k-means, and read what it holds for each row.

use std::ffi::{c_char, c_void};
use std::ptr::null;

use super::array::{self, rowfeed_array};
use super::assigner::optional_output;
use super::guard::guard;
use super::kmeans::{rowfeed_kmeans, rowfeed_kmeans_options};
use super::sized::{self, Options, Versioned};
use super::status::rowfeed_status;
use super::strings::rowfeed_strings;
use super::{handle, ptr};
use crate::cluster::{KMeans, KMeansSaveOptions};
use crate::cuda::Stream;
use crate::error::ensure;

/// What rowfeed_kmeans_save writes for each of the rows that were fitted. By default it writes the
/// labels, distances and ids that the result holds, if any.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct rowfeed_kmeans_save_options {
    /// Set by rowfeed_kmeans_save_options_init.
    pub struct_size: usize,
    /// The labels to save, integers [n], such as rowfeed_kmeans_predict gave, or NULL.
    pub labels: *const rowfeed_array,
    /// Their distances, float32 [n]. It is NULL exactly if labels is.
    pub distances: *const rowfeed_array,
    /// The id of each labelled row, integers [n], or NULL.
    pub ids: *const rowfeed_array,
    /// The same as strings, or NULL.
    pub string_ids: *const rowfeed_strings,
    /// 1 to save no labels, distances or ids; 0 by default.
    pub omit_labels: i64,
}

// SAFETY: numbers and nullable pointers, without padding.
unsafe impl Versioned for rowfeed_kmeans_save_options {}

impl Options for rowfeed_kmeans_save_options {
    const DEFAULT: Self = Self {
        struct_size: 0,
        labels: null(),
        distances: null(),
        ids: null(),
        string_ids: null(),
        omit_labels: 0,
    };
}

/// Fills in the defaults. `struct_size` is sizeof *options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_save_options_init(
    options: *mut rowfeed_kmeans_save_options,
    struct_size: usize,
) -> rowfeed_status {
    sized::init(options, struct_size)
}

/// Writes the centroids, the statistics and what `options` says to a file. `options` may be NULL.
///
/// The file appears whole and durable, or the old one stays. It holds no timings, so the same fit
/// always gives the same bytes. Not collective: each rank has the labels of its own rows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_save(
    kmeans: *const rowfeed_kmeans,
    path: *const c_char,
    options: *const rowfeed_kmeans_save_options,
) -> rowfeed_status {
    guard(|| {
        let kmeans = &handle::get(kmeans, "kmeans")?.kmeans;
        let options = sized::read(options)?;
        let omit = options.omit_labels;
        ensure!(
            matches!(omit, 0 | 1),
            InvalidArgument,
            "omit_labels is {omit}, but must be 0 or 1"
        );
        let labels = array::optional_on_host(options.labels, "labels")?;
        let distances = array::optional_on_host(options.distances, "distances")?;
        let ids = array::optional_on_host(options.ids, "ids")?;
        let options = KMeansSaveOptions {
            labels: labels.as_ref().map(|labels| labels.array().clone()),
            distances: distances.as_ref().map(|distances| distances.array().clone()),
            ids: ids.as_ref().map(|ids| ids.array().clone()),
            string_ids: options.string_ids.as_ref().map(|ids| ids.read()).transpose()?,
            omit_labels: omit == 1,
        };
        kmeans.save(ptr::path(path)?, &options)
    })
}

/// Reads what rowfeed_kmeans_save wrote. The result labels rows as the one that was saved did.
///
/// Of `options`, which may be NULL, it uses devices.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_load(
    path: *const c_char,
    options: *const rowfeed_kmeans_options,
    kmeans: *mut *mut rowfeed_kmeans,
) -> rowfeed_status {
    handle::new(kmeans, "kmeans", || {
        let options = sized::read(options)?;
        let devices = ptr::list(options.devices, options.device_count, "devices")?;
        Ok(rowfeed_kmeans::new(KMeans::load(ptr::path(path)?, devices)?, options, devices))
    })
}

/// Gives the bytes that rowfeed_kmeans_save writes with omit_labels, to send to another process.
///
/// It sets `size` to their number, and copies them to `bytes` if `capacity` is enough. With NULL
/// and 0 it only sets `size`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_serialize(
    kmeans: *const rowfeed_kmeans,
    bytes: *mut u8,
    capacity: usize,
    size: *mut usize,
) -> rowfeed_status {
    guard(|| {
        ptr::put_list(
            &handle::get(kmeans, "kmeans")?.kmeans.serialize()?,
            bytes,
            capacity,
            (size, "size"),
        )
    })
}

/// rowfeed_kmeans_load for the `size` bytes of such a file, or those of rowfeed_kmeans_serialize.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_deserialize(
    bytes: *const u8,
    size: usize,
    options: *const rowfeed_kmeans_options,
    kmeans: *mut *mut rowfeed_kmeans,
) -> rowfeed_status {
    handle::new(kmeans, "kmeans", || {
        let options = sized::read(options)?;
        let devices = ptr::list(options.devices, options.device_count, "devices")?;
        let made = KMeans::deserialize(ptr::list(bytes, size, "bytes")?, devices)?;
        Ok(rowfeed_kmeans::new(made, options, devices))
    })
}

/// Copies out the labels that a result holds: those of this rank's rows after a fit with
/// max_cluster_rows, or those that were saved. Any other result fails; use rowfeed_kmeans_predict.
///
/// `labels` is int64 [n] and `distances` float32 [n], where n is the info's labelled_rows. Either
/// may be NULL. `stream` is as for rowfeed_assigner_assign.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_get_labels(
    kmeans: *const rowfeed_kmeans,
    labels: *const rowfeed_array,
    distances: *const rowfeed_array,
    stream: *mut c_void,
) -> rowfeed_status {
    let stream = Stream::from_raw(stream);
    guard(|| {
        let kmeans = &handle::get(kmeans, "kmeans")?.kmeans;
        array::ensure_apart(&[(labels, "labels"), (distances, "distances")], &[])?;
        let labels = optional_output(labels, "labels")?;
        let distances = optional_output(distances, "distances")?;
        kmeans.get_labels(labels, distances, stream)
    })
}

/// Points `ids` at the id of each labelled row, for as long as the handle lives, if the result was
/// saved with integer ids. Otherwise it sets `ids` to NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_get_ids(
    kmeans: *const rowfeed_kmeans,
    ids: *mut *const i64,
) -> rowfeed_status {
    guard(|| {
        let held = handle::get(kmeans, "kmeans")?.kmeans.ids();
        ptr::put(ids, "ids", held.map_or(null(), <[i64]>::as_ptr))
    })
}

/// The same for string ids. Without them it sets `ids->starts` to NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_get_string_ids(
    kmeans: *const rowfeed_kmeans,
    ids: *mut rowfeed_strings,
) -> rowfeed_status {
    guard(|| {
        let held = handle::get(kmeans, "kmeans")?.kmeans.string_ids();
        ptr::put(ids, "ids", rowfeed_strings::of(held))
    })
}
