//! Answers the fetches of other ranks and their workers.
//!
//! Each connection is a task. It checks the caller's key in the TLS handshake, and the job's token
//! on every request. A request's ids are all looked up first, so that a bad one fails it before
//! any row is sent. The rows are then read from the table a chunk at a time.

use std::future::poll_fn;
use std::hint::black_box;
use std::net::{SocketAddr, ToSocketAddrs};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{fs, io};

use hyper::server::conn::http2::Builder;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tonic::codegen::InterceptedService;
use tonic::codegen::tokio_stream::{self, Stream};
use tonic::{Request, Response, Status};

use super::protocol::proto::rows_server::{Rows, RowsServer};
use super::protocol::proto::{FetchReply, FetchRequest};
use super::protocol::{CHUNK_BYTES, FRAME_BYTES, MAX_IDS, MAX_STREAMS, TOKEN_KEY};
use super::stream::{ByteStream, GuardedTcp};
use super::tls;
use super::wait_group::{WaitGroup, wait_while};
use crate::error::{Error, ErrorKind, Result, error};
use crate::host::sockets::{self, RegisteredSocket, SocketRegistration};
use crate::host::{descriptor, memory, parallel};
use crate::partitioned::catalog::Catalog;
use crate::partitioned::credentials::Credentials;
use crate::table::ABSENT;

/// Protobuf lets a caller send ids unpacked, each with a byte before it.
const MAX_REQUEST_BYTES: usize = MAX_IDS * (1 + size_of::<i64>()) + 16;
/// Messages whose rows are read from the disk at once. More would hold up the thread's other calls.
const BROUGHT_CHUNKS: usize = 64;
/// Later callers wait in the listener's backlog.
const MAX_CONNECTIONS: usize = 16384;
/// A connection that takes longer to show its key, or then its token, is dropped.
const AUTHENTICATION_TIMEOUT: Duration = Duration::from_secs(30);
/// After this much silence a closing server takes its callers to have finished.
const IDLE: Duration = Duration::from_millis(500);
/// After this much silence the kernel checks that a caller's host is still there.
const KEEPALIVE: Duration = Duration::from_secs(120);

/// What a closing server waits for. The server holds no clone of either count.
#[derive(Default)]
pub(super) struct ServerActivity {
    pub(super) replies: WaitGroup,
    pub(super) connections: WaitGroup,
    requests: AtomicUsize,
}

impl ServerActivity {
    /// Waits until the callers have hung up or gone quiet. A fetch in progress may have requests
    /// still to send, which a server that has begun to stop would refuse.
    pub(super) fn wait_until_idle(&self, timeout: Duration) -> Result<()> {
        let mut seen = 0;
        let mut idle_since = Instant::now();
        wait_while(timeout, || {
            let requests = self.requests.load(Ordering::Relaxed);
            if requests != seen || self.replies.is_busy() {
                seen = requests;
                idle_since = Instant::now();
            }
            self.connections.is_busy() && idle_since.elapsed() < IDLE
        })
    }
}

/// A bound socket on which callers queue until [`Self::serve`].
pub(in crate::partitioned) struct FetchListener {
    socket: Socket,
    registration: SocketRegistration,
}

impl FetchListener {
    pub(in crate::partitioned) fn bind(address: &str) -> Result<Self> {
        let resolved = descriptor::open(|| address.to_socket_addrs()).map_err(|cause| {
            error!(
                InvalidArgument,
                "listen is {address:?}, but must be a host and a port, like \"10.0.0.5:0\" ({cause})"
            )
        })?;
        let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
        for candidate in resolved {
            outcome = outcome.or_else(|_| Self::bind_to(candidate));
        }
        outcome.map_err(|cause| Error::io(format_args!("cannot listen on {address}"), cause))
    }

    fn bind_to(address: SocketAddr) -> io::Result<Self> {
        let domain = Domain::for_address(address);
        let (socket, registration) =
            sockets::open(|| Socket::new(domain, Type::STREAM.nonblocking(), None))?;
        let listener = Self { socket, registration };
        listener.socket.set_reuse_address(true)?;
        listener.socket.bind(&address.into())?;
        listener.socket.listen(4096)?;
        Ok(listener)
    }

    /// The address to give to callers, and whether it is a loopback one.
    pub(in crate::partitioned) fn address(&self) -> Result<(String, bool)> {
        let describe = || {
            let bound = self.socket.local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported)?;
            if bound.ip().is_unspecified() {
                let host = descriptor::open(|| fs::read_to_string("/proc/sys/kernel/hostname"))?;
                return Ok((format!("{}:{}", host.trim(), bound.port()), false));
            }
            Ok((bound.to_string(), bound.ip().is_loopback()))
        };
        describe().map_err(|cause| Error::io("cannot tell the server's address", cause))
    }

    /// Serves on the current runtime until the sender of `open` is dropped.
    pub(super) fn serve(
        self,
        catalog: Arc<Catalog>,
        credentials: &Credentials,
        activity: Arc<ServerActivity>,
        mut open: watch::Receiver<()>,
    ) -> Result<()> {
        let Self { socket, registration } = self;
        let listener = TcpListener::from_std(socket.into())
            .map_err(|cause| Error::io("cannot start the server", cause))?;
        let listener = RegisteredSocket::new(listener, registration);
        let server = Arc::new(FetchServer {
            catalog,
            token: credentials.token_text(),
            tls: credentials.keys.as_ref().map(tls::acceptor),
            activity,
        });
        let accepting = accept_all(listener, server, open.clone());
        tokio::spawn(async move {
            tokio::select! { () = accepting => {}, _ = open.changed() => {} }
        });
        Ok(())
    }
}

