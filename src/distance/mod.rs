//! Distances, exact nearest centroids and exact sums, with the same bits on every processor.
//!
//! One formula, the *canonical cost*, decides every label. The searches compute it for few pairs:
//! a cheaper *score*, which is a proven lower bound on the cost, rules out the others first. So no
//! search can change a result. `docs/internals/shortlisting.md` says when each is used.
//!
//! | File | What it has |
//! |---|---|
//! | `canonical` | The canonical cost of one pair |
//! | `metric` | The metric as callers name it |
//! | `costs`, `scan` | The same for one query and many rows: `f32` rows, and rows of an index file |
//! | `direct` | Nearest centroids among a few, by the canonical cost of every pair |
//! | `tiles` | Nearest centroids by `f32` matrix tiles. Read this search first |
//! | `shortlist` | Nearest centroids by the 8-bit shortlist, with bounds that carry over |
//! | `low_dim` | Nearest centroids for at most 16 columns and 256 centroids |
//! | `pair_shortlist` | The 16-bit shortlist of an index search with many queries |
//! | `row_codes` | 8-bit codes of all rows, which shortlist those that a new centroid may be nearer to |
//! | `near_pairs` | The 8-bit shortlist for pairs of rows within a fixed distance |
//! | `pq_lookup` | The lookup tables of a product quantizer |
//! | `exact_sum` | Sums in fixed point, which do not depend on the order of their terms |
//! | `norm`, `linear` | Lengths, matrix products and `f32` sums, in a fixed order |

mod canonical;
mod costs;
mod direct;
mod exact_sum;
mod linear;
mod low_dim;
mod metric;
pub(crate) mod near_pairs;
mod norm;
mod pair_shortlist;
mod pq_lookup;
mod row_codes;
mod scan;
mod shortlist;
mod tiles;

pub(crate) use canonical::{CostMetric, cost_of};
pub(crate) use costs::{costs_of_all, costs_of_some};
pub(crate) use direct::DirectSearch;
pub(crate) use exact_sum::{
    BitRange, FixedPoint, add_row, add_unweighted_costs, bit_range, power_of_two, round_row,
};
pub(crate) use linear::{Linear, add_by_label, sum_by_label};
pub(crate) use low_dim::LowDimSearch;
pub use metric::Metric;
pub(crate) use norm::{length, normalise};
pub(crate) use pair_shortlist::{PairScratch, PairShortlist};
pub(crate) use pq_lookup::{PqTerm, add_pq_entries, fill_pq_table};
pub(crate) use row_codes::{CodedCentroid, RowCodes};
pub(crate) use scan::{StoredRows, costs_of_stored, decode_stored};
pub(crate) use shortlist::{
    CentroidGroups, CentroidHistory, Precision, RowBatch, ShortlistCounts, ShortlistScratch,
    ShortlistSearch,
};
pub(crate) use tiles::{
    MAX_COLUMNS, TILE_ROWS, TileScratch, TileSearch, tile_margins, value_limit,
};
