//! The 8-bit shortlist for pairs of rows that lie within a fixed distance of each other.
//!
//! All rows are rounded to one grid, so the distance between two codes is a whole number that is
//! the same on every processor. A pair whose codes are far apart is ruled out, and the caller gives
//! the canonical cost to the pairs that are left. Most pairs are too far apart in their first
//! columns already, so only those columns are coded.
//!
//! | File | What it has |
//! |---|---|
//! | `grid` | The codes, the choice of columns, and the proof that no pair is lost |
//! | `panels` | Coded rows, sixteen side by side, and the shortlist of other rows against them |
//! | `products` | The innermost loop, once for each way to multiply bytes |
//! | `nearest` | Picks the nearest few out of one row's distances |

mod grid;
mod nearest;
mod panels;
mod products;

pub(crate) use grid::{CodedRows, Grid};
pub(crate) use nearest::{NearestRule, list_nearest};
pub(crate) use panels::Panels;

#[cfg(test)]
mod tests;
