//! The partitioned store: named tables whose rows are spread over the ranks of a job.
//!
//! A lookup has three steps. It plans where each row comes from: the local store, the store of a
//! rank on this host that is mapped into this process, or the network. It brings the remote rows
//! into buffers of its own, with a collective exchange or a one-sided fetch. Then one gather puts
//! all rows in order, and only that step touches the caller's output.
//!
//! Every store, local or not, is asked by global id and answers through its own id map. A book
//! only picks whom to ask, so books that disagree can cause an error but never a wrong row.
//!
//! | File | What it does |
//! |---|---|
//! | `book` | Says which partition owns each id |
//! | `names` | The one spelling of a table's name |
//! | `table` | One named table: its local store and its book |
//! | `borrowed` | Refuses an output that lies over a table's rows |
//! | `catalog` | What a rank knows of the job: its tables and its peers |
//! | `plan` | The first step of a lookup |
//! | `assemble` | The last step |
//! | `exchange` | The middle step, as all-to-alls |
//! | `credentials`, `call`, `grpc` | The middle step, as gRPC calls. `offline` replaces `grpc` in a build without it |
//! | `store` | [`Partitioned`], which owns all of the above |
//! | `folders` | Splits tables into a folder for each partition, and loads one |
//! | `connect`, `ipc` | The two ways to make a [`Partitioned`]: with the other ranks, or from a handle |
//! | `fetch` | Starts a one-sided lookup |

mod assemble;
mod book;
mod borrowed;
mod call;
mod catalog;
mod connect;
mod credentials;
mod exchange;
mod fetch;
pub(crate) mod folders;
#[cfg_attr(not(feature = "grpc"), path = "offline.rs")]
mod grpc;
mod ipc;
mod names;
mod plan;
mod store;
mod table;

pub use self::book::Book;
pub use self::connect::PartitionedOptions;
pub use self::exchange::ExchangeLookup;
pub use self::folders::SplitTable;
pub use self::store::{Partitioned, PartitionedStats};
pub use self::table::PartitionedTable;

#[cfg(test)]
mod tests;
