//! Clustering on GPUs, with the bytes that the CPU gives.
//!
//! Work is queued on streams, and the host waits only when it needs an answer.
//!
//! | File | Job |
//! |---|---|
//! | `arguments` | The kernels and their parameters |
//! | `workspace`, `group` | One GPU's memory and streams; sums and copies between a rank's GPUs |
//! | `rank_sum` | Sums between the GPUs of several ranks |
//! | `distribution` | Gives each GPU a share of the rows, and walks through them in chunks |
//! | `check` | Checks the rows' values |
//! | `odds`, `plus_plus` | Draws rows, and the whole of k-means++ without the host |
//! | `engine`, `updater` | Labels and sums the rows, and makes the next centroids from the sums |

mod arguments;
mod check;
mod distribution;
mod engine;
mod group;
mod odds;
mod plus_plus;
mod rank_sum;
mod updater;
mod workspace;

pub(super) use check::check_values;
pub(super) use distribution::RowDistribution;
pub(super) use engine::GpuEngine;
pub(super) use odds::GpuOdds;
pub(super) use plus_plus::try_plus_plus;
pub(super) use rank_sum::RankSum;
pub(super) use updater::GpuUpdater;
