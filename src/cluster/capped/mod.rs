//! Labels under `max_cluster_rows`: no cluster gets more rows than the cap.
//!
//! A pass first gives each row its nearest centroid, with any engine. An auction then moves rows
//! out of the clusters that are too full. The auction runs on the host, and is a function of the
//! rows, the weights, the centroids and the cap alone, so a checkpoint needs nothing of it.
//!
//! | File | Job |
//! |---|---|
//! | `auction` | The rounds, and the clusters' side of them. Read it first |
//! | `bidding` | The rows' side: where a row goes next, and what it offers |
//! | `bid` | A bid as one integer, and the search for the lowest bids of all ranks |
//! | `updater` | A Lloyd iteration with such labels |

mod auction;
mod bid;
mod bidding;
mod updater;

pub(super) use auction::{BYTES_PER_CENTROID, BYTES_PER_ROW};
pub(super) use bid::MAX_ROWS;
pub(super) use updater::{CappedUpdater, label_rows};
