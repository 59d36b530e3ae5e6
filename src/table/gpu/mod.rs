//! Tables on GPUs: gathers into device memory, and rows on their way to and from a GPU.
//!
//! The first gather on a GPU makes that GPU's *view* of the table: a list of the addresses at which
//! its kernels find each run of rows. Each later gather is one launch over that view.
//!
//! | File | Job |
//! |---|---|
//! | `gather` | A gather into a GPU, from its arguments to its launch |
//! | `views`, `view`, `segments` | Each GPU's view, and how it is made |
//! | `launch`, `arguments` | Which kernel runs, and what it is passed |
//! | `reports`, `in_flight` | What kernels report back, and when they are over |
//! | `runs` | A gather from rows that belong to no table |
//! | `resident_ids` | A table for other modules' kernels, and gathers by the ids that those write |
//! | `transfer`, `reach` | Shards that are made on a GPU, or read from one by the host |

mod arguments;
mod gather;
mod in_flight;
mod launch;
mod reach;
mod reports;
pub(super) mod resident_ids;
pub(super) mod runs;
mod segments;
mod transfer;
mod view;
pub(super) mod views;
