//! Status codes, one for each kind of error. They are never renumbered.

use crate::error::ErrorKind;

/// ROWFEED_OK, or a ROWFEED_ERROR_ code. Later versions may add codes.
pub type rowfeed_status = i32;

/// Success.
pub const ROWFEED_OK: rowfeed_status = 0;
/// An argument is NULL, has the wrong shape, or has a value that cannot work.
pub const ROWFEED_ERROR_INVALID_ARGUMENT: rowfeed_status = 1;
/// An id or a row number is negative, too large or absent.
pub const ROWFEED_ERROR_BAD_ID: rowfeed_status = 2;
/// An array's element type is wrong or not supported.
pub const ROWFEED_ERROR_BAD_DTYPE: rowfeed_status = 3;
/// The memory cannot be had.
pub const ROWFEED_ERROR_OUT_OF_MEMORY: rowfeed_status = 4;
/// The operating system refused a call.
pub const ROWFEED_ERROR_IO: rowfeed_status = 5;
/// A file or a folder does not exist.
pub const ROWFEED_ERROR_NOT_FOUND: rowfeed_status = 6;
/// A file or an IPC handle is truncated, damaged, or of a format or version that is not known.
pub const ROWFEED_ERROR_BAD_FORMAT: rowfeed_status = 7;
/// What an IPC handle names is gone, has changed, or cannot be reached from this process.
pub const ROWFEED_ERROR_STALE_HANDLE: rowfeed_status = 8;
/// A callback asked the call to stop.
pub const ROWFEED_ERROR_CANCELLED: rowfeed_status = 9;
/// A bug in rowfeed.
pub const ROWFEED_ERROR_INTERNAL: rowfeed_status = 10;
/// A GPU that was asked for is not there or cannot be used, or the CUDA driver failed.
pub const ROWFEED_ERROR_DEVICE: rowfeed_status = 11;
/// A deadline passed while waiting for another rank.
pub const ROWFEED_ERROR_TIMEOUT: rowfeed_status = 12;
/// Another rank has died or cannot be reached, or the engine between the ranks has failed.
pub const ROWFEED_ERROR_PEER: rowfeed_status = 13;

/// Both directions come from one list, which the compiler checks for completeness.
macro_rules! statuses {
    ($(ErrorKind::$kind:ident => $status:ident,)+) => {
        pub(super) fn of(kind: ErrorKind) -> rowfeed_status {
            match kind {
                $(ErrorKind::$kind => $status,)+
            }
        }

        pub(super) fn kind(status: rowfeed_status) -> Option<ErrorKind> {
            match status {
                $($status => Some(ErrorKind::$kind),)+
                _ => None,
            }
        }
    };
}

statuses! {
    ErrorKind::InvalidArgument => ROWFEED_ERROR_INVALID_ARGUMENT,
    ErrorKind::BadId => ROWFEED_ERROR_BAD_ID,
    ErrorKind::BadDtype => ROWFEED_ERROR_BAD_DTYPE,
    ErrorKind::OutOfMemory => ROWFEED_ERROR_OUT_OF_MEMORY,
    ErrorKind::Io => ROWFEED_ERROR_IO,
    ErrorKind::NotFound => ROWFEED_ERROR_NOT_FOUND,
    ErrorKind::BadFormat => ROWFEED_ERROR_BAD_FORMAT,
    ErrorKind::StaleHandle => ROWFEED_ERROR_STALE_HANDLE,
    ErrorKind::Cancelled => ROWFEED_ERROR_CANCELLED,
    ErrorKind::Internal => ROWFEED_ERROR_INTERNAL,
    ErrorKind::Device => ROWFEED_ERROR_DEVICE,
    ErrorKind::Timeout => ROWFEED_ERROR_TIMEOUT,
    ErrorKind::Peer => ROWFEED_ERROR_PEER,
}
