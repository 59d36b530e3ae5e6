//! The connection to one peer.
//!
//! It opens at the first call, and again after it has failed. A call goes out as requests of at
//! most [`MAX_IDS`] ids, one after another, whose replies are copied into one buffer.
//!
//! There are no heartbeats, which would take a slow rank for a dead one. A dead process resets
//! its connections, and anything else that stays silent runs into the caller's deadline.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper::http::{self, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpSocket;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;
use tokio_rustls::TlsConnector;
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service};
use tonic::metadata::AsciiMetadataValue;
use tonic::{Code, Status};

use super::protocol::proto::FetchRequest;
use super::protocol::proto::rows_client::RowsClient;
use super::protocol::{
    CHUNK_BYTES, CONNECTION_WINDOW, FRAME_BYTES, MAX_IDS, MAX_STREAMS, STREAM_WINDOW, TOKEN_KEY,
};
use super::stream::{ByteStream, GuardedTcp};
use super::tls;
use crate::error::{Error, Result, ensure, error};
use crate::host::scratch::Scratch;
use crate::host::sockets::{self, RegisteredSocket};
use crate::host::{descriptor, memory};
use crate::partitioned::call::FetchCall;
use crate::partitioned::credentials::Credentials;
use crate::simd::copy::{STREAM_BYTES, copy_past_cache};

/// A [`FetchCall`] that owns its ids and has room for its reply.
pub(super) struct OwnedCall {
    table: u32,
    ids: Vec<i64>,
    may_be_absent: bool,
    row_bytes: usize,
    /// The rows, and then if ids may be absent, a byte for each.
    rows: Scratch,
    start: Instant,
    timeout: Duration,
}

impl OwnedCall {
    pub(super) fn new(call: &FetchCall) -> Result<Self> {
        let mut ids = memory::zeroed(call.ids.len(), "ids")?;
        ids.copy_from_slice(call.ids);
        let bytes_per_id = call.row_bytes + usize::from(call.may_be_absent);
        Ok(Self {
            table: call.table as u32,
            ids,
            may_be_absent: call.may_be_absent,
            row_bytes: call.row_bytes,
            rows: Scratch::new(call.ids.len().saturating_mul(bytes_per_id))?,
            start: Instant::now(),
            timeout: call.timeout,
        })
    }

    fn time_left(&self) -> Duration {
        self.timeout.saturating_sub(self.start.elapsed())
    }
}

/// An open HTTP/2 connection, as tonic sends through it.
#[derive(Clone)]
pub(super) struct Channel {
    sender: SendRequest<Body>,
    /// A permit for each request that the server has yet to answer, cancelled or not. Otherwise a
    /// stalled server would wake up to any number of cancelled ones, and end the connection as it
    /// does under attack.
    unanswered: Arc<Semaphore>,
}

impl Service<http::Request<Body>> for Channel {
    type Response = http::Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<Self::Response, Self::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.sender.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(self.sender.send_request(request))
    }
}

pub(super) struct PeerClient {
    rank: usize,
    address: String,
    token: AsciiMetadataValue,
    tls: Option<TlsConnector>,
    channel: Mutex<Option<Channel>>,
}

impl PeerClient {
    pub(super) fn new(rank: usize, address: &str, credentials: &Credentials) -> Self {
        Self {
            rank,
            address: address.into(),
            token: credentials.token_text().parse().expect("digits are valid metadata"),
            tls: credentials.keys.as_ref().map(|keys| tls::connector(keys, rank)),
            channel: Mutex::new(None),
        }
    }

    pub(super) async fn fetch(&self, mut call: OwnedCall) -> Result<Scratch> {
        let outcome = tokio::time::timeout(call.time_left(), self.send(&mut call)).await;
        let error = match outcome {
            Ok(Ok(())) => return Ok(call.rows),
            Ok(Err(error)) => error,
            Err(_elapsed) => {
                // After a cut link, the old connection may wait minutes before it tries again.
                if let Ok(mut channel) = self.channel.try_lock() {
                    *channel = None;
                }
                error!(
                    Timeout,
                    "no full answer within {} s; the rank is stopped, slow or cut off",
                    call.timeout.as_secs_f64()
                )
            }
        };
        Err(error.about(format_args!("rank {} at {}", self.rank, self.address)))
    }

