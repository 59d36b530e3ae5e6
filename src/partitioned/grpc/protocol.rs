//! What the client and the server agree on: the messages of `proto/rows.proto`, and the limits of
//! a request, a reply and a connection.

#[allow(unreachable_pub, missing_docs, clippy::all)]
pub(super) mod proto {
    include!("../../../proto/rows.rs");
}

/// The metadata in which every request carries the job's token.
pub(super) const TOKEN_KEY: &str = "rowfeed-token";
/// The most ids in one request. A longer lookup takes several.
pub(super) const MAX_IDS: usize = 1 << 17;
/// The rows in one message of a reply: they stay in cache from the gather to the socket.
pub(super) const CHUNK_BYTES: usize = 128 << 10;
/// The largest HTTP/2 frame. With the default of 16 KiB, system calls cost more than the copying.
pub(super) const FRAME_BYTES: u32 = 1 << 20;
/// Bytes that may be on their way on one stream, and on one connection. With more, the kernel's
/// buffers fall out of cache.
pub(super) const STREAM_WINDOW: u32 = 1 << 20;
pub(super) const CONNECTION_WINDOW: u32 = 2 * MAX_STREAMS * STREAM_WINDOW;
/// Requests in progress on one connection. A client queues the rest.
pub(super) const MAX_STREAMS: u32 = 32;
