//! A store as a list of ids with their rows, and stores joined so that each id keeps its row.
//!
//! A store whose map is `id2index` may give a row no id, or several. Listing its ids then copies
//! the rows, so that there is exactly one for each id.

use super::Table;
use super::id_map::{IdListing, IdMap, IdMapKind};
use super::store::{Store, StoreOptions, StoredIds};
use super::tensor::Tensor;
use crate::array::Array;
use crate::error::{Result, error};
use crate::host::log::fallback;
use crate::host::memory;

impl Table {
    /// The id map in the form in which it is saved.
    pub(crate) fn stored_ids(&self) -> Result<Option<StoredIds>> {
        let Some(id_map) = &self.id_map else { return Ok(None) };
        Ok(Some(match id_map.kind() {
            IdMapKind::Sparse => StoredIds::Ids(id_map.ids_by_row()?.into()),
            _ => StoredIds::Id2Index(Tensor::over(id_map.entries().clone(), None)),
        }))
    }
}

impl Store {
    /// Whether an id is anything other than its row's number.
    pub(crate) fn has_ids(&self) -> bool {
        self.id_map.is_some()
    }

    /// How many ids the store holds. Only `id2index` can make that differ from its count of rows.
    pub(crate) fn id_count(&self) -> Result<usize> {
        self.id_map.as_ref().map_or(Ok(self.len()), IdMap::count)
    }

    fn listing(&self) -> Result<IdListing> {
        if let Some(id_map) = &self.id_map {
            return id_map.listing();
        }
        let ids = memory::collect(0..self.len() as i64, "a store's ids")?;
        Ok(IdListing { ids, rows: None })
    }

    /// Every id that the store holds, in the order of their rows.
    pub(crate) fn ids(&self) -> Result<Vec<i64>> {
        Ok(self.listing()?.ids)
    }

    /// The row of each of [`Self::ids`].
    pub(crate) fn rows_of_ids(&self) -> Result<Tensor> {
        match &self.id_map {
            Some(id_map) if id_map.kind() != IdMapKind::Sparse => {
                listed_rows(&self.tensor(), &id_map.listing()?)
            }
            _ => Ok(self.tensor()),
        }
    }

    /// A store of the rows of `parts`, one after another. It keeps their ids, unless `options` has
    /// a map, and their storage, if they share one.
    pub(crate) fn concat(parts: &[&Self], options: &StoreOptions) -> Result<Self> {
        let source = |part: &&Self| match &part.placement.resident {
            Some(resident) => Tensor::over(resident.clone(), None),
            None => part.tensor(),
        };
        let mut tensors = Vec::from_iter(parts.iter().map(source));
        let count = tensors.iter().map(|tensor| tensor.len()).sum();
        let id_map = match (options.id_map(count)?, parts) {
            (Some(given), _) => Some(given),
            (None, [only]) => only.id_map.clone(),
            (None, _) => join_maps(parts, &mut tensors)?,
        };
        Self::keeping_storage(&Tensor::concat(&Vec::from_iter(&tensors))?, id_map, options)
    }
}

/// The rows of `tensor` that go with the listed ids.
fn listed_rows(tensor: &Tensor, listing: &IdListing) -> Result<Tensor> {
    let Some(rows) = &listing.rows else { return Ok(tensor.clone()) };
    fallback!("id2index gives a row no id or several, so the rows of its ids are copied");
    tensor.select(rows)
}

/// One map of the ids of all `parts`. Each of their `tensors` is left with one row for each id.
fn join_maps(parts: &[&Store], tensors: &mut [Tensor]) -> Result<Option<IdMap>> {
    let Some(mapped) = parts.iter().position(|part| part.has_ids()) else { return Ok(None) };
    if let Some(plain) = parts.iter().position(|part| !part.has_ids() && part.len() > 0) {
        return Err(error!(
            InvalidArgument,
            "shards[{mapped}] is a store with ids, but shards[{plain}] has none; give each shard \
             its ids, pass ids for all the rows, or join them as a tensor to go by row number"
        ));
    }
    let mut ids = Vec::new();
    for (part, tensor) in parts.iter().zip(tensors) {
        let listing = part.listing()?;
        *tensor = listed_rows(tensor, &listing)?;
        memory::reserve(&mut ids, listing.ids.len(), "the shards' ids")?;
        ids.extend(listing.ids);
    }
    let id_map = IdMap::sparse(&Array::from_slice("ids", &ids, &[ids.len()]), ids.len());
    id_map.map(Some).map_err(|error| error.about("the shards' ids, end to end"))
}