async fn accept_all(
    listener: RegisteredSocket<TcpListener>,
    server: Arc<FetchServer>,
    open: watch::Receiver<()>,
) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok(tcp) = accept(&listener).await else {
            // Most likely the process is out of descriptors, for now.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        let in_progress = server.activity.connections.clone();
        let connection = serve_connection(server.clone(), tcp, open.clone());
        tokio::spawn(async move {
            connection.await;
            drop(in_progress);
            drop(permit);
        });
    }
}

async fn accept(listener: &RegisteredSocket<TcpListener>) -> io::Result<GuardedTcp> {
    let (stream, registration) = poll_fn(|context| {
        let accepted = sockets::open(|| match listener.get()?.poll_accept(context) {
            Poll::Ready(accepted) => accepted.map(|(stream, _)| stream),
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        });
        match accepted {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
            ready => Poll::Ready(ready),
        }
    })
    .await?;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    Ok(GuardedTcp(RegisteredSocket::new(stream, registration)))
}

/// Serves one connection. How it ends concerns only the caller.
async fn serve_connection(
    server: Arc<FetchServer>,
    tcp: GuardedTcp,
    mut open: watch::Receiver<()>,
) {
    let stream: Box<dyn ByteStream> = match &server.tls {
        None => Box::new(tcp),
        Some(tls) => tokio::select! {
            handshake = timeout(AUTHENTICATION_TIMEOUT, tls.accept(tcp.buffered())) => match handshake {
                Ok(Ok(stream)) => Box::new(stream),
                _ => return,
            },
            _ = open.changed() => return,
        },
    };
    let authenticated = Arc::new(AtomicBool::new(false));
    let rows = RowsServer::from_arc(server.clone()).max_decoding_message_size(MAX_REQUEST_BYTES);
    let accepted = authenticated.clone();
    // This runs on the headers, before any of the request is decoded.
    let guarded = InterceptedService::new(rows, move |request: Request<()>| {
        let token = request.metadata().get(TOKEN_KEY).map_or(&[][..], |token| token.as_bytes());
        if !same_in_constant_time(token, server.token.as_bytes()) {
            return Err(Status::unauthenticated("the caller does not have this job's token"));
        }
        accepted.store(true, Ordering::Relaxed);
        Ok(request)
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.max_concurrent_streams(MAX_STREAMS).max_frame_size(FRAME_BYTES).auto_date_header(false);
    builder.max_send_buf_size(CHUNK_BYTES);
    // Callers cancel in bursts, and the limit on streams bounds what that costs.
    builder.max_pending_accept_reset_streams(4096);
    let connection =
        builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(guarded));
    let mut connection = pin!(connection);
    let unauthenticated_too_long = async {
        sleep(AUTHENTICATION_TIMEOUT).await;
        if authenticated.load(Ordering::Relaxed) {
            std::future::pending::<()>().await;
        }
    };
    tokio::select! {
        biased;
        _ = &mut connection => {}
        () = unauthenticated_too_long => {}
        _ = open.changed() => {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}

/// The length is no secret.
fn same_in_constant_time(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && a.iter().zip(b).fold(0, |any, (a, b)| black_box(any | (a ^ b))) == 0
}

struct FetchServer {
    catalog: Arc<Catalog>,
    token: String,
    tls: Option<TlsAcceptor>,
    activity: Arc<ServerActivity>,
}

/// The codes are those of proto/rows.proto.
fn status(error: Error) -> Status {
    match error.kind {
        ErrorKind::BadId => Status::not_found(error.message),
        ErrorKind::OutOfMemory => Status::resource_exhausted(error.message),
        _ => Status::aborted(error.message),
    }
}

#[tonic::async_trait]
impl Rows for FetchServer {
    type FetchStream = Pin<Box<dyn Stream<Item = tonic::Result<FetchReply>> + Send>>;

    async fn fetch(
        &self,
        request: Request<FetchRequest>,
    ) -> tonic::Result<Response<Self::FetchStream>> {
        let FetchRequest { table: position, ids, may_be_absent } = request.into_inner();
        self.activity.requests.fetch_add(1, Ordering::Relaxed);
        if ids.len() > MAX_IDS {
            let message = format!("the request has {} ids, but the limit is {MAX_IDS}", ids.len());
            return Err(Status::out_of_range(message));
        }
        let table = self.catalog.tables.get(position as usize);
        let table =
            table.ok_or_else(|| Status::invalid_argument(format!("no table {position}")))?;
        let rows = table.rows_for_peer(&ids, may_be_absent).map_err(status)?;
        self.catalog.counters.served.add(rows.len());
        let row_bytes = table.stored_row_bytes();
        let store = table.store.clone();
        let in_progress = self.activity.replies.clone();
        // Each message is read when the connection has room for it.
        let chunk_rows = (CHUNK_BYTES / row_bytes.max(1)).max(1);
        let held = may_be_absent.then(|| {
            let held = Vec::from_iter(rows.iter().map(|&row| u8::from(row != ABSENT)));
            Ok(FetchReply { rows: held.into() })
        });
        let mut brought = 0;
        let replies = parallel::ranges(rows.len(), chunk_rows).map(move |chunk| {
            let _held_by_the_stream = &in_progress;
            if chunk.end > brought {
                brought = rows.len().min(chunk.start + BROUGHT_CHUNKS * chunk_rows);
                store.bring_now(&rows[chunk.start..brought]).map_err(status)?;
            }
            let mut out = memory::zeroed(chunk.len() * row_bytes, "a reply").map_err(status)?;
            store.read_found(&rows[chunk], &mut out).map_err(status)?;
            Ok(FetchReply { rows: out.into() })
        });
        Ok(Response::new(Box::pin(tokio_stream::iter(replies.chain(held)))))
    }
}
