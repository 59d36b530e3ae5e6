//! The one error type. A message names the thing, its value and, where there is one, the way out.

use std::{fmt::Display, io};

use serde::{Deserialize, Serialize};

/// What a caller can do about an error. Each kind has its own status code in the C ABI.
///
/// ```
/// use rowfeed::{ErrorKind, Tensor};
///
/// let error = Tensor::open("no such file.npy", None).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::NotFound);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument has a wrong value or shape.
    InvalidArgument,
    /// An id or a row number is not in the table.
    BadId,
    /// An array has an element type that the call does not take.
    BadDtype,
    /// There is not enough memory, on the host or on a GPU.
    OutOfMemory,
    /// The system could not read or write a file.
    Io,
    /// A file does not exist.
    NotFound,
    /// A file, a handle or a saved state is damaged, or is of another kind.
    BadFormat,
    /// The process that exported an IPC handle, or what it exported, is gone.
    StaleHandle,
    /// The caller has stopped the call.
    Cancelled,
    /// A bug in rowfeed.
    Internal,
    /// A GPU or its driver is missing, or has failed.
    Device,
    /// Another rank did not answer in time.
    Timeout,
    /// Another rank has failed, or cannot be reached.
    Peer,
}

/// Why a call failed. The message names the thing, its value and the way out.
///
/// ```
/// use rowfeed::{ErrorKind, Tensor};
///
/// let tensor = Tensor::new(&[1.0f32, 2.0])?;
/// let error = tensor.gather(&[7], &mut [0.0f32]).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::BadId);
/// assert!(error.to_string().starts_with("ids[0] is 7"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub(crate) kind: ErrorKind,
    pub(crate) message: String,
}

/// What every call that can fail returns.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// An error of your own, for a callback to return.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// What kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// A failed system call, where `action` reads like "cannot open /data/x.npy".
    pub(crate) fn io(action: impl Display, cause: io::Error) -> Self {
        let kind = match cause.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::Io,
        };
        Self { kind, message: format!("{action}: {cause}") }
    }

    /// Says which thing the error is about.
    pub(crate) fn about(self, thing: impl Display) -> Self {
        Self { kind: self.kind, message: format!("{thing}: {}", self.message) }
    }
}

/// An [`Error`] of the named [`ErrorKind`], with a formatted message.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error { kind: $crate::error::ErrorKind::$kind, message: format!($($message)+) }
    };
}

/// Returns an [`error!`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if $condition {
        } else {
            return Err($crate::error::error!($($error)+));
        }
    };
}

pub(crate) use {ensure, error};