    /// Sends the call's requests, and fills its rows from their replies.
    async fn send(&self, call: &mut OwnedCall) -> Result<()> {
        let time_left = call.time_left();
        let row_bytes = call.row_bytes;
        let may_be_absent = call.may_be_absent;
        let (mut rest, mut rest_held) = call.rows.split_at_mut(call.ids.len() * row_bytes);
        let copy = match rest.len() >= STREAM_BYTES {
            true => copy_past_cache,
            false => |from: &[u8], to: &mut [u8]| to.copy_from_slice(from),
        };
        let origin = Uri::from_static("http://rowfeed");
        let channel = self.channel().await?;
        let unanswered = channel.unanswered.clone();
        let client = RowsClient::with_origin(channel, origin)
            .max_decoding_message_size(CHUNK_BYTES.max(row_bytes) + 16);
        for ids in call.ids.chunks(MAX_IDS) {
            let mut missing = rest.split_off_mut(..ids.len() * row_bytes).expect("it has room");
            let mut held = rest_held.split_off_mut(..ids.len()).unwrap_or_default();
            let permit = unanswered.clone().acquire_owned().await;
            let ids = memory::collect(ids.iter().copied(), "a request")?;
            let mut request =
                tonic::Request::new(FetchRequest { table: call.table, ids, may_be_absent });
            request.metadata_mut().insert(TOKEN_KEY, self.token.clone());
            let mut client = client.clone();
            // A task of its own, so that it outlives a cancel.
            let answer = tokio::spawn(async move {
                let _permit = permit;
                tokio::time::timeout(time_left, client.fetch(request)).await
            });
            let answer = answer.await.map_err(|_| error!(Cancelled, "the store was closed"))?;
            // The fetch's own deadline is no later than this one.
            let Ok(answer) = answer else { return std::future::pending().await };
            let mut replies = answer.map_err(error_of)?.into_inner();
            while let Some(reply) = replies.message().await.map_err(error_of)? {
                let unfilled = if missing.is_empty() { &mut held } else { &mut missing };
                let target = unfilled.split_off_mut(..reply.rows.len());
                let target = target.ok_or_else(|| error!(Peer, "its reply is too long"))?;
                copy(&reply.rows, target);
            }
            let lacking = missing.len() + held.len();
            ensure!(lacking == 0, Peer, "its reply lacks {lacking} bytes");
        }
        Ok(())
    }

    /// The open connection, or a new one.
    pub(super) async fn channel(&self) -> Result<Channel> {
        let mut cached = self.channel.lock().await;
        if let Some(channel) = cached.as_ref().filter(|channel| !channel.sender.is_closed()) {
            return Ok(channel.clone());
        }
        let stream = self.open_stream().await?;
        let (sender, connection) = Builder::new(TokioExecutor::new())
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_max_send_streams(MAX_STREAMS as usize)
            // The rest of a cancelled reply counts as such an error.
            .max_local_error_reset_streams(None)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(|cause| peer_lost(&cause))?;
        // Its failure reaches each request on it.
        tokio::spawn(connection);
        let unanswered = Arc::new(Semaphore::new(MAX_STREAMS as usize));
        Ok(cached.insert(Channel { sender, unanswered }).clone())
    }

    async fn open_stream(&self) -> Result<Box<dyn ByteStream>> {
        let tcp = connect(&self.address).await.map_err(|cause| peer_lost(&cause))?;
        let Some(tls) = &self.tls else { return Ok(Box::new(tcp)) };
        let name = "rowfeed".try_into().expect("it is a valid name");
        match tls.connect(name, tcp.buffered()).await {
            Ok(stream) => Ok(Box::new(stream)),
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => Err(error!(
                Peer,
                "what answers there does not have the rank's key; another job may have the address \
                 now ({cause})"
            )),
            Err(cause) => Err(peer_lost(&cause)),
        }
    }
}

async fn resolve(address: &str) -> io::Result<Vec<SocketAddr>> {
    if let Ok(numeric) = address.parse() {
        return Ok(vec![numeric]);
    }
    let name = address.to_owned();
    let look_up = move || descriptor::open(|| name.to_socket_addrs()).map(Vec::from_iter);
    tokio::task::spawn_blocking(look_up).await?
}

async fn connect(address: &str) -> io::Result<GuardedTcp> {
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    for address in resolve(address).await? {
        let (socket, registration) =
            sockets::open(if address.is_ipv4() { TcpSocket::new_v4 } else { TcpSocket::new_v6 })?;
        match socket.connect(address).await {
            Ok(stream) => {
                stream.set_nodelay(true)?;
                return Ok(GuardedTcp(RegisteredSocket::new(stream, registration)));
            }
            Err(cause) => failure = cause,
        }
    }
    Err(failure)
}

fn peer_lost(mut cause: &dyn std::error::Error) -> Error {
    while let Some(deeper) = cause.source() {
        cause = deeper;
    }
    error!(Peer, "the rank has died, has closed its store or cannot be reached ({cause})")
}

/// The error for a status of proto/rows.proto, or for a failure of the connection.
fn error_of(status: Status) -> Error {
    let message = status.message();
    match status.code() {
        Code::NotFound => error!(BadId, "{message}"),
        Code::Unauthenticated => error!(Peer, "{message}; another job may have the address now"),
        // HTTP/2's own failures can have this code too, but they have a source.
        Code::ResourceExhausted if std::error::Error::source(&status).is_none() => {
            error!(OutOfMemory, "{message}")
        }
        Code::InvalidArgument | Code::OutOfRange | Code::Aborted => error!(Peer, "{message}"),
        _ => match std::error::Error::source(&status) {
            Some(cause) => peer_lost(cause),
            None => peer_lost(&io::Error::other(message)),
        },
    }
}
