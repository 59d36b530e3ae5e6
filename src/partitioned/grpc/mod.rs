//! Fetches over gRPC: a store's threads, its server, and its connections to peers.
//!
//! tonic runs straight on hyper's HTTP/2, without its own transport, because we must open every
//! socket ourselves for a forked child to close it.

mod client;
mod runtime;
mod server;
mod stream;
mod tls;

#[allow(unreachable_pub, missing_docs, clippy::all)]
mod proto {
    include!("../../../proto/rows.rs");
}

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use self::client::Link;
use self::runtime::Runtime;
pub(super) use self::runtime::Task;
pub(super) use self::server::Listener;
pub(super) use self::tls::public_key;
use super::Partitioned;
use super::fetch::{Call, Delivery};
use crate::error::{Result, ensure};
use crate::host::fork::ProcessLocal;
use crate::host::interrupt;

const TOKEN_KEY: &str = "rowfeed-token";
/// The most ids in one request. A longer lookup takes several.
const MAX_IDS: usize = 1 << 17;
/// The rows in one message of a reply: they stay in cache from the gather to the socket.
const CHUNK_BYTES: usize = 128 << 10;
/// The largest HTTP/2 frame. With the default of 16 KiB, system calls cost more than the copying.
const FRAME_BYTES: u32 = 1 << 20;
/// Bytes that may be on their way on one stream, and on one connection. With more, the kernel's
/// buffers fall out of cache.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 2 * MAX_STREAMS * STREAM_WINDOW;
/// Requests in progress on one connection. A client queues the rest.
const MAX_STREAMS: u32 = 32;
/// How long a closing server waits for idle callers to take their last bytes and hang up.
const LINGER: Duration = Duration::from_secs(2);

/// Counts things in progress: each holds a clone.
#[derive(Clone, Default)]
struct Pending(Arc<()>);

impl Pending {
    fn any(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    fn wait(&self, patience: Duration) -> Result<()> {
        wait_while(patience, || self.any())
    }
}

fn wait_while(patience: Duration, mut busy: impl FnMut() -> bool) -> Result<()> {
    let start = Instant::now();
    while busy() && start.elapsed() < patience {
        std::thread::sleep(Duration::from_millis(1));
        interrupt::check()?;
    }
    Ok(())
}

struct Running {
    runtime: Runtime,
    /// By rank.
    links: HashMap<usize, Arc<Link>>,
    /// The server stops accepting, and asks its callers to hang up, when this is dropped.
    serving: watch::Sender<()>,
    /// This process's own requests.
    calls: Pending,
    server: Arc<server::Load>,
}

impl Running {
    fn start() -> Result<Self> {
        let runtime = Runtime::start()?;
        let (links, serving, calls, server) = Default::default();
        Ok(Self { runtime, links, serving, calls, server })
    }
}

#[derive(Default)]
struct State {
    running: Option<Running>,
    closed: bool,
}

/// Starts its threads when first needed, in each process anew.
pub(super) struct Network(ProcessLocal<Mutex<State>>);

impl Network {
    pub(super) fn new() -> Self {
        Self(ProcessLocal::new())
    }

    fn with<T>(&self, work: impl FnOnce(&mut Running) -> Result<T>) -> Result<T> {
        let mut state = self.0.lock();
        ensure!(!state.closed, InvalidArgument, "the partitioned store is closed");
        match &mut state.running {
            Some(running) => work(running),
            none => work(none.insert(Running::start()?)),
        }
    }

    pub(super) fn serve(&self, listener: Listener, parts: &Partitioned) -> Result<()> {
        self.with(|running| {
            let _entered = running.runtime.handle()?.enter();
            listener.serve(parts, running.server.clone(), running.serving.subscribe())
        })
    }

    pub(super) fn call(&self, call: &Call, delivery: Delivery) -> Result<Task> {
        let request = client::Request::new(call)?;
        self.with(|running| {
            let link = running
                .links
                .entry(call.rank)
                .or_insert_with(|| Arc::new(Link::new(call.rank, call.address, call.credentials)));
            let link = link.clone();
            let pending = running.calls.clone();
            running.runtime.spawn(async move {
                delivery.deliver(link.fetch(request).await);
                drop(pending);
            })
        })
    }

    pub(super) fn close(&self, patience: Duration) -> Result<()> {
        let closed = State { running: None, closed: true };
        let State { running, .. } = std::mem::replace(&mut *self.0.lock(), closed);
        let Some(running) = running else { return Ok(()) };
        if running.runtime.handle().is_err() {
            // Dropping any part of it would wake the runtime.
            std::mem::forget(running);
            return Ok(());
        }
        let Running { runtime, links, serving, calls, server } = running;
        drop(links);
        let start = Instant::now();
        let left = || patience.saturating_sub(start.elapsed());
        let drained = (server.await_lull(patience / 2))
            .map(|()| drop(serving))
            .and_then(|()| calls.wait(left()))
            .and_then(|()| server.replies.wait(left()))
            .and_then(|()| server.connections.wait(left().min(LINGER)));
        drop(runtime);
        drained
    }
}

#[cfg(test)]
mod tests;
