//! One `_retain` for each kind of handle that has a `_free`.

use super::assigner::rowfeed_assigner;
use super::batch::rowfeed_batch;
use super::book::rowfeed_book;
use super::buffer::rowfeed_buffer;
use super::builder::rowfeed_tensor_builder;
use super::comm::rowfeed_comm;
use super::fetch::rowfeed_fetch;
use super::fetch_queue::rowfeed_fetch_queue;
use super::gpu::rowfeed_event;
use super::graph::rowfeed_graph;
use super::graph_sample::rowfeed_graph_sample;
use super::handle;
use super::index::rowfeed_index;
use super::index_builder::rowfeed_index_builder;
use super::kmeans::rowfeed_kmeans;
use super::loader::rowfeed_loader;
use super::partitioned::rowfeed_partitioned;
use super::sampler::{rowfeed_group_sampler, rowfeed_sampler};
use super::sequence_sampler::rowfeed_sequence_sampler;
use super::status::rowfeed_status;
use super::store::rowfeed_store;
use super::tensor::rowfeed_tensor;
use super::writer::rowfeed_table_writer;

/// Adds a reference to the handle, which then needs one more _free. Any thread may call it.
///
/// The pointer stays the same, and nothing is copied. What a _free is said to do happens at the
/// last one. Memory and callbacks that the object was only lent must last until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_retain(tensor: *const rowfeed_tensor) -> rowfeed_status {
    handle::retain(tensor, "tensor")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_tensor_builder_retain(
    builder: *const rowfeed_tensor_builder,
) -> rowfeed_status {
    handle::retain(builder, "builder")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_buffer_retain(buffer: *const rowfeed_buffer) -> rowfeed_status {
    handle::retain(buffer, "buffer")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_store_retain(store: *const rowfeed_store) -> rowfeed_status {
    handle::retain(store, "store")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_table_writer_retain(
    writer: *const rowfeed_table_writer,
) -> rowfeed_status {
    handle::retain(writer, "writer")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_event_retain(event: *const rowfeed_event) -> rowfeed_status {
    handle::retain(event, "event")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_comm_retain(comm: *const rowfeed_comm) -> rowfeed_status {
    handle::retain(comm, "comm")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_book_retain(book: *const rowfeed_book) -> rowfeed_status {
    handle::retain(book, "book")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_partitioned_retain(
    parts: *const rowfeed_partitioned,
) -> rowfeed_status {
    handle::retain(parts, "parts")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_fetch_retain(fetch: *const rowfeed_fetch) -> rowfeed_status {
    handle::retain(fetch, "fetch")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_fetch_queue_retain(
    queue: *const rowfeed_fetch_queue,
) -> rowfeed_status {
    handle::retain(queue, "queue")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_assigner_retain(
    assigner: *const rowfeed_assigner,
) -> rowfeed_status {
    handle::retain(assigner, "assigner")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_kmeans_retain(kmeans: *const rowfeed_kmeans) -> rowfeed_status {
    handle::retain(kmeans, "kmeans")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_retain(index: *const rowfeed_index) -> rowfeed_status {
    handle::retain(index, "index")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_index_builder_retain(
    builder: *const rowfeed_index_builder,
) -> rowfeed_status {
    handle::retain(builder, "builder")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sampler_retain(sampler: *const rowfeed_sampler) -> rowfeed_status {
    handle::retain(sampler, "sampler")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_group_sampler_retain(
    sampler: *const rowfeed_group_sampler,
) -> rowfeed_status {
    handle::retain(sampler, "sampler")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_sequence_sampler_retain(
    sampler: *const rowfeed_sequence_sampler,
) -> rowfeed_status {
    handle::retain(sampler, "sampler")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_loader_retain(loader: *const rowfeed_loader) -> rowfeed_status {
    handle::retain(loader, "loader")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_batch_retain(batch: *const rowfeed_batch) -> rowfeed_status {
    handle::retain(batch, "batch")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_retain(graph: *const rowfeed_graph) -> rowfeed_status {
    handle::retain(graph, "graph")
}

/// As rowfeed_tensor_retain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowfeed_graph_sample_retain(
    sample: *const rowfeed_graph_sample,
) -> rowfeed_status {
    handle::retain(sample, "sample")
}
