//! Lookups whose rows arrive in the background, from a disk or from other ranks.
//!
//! A lookup has three steps. The caller's thread plans it, and so hears of a bad id at once.
//! Background threads bring the rows within reach. Then the caller's thread gathers them into the
//! output. So no background thread ever holds the caller's memory, and cancelling needs no wait.
//!
//! | File | What it does |
//! |---|---|
//! | `replies` | What a fetch waits for, and how a background thread reports to it |
//! | `future` | [`Fetch`], the one type for a lookup in progress |
//! | `queue` | Says which of many fetches are done |
//! | `disk_reads` | The threads that bring rows from files |
//! | `local` | `prefetch` and `gather_async`, for a table in this process |
//!
//! The partitioned store makes its own fetches from these parts.

mod disk_reads;
mod future;
mod local;
mod queue;
mod replies;

pub use self::future::Fetch;
pub(crate) use self::future::PendingLookup;
pub(crate) use self::local::{gather_async, prefetch};
pub use self::queue::FetchQueue;
pub(crate) use self::replies::{Replies, ReplySender};

#[cfg(test)]
mod tests;
