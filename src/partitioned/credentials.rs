//! The secrets with which a process fetches and serves: the job's token, and the keys for TLS.
//!
//! No message or handle ever holds them. A worker gets them through shared memory.

use once_cell::race::OnceBox;
use serde::{Deserialize, Serialize};

use crate::array::Array;
use crate::error::{Error, Result, error};
use crate::host::token::random_token;
use crate::table::Tensor;

/// An Ed25519 key.
pub(super) type PrivateKey = [u8; 32];
/// Its other half, as TLS sends it.
pub(super) type PublicKey = Vec<u8>;

#[derive(Serialize, Deserialize)]
pub(super) struct TlsKeys {
    /// That of the rank, which its workers use too.
    pub(super) private: PrivateKey,
    /// By rank.
    pub(super) public: Vec<PublicKey>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Credentials {
    /// The same on all ranks. No server answers without it.
    token: u128,
    /// `None` if the job does not encrypt.
    pub(super) keys: Option<TlsKeys>,
    #[serde(skip)]
    shared: OnceBox<Tensor>,
}

pub(super) fn random() -> Result<u128> {
    random_token().map_err(|cause| Error::io("cannot make a random key", cause))
}

pub(super) fn new_private_key() -> Result<PrivateKey> {
    Ok(bytemuck::cast([random()?, random()?]))
}

impl Credentials {
    pub(super) fn new(token: u128, keys: Option<TlsKeys>) -> Self {
        Self { token, keys, shared: OnceBox::new() }
    }

    /// The token as a request carries it.
    #[cfg(feature = "grpc")]
    pub(super) fn token_text(&self) -> String {
        format!("{:032x}", self.token)
    }

    /// A copy in shared memory, for a handle to name. Only a process that may map the rows can read
    /// it, so a handle that ends up in a log gives nothing away.
    pub(super) fn to_shared(&self) -> Result<&Tensor> {
        self.shared.get_or_try_init(|| {
            let bytes = postcard::to_allocvec(self).expect("plain data always serialises");
            Tensor::copy(&Array::from_slice("credentials", &bytes, &[bytes.len()])).map(Box::new)
        })
    }

    pub(super) fn from_shared(shared: &Tensor) -> Result<Self> {
        let bytes = shared.in_place(0..shared.len());
        let parsed = bytes.and_then(|bytes| postcard::from_bytes(bytes).ok());
        parsed.ok_or_else(|| error!(BadFormat, "the handle is damaged: it names no credentials"))
    }
}
