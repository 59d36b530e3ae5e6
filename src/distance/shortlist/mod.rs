//! Finds each row's nearest centroid while scoring only some pairs, and those in 8 bits.
//!
//! Centroids lie in *panels* of 16, and panels in at most 64 *groups*. For a block of rows:
//!
//! 1. `bounds` says which groups may hold something nearer than a row's old centroid.
//! 2. `codes` turns the rows into bytes, or leaves them as floats.
//! 3. `tiles` scores each panel for the rows that need it. A score is a lower bound on a cost.
//! 4. `refine` gives the canonical cost to every centroid that its score does not rule out.
//!
//! A *round* takes steps 3 and 4 for one panel of each group, so the working memory does not grow
//! with the number of centroids. `codes` and `bounds` prove their margins, and the others add none.
//!
//! With at most 64 centroids each has a bound of its own, and `few` runs the steps instead.
//!
//! Start with `search`, which runs these steps. `groups` and `centroids` lay the centroids out, and
//! `history` keeps earlier ones. `batch` is a block of rows, `scratch` is a thread's working
//! memory, and `products` has the tiles' inner instructions.

mod batch;
mod bounds;
mod centroids;
mod codes;
mod few;
mod groups;
mod history;
mod products;
mod refine;
mod scratch;
mod search;
mod tiles;

pub(crate) use batch::{RowBatch, ShortlistCounts};
pub(super) use bounds::BoundRules;
pub(crate) use centroids::ShortlistSearch;
pub(crate) use codes::Precision;
pub(super) use codes::margins;
pub(crate) use groups::CentroidGroups;
pub(crate) use history::CentroidHistory;
pub(crate) use scratch::ShortlistScratch;
