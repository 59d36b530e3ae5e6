//! Finds the nearest centroids of rows of a few columns, such as a product quantizer's.
//!
//! With so few columns, the other searches spend more on their shortlists than on their scores.
//! Here the centroids lie in groups of 16, and a row gets its canonical distances to a whole group
//! at once.
//!
//! `centroids` lays the centroids out, and `search` takes the rows a batch at a time. `tiles` finds
//! the groups that a row needs afresh, or `bounds` finds them from the last pass. `exact` gives the
//! canonical distances.

mod bounds;
mod centroids;
mod exact;
mod search;
mod tiles;

pub(crate) use centroids::LowDimSearch;
