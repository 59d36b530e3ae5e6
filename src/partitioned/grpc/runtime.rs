//! The threads that run a store's server and connections, as guests in the program's process.
//!
//! They are a tokio runtime that takes none of the program's signals, and that is never touched
//! again once the program has closed its descriptors.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::runtime::{Builder, Handle};
use tokio::task::AbortHandle;

use crate::error::{Error, Result, error};
use crate::host::sockets::{self, RegisteredSocket};
use crate::host::{self, parallel, thread};

const MAX_THREADS: usize = 8;

/// tokio has descriptors that we cannot see. This one is opened after them, so `closefrom` takes it
/// whenever it takes any of those. From then on tokio must not be called: it would write to numbers
/// that the program may have reused.
#[derive(Clone)]
struct Sentinel(Arc<RegisteredSocket<Socket>>);

impl Sentinel {
    fn open() -> io::Result<Self> {
        let (socket, registration) =
            sockets::open(|| Socket::new(Domain::UNIX, Type::DGRAM, None))?;
        Ok(Self(Arc::new(RegisteredSocket::new(socket, registration))))
    }

    fn check(&self) -> Result<()> {
        self.0.get().map(drop).map_err(|cause| error!(Io, "cannot fetch: {cause}"))
    }
}

pub(super) struct NetworkRuntime {
    /// `None` only during the drop.
    tokio: Option<tokio::runtime::Runtime>,
    sentinel: Sentinel,
}

impl NetworkRuntime {
    pub(super) fn start() -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(parallel::threads()?.min(MAX_THREADS)).enable_all();
        builder.thread_name("rowfeed-net").on_thread_start(thread::on_start);
        // Only these threads write to sockets, so the SIGPIPE of a peer that has gone stays blocked.
        let started = host::start_library(|| builder.build())
            .and_then(|tokio| Ok(Self { tokio: Some(tokio), sentinel: Sentinel::open()? }));
        started.map_err(|cause| Error::io("cannot start fetching", cause))
    }

    /// Fails if the program has closed the runtime's descriptors.
    pub(super) fn handle(&self) -> Result<&Handle> {
        self.sentinel.check()?;
        Ok(self.tokio.as_ref().expect("the runtime is there until the drop").handle())
    }

    pub(super) fn spawn(
        &self,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Result<CallHandle> {
        let task = self.handle()?.spawn(work).abort_handle();
        Ok(CallHandle { task, sentinel: self.sentinel.clone() })
    }
}

impl Drop for NetworkRuntime {
    fn drop(&mut self) {
        match self.tokio.take() {
            // Only a name lookup, which holds nothing of ours, can outlast this.
            Some(tokio) if self.sentinel.check().is_ok() => {
                tokio.shutdown_timeout(Duration::from_secs(5));
            }
            lost => std::mem::forget(lost),
        }
    }
}

/// One call in progress.
pub(in crate::partitioned) struct CallHandle {
    task: AbortHandle,
    sentinel: Sentinel,
}

impl CallHandle {
    /// Fails if the call can never end.
    pub(in crate::partitioned) fn ensure_running(&self) -> Result<()> {
        self.sentinel.check()
    }

    pub(in crate::partitioned) fn abort(&self) {
        if !self.task.is_finished() && self.ensure_running().is_ok() {
            self.task.abort();
        }
    }
}
