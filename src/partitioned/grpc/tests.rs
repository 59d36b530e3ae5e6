//! The server's guards, seen from a plain gRPC client.

use std::sync::Arc;
use std::time::Duration;

use hyper::http::Uri;
use prost::Message;
use tokio::runtime::Builder;
use tonic::{Code, Streaming};

use super::client::PeerClient;
use super::protocol::proto::rows_client::RowsClient;
use super::protocol::proto::{FetchReply, FetchRequest};
use super::protocol::{CHUNK_BYTES, MAX_IDS, MAX_STREAMS, STREAM_WINDOW, TOKEN_KEY};
use crate::comm::{Alone, Communicator};
use crate::error::error;
use crate::partitioned::tests::{NETWORK, rows_of, table};
use crate::partitioned::{Partitioned, PartitionedOptions};

const WIDTH: usize = 4096;

struct Caller {
    client: PeerClient,
    token: String,
    parts: Partitioned,
}

impl Caller {
    fn new() -> Self {
        let options = PartitionedOptions { listen: Some("127.0.0.1:0"), ..NETWORK };
        let arguments = (vec![table("x", WIDTH, &[0, 1], &[0, 0])], options);
        let comm: Arc<dyn Communicator> = Arc::new(Alone);
        let parts = Partitioned::new_or_decline(&comm, Ok(arguments)).unwrap();
        let client = PeerClient::new(0, parts.info().address.as_ref().unwrap(), &parts.credentials);
        Self { client, token: parts.credentials.token_text(), parts }
    }

    async fn call(
        &self,
        token: Option<&str>,
        table: u32,
        ids: usize,
    ) -> tonic::Result<Streaming<FetchReply>> {
        self.send(token, FetchRequest { table, ids: vec![1; ids], may_be_absent: false }).await
    }

    async fn send(
        &self,
        token: Option<&str>,
        request: FetchRequest,
    ) -> tonic::Result<Streaming<FetchReply>> {
        let mut request = tonic::Request::new(request);
        if let Some(token) = token {
            request.metadata_mut().insert(TOKEN_KEY, token.parse().unwrap());
        }
        let channel = self.client.channel().await.unwrap();
        let origin = Uri::from_static("http://x");
        Ok(RowsClient::with_origin(channel, origin).fetch(request).await?.into_inner())
    }

    fn served(&self) -> usize {
        self.parts.catalog.counters.served.get() as usize
    }
}

fn with_caller(test: impl AsyncFnOnce(&Caller)) {
    let caller = Caller::new();
    Builder::new_current_thread().enable_all().build().unwrap().block_on(test(&caller));
}

#[test]
fn only_the_token_of_this_job_opens_the_server() {
    let other = Caller::new().token;
    with_caller(async |caller| {
        let token = caller.token.as_str();
        for wrong in [None, Some(""), Some(&token[..31]), Some(&format!("{token}0")), Some(&other)]
        {
            let status = caller.call(wrong, 0, 1).await.unwrap_err();
            assert_eq!(status.code(), Code::Unauthenticated);
            assert!(!format!("{status:?}").contains(token));
        }
        assert_eq!(caller.served(), 0);
        let reply = caller.call(Some(token), 0, 1).await.unwrap().message().await.unwrap();
        assert_eq!(reply.unwrap().rows[..2], [1, 42]);
    });
}

#[test]
fn the_server_of_another_job_is_not_sent_the_token() {
    let other = Caller::new();
    with_caller(async |caller| {
        let client = PeerClient::new(
            0,
            other.parts.info().address.as_ref().unwrap(),
            &caller.parts.credentials,
        );
        let refusal = client.channel().await.err().unwrap();
        assert!(refusal.message.contains("does not have the rank's key"), "{refusal}");
    });
}

#[test]
fn a_request_that_is_too_long_or_names_no_table_is_refused() {
    with_caller(async |caller| {
        let token = Some(caller.token.as_str());
        for too_many in [MAX_IDS + 1, 2 * MAX_IDS] {
            assert_eq!(caller.call(token, 0, too_many).await.unwrap_err().code(), Code::OutOfRange);
        }
        let absent = caller
            .send(token, FetchRequest { table: 0, ids: vec![0, 2], may_be_absent: false })
            .await;
        assert_eq!(absent.unwrap_err().code(), Code::NotFound);
        assert_eq!(caller.call(token, 1, 1).await.unwrap_err().code(), Code::InvalidArgument);
        let first = caller.call(token, 0, MAX_IDS).await.unwrap().message().await.unwrap();
        assert_eq!(first.unwrap().rows.len(), CHUNK_BYTES);
    });
}

#[test]
fn a_connection_has_only_so_many_requests_in_progress() {
    with_caller(async |caller| {
        // No such reply fits the stream's window, so it stays in progress until it is dropped.
        let ids = 2 * STREAM_WINDOW as usize / WIDTH;
        let mut unread = Vec::new();
        for _ in 0..MAX_STREAMS {
            unread.push(caller.call(Some(&caller.token), 0, ids).await.unwrap());
        }
        let mut queued = std::pin::pin!(caller.call(Some(&caller.token), 0, ids));
        assert!(tokio::time::timeout(Duration::from_millis(200), &mut queued).await.is_err());
        assert_eq!(caller.served(), MAX_STREAMS as usize * ids);
        unread.pop();
        queued.await.unwrap();
    });
}

#[test]
fn fuzz_fetch_requests() {
    let caller = Caller::new();
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let seeds = [vec![], vec![1], vec![0, 1, 1, 0]].map(|ids| FetchRequest {
        table: 0,
        ids,
        may_be_absent: false,
    });
    crate::fuzz::run(&seeds.map(|request| request.encode_to_vec()), |input| {
        let request = FetchRequest::decode(input).map_err(|cause| error!(BadFormat, "{cause}"))?;
        let held = request.table == 0 && request.ids.iter().all(|id| (0..2).contains(id));
        let expected = held.then(|| rows_of(&request.ids, WIDTH));
        let rows = runtime.block_on(async {
            let mut replies = caller.send(Some(&caller.token), request).await?;
            let mut rows = Vec::new();
            while let Some(reply) = replies.message().await? {
                rows.extend(reply.rows);
            }
            Ok(rows)
        });
        assert!(rows.as_ref().ok() == expected.as_ref());
        rows.map(drop).map_err(|status: tonic::Status| match status.code() {
            Code::NotFound | Code::InvalidArgument => error!(BadId, "{status}"),
            _ => error!(Internal, "{status}"),
        })
    });
}
