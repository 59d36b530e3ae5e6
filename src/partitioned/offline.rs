//! What stands in for gRPC in a build without it: there is no server, and no peer can be called.

use std::sync::Arc;
use std::time::Duration;

use super::call::FetchCall;
use super::catalog::Catalog;
use super::credentials::{Credentials, PrivateKey, PublicKey};
use crate::error::{Error, Result, error};
use crate::host::scratch::Scratch;

fn unavailable(what: &str) -> Error {
    error!(InvalidArgument, "cannot {what}: this rowfeed was built without its grpc feature")
}

pub(super) fn public_key(_: &PrivateKey) -> PublicKey {
    PublicKey::new()
}

pub(super) enum FetchListener {}

impl FetchListener {
    pub(super) fn bind(address: &str) -> Result<Self> {
        Err(unavailable(&format!("listen on {address:?}")))
    }

    pub(super) fn address(&self) -> Result<(String, bool)> {
        match *self {}
    }
}

pub(super) enum CallHandle {}

impl CallHandle {
    pub(super) fn ensure_running(&self) -> Result<()> {
        match *self {}
    }

    pub(super) fn abort(&self) {
        match *self {}
    }
}

pub(super) struct Network;

impl Network {
    pub(super) fn new() -> Self {
        Self
    }

    pub(super) fn serve(
        &self,
        listener: FetchListener,
        _: &Arc<Catalog>,
        _: &Credentials,
    ) -> Result<()> {
        match listener {}
    }

    pub(super) fn call(
        &self,
        call: &FetchCall,
        _: impl FnOnce(Result<Scratch>),
    ) -> Result<CallHandle> {
        Err(unavailable(&format!("fetch from rank {}", call.rank)))
    }

    pub(super) fn close(&self, _: Duration) -> Result<()> {
        Ok(())
    }
}
