//! What a fetch asks of one peer. It is the same whether or not the build has gRPC.

use std::time::Duration;

use super::credentials::Credentials;

#[cfg_attr(not(feature = "grpc"), expect(dead_code))]
pub(super) struct FetchCall<'a> {
    pub(super) rank: usize,
    pub(super) address: &'a str,
    pub(super) credentials: &'a Credentials,
    /// The table's position in the catalog.
    pub(super) table: usize,
    /// Of a row as it is stored.
    pub(super) row_bytes: usize,
    pub(super) ids: &'a [i64],
    /// Whether the reply ends with a byte for each id, which says if it is held.
    pub(super) may_be_absent: bool,
    pub(super) timeout: Duration,
}
