//! Fetches over gRPC: a store's threads, its server, and its connections to peers.
//!
//! tonic runs straight on hyper's HTTP/2, without its own transport, because we must open every
//! socket ourselves for a forked child to close it.
//!
//! `protocol` has the messages and limits. `stream` and `tls` carry the bytes of a connection, whose
//! two ends are `client` and `server`. `runtime` has the threads that run both, and `wait_group`
//! counts what they have in progress. This file starts and stops it all.

mod client;
mod protocol;
mod runtime;
mod server;
mod stream;
mod tls;
mod wait_group;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use self::client::{OwnedCall, PeerClient};
pub(super) use self::runtime::CallHandle;
use self::runtime::NetworkRuntime;
pub(super) use self::server::FetchListener;
use self::server::ServerActivity;
pub(super) use self::tls::public_key;
use self::wait_group::WaitGroup;
use super::call::FetchCall;
use super::catalog::Catalog;
use super::credentials::Credentials;
use crate::error::{Result, ensure};
use crate::host::fork::ProcessLocal;
use crate::host::scratch::Scratch;

/// How long a closing server waits for idle callers to take their last bytes and hang up.
const LINGER: Duration = Duration::from_secs(2);

/// What a process has once it fetches or serves.
struct Transport {
    runtime: NetworkRuntime,
    /// By rank.
    clients: HashMap<usize, Arc<PeerClient>>,
    /// The server stops accepting, and asks its callers to hang up, when this is dropped.
    serving: watch::Sender<()>,
    /// This process's own calls.
    calls: WaitGroup,
    server: Arc<ServerActivity>,
}

impl Transport {
    fn start() -> Result<Self> {
        Ok(Self {
            runtime: NetworkRuntime::start()?,
            clients: HashMap::new(),
            serving: watch::Sender::default(),
            calls: WaitGroup::default(),
            server: Arc::default(),
        })
    }

    /// Lets what is in progress end for at most `timeout`, and then stops the threads.
    fn stop(self, timeout: Duration) -> Result<()> {
        if self.runtime.handle().is_err() {
            // Dropping any part of it would wake the runtime.
            std::mem::forget(self);
            return Ok(());
        }
        // The runtime is dropped last, also after an interrupt.
        let Self { runtime: _runtime, clients, serving, calls, server } = self;
        drop(clients);
        let start = Instant::now();
        let time_left = || timeout.saturating_sub(start.elapsed());
        server.wait_until_idle(timeout / 2)?;
        drop(serving);
        calls.wait(time_left())?;
        server.replies.wait(time_left())?;
        server.connections.wait(time_left().min(LINGER))
    }
}

#[derive(Default)]
struct NetworkState {
    transport: Option<Transport>,
    closed: bool,
}

/// Starts its threads when first needed, in each process anew.
pub(super) struct Network(ProcessLocal<Mutex<NetworkState>>);

impl Network {
    pub(super) fn new() -> Self {
        Self(ProcessLocal::new())
    }

    fn with_transport<T>(&self, work: impl FnOnce(&mut Transport) -> Result<T>) -> Result<T> {
        let mut state = self.0.lock();
        ensure!(!state.closed, InvalidArgument, "the partitioned store is closed");
        match &mut state.transport {
            Some(transport) => work(transport),
            none => work(none.insert(Transport::start()?)),
        }
    }

    /// Answers the callers of `listener` until the close.
    pub(super) fn serve(
        &self,
        listener: FetchListener,
        catalog: &Arc<Catalog>,
        credentials: &Credentials,
    ) -> Result<()> {
        self.with_transport(|transport| {
            let _entered = transport.runtime.handle()?.enter();
            let activity = transport.server.clone();
            listener.serve(catalog.clone(), credentials, activity, transport.serving.subscribe())
        })
    }

    /// Starts a call. A background thread gives its outcome to `on_reply`, or drops that unused if
    /// the call is aborted or the network closes.
    pub(super) fn call(
        &self,
        call: &FetchCall,
        on_reply: impl FnOnce(Result<Scratch>) + Send + 'static,
    ) -> Result<CallHandle> {
        let owned = OwnedCall::new(call)?;
        self.with_transport(|transport| {
            let new_client =
                || Arc::new(PeerClient::new(call.rank, call.address, call.credentials));
            let client = transport.clients.entry(call.rank).or_insert_with(new_client).clone();
            let in_progress = transport.calls.clone();
            transport.runtime.spawn(async move {
                on_reply(client.fetch(owned).await);
                drop(in_progress);
            })
        })
    }

    pub(super) fn close(&self, timeout: Duration) -> Result<()> {
        let closed = NetworkState { transport: None, closed: true };
        let before = std::mem::replace(&mut *self.0.lock(), closed);
        match before.transport {
            Some(transport) => transport.stop(timeout),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests;
