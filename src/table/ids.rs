//! The ids of a store, where they are not its row numbers: integers or strings.

use super::id_map::IdMap;
use super::string_ids::StringIds;
use crate::error::Result;

#[derive(Clone)]
pub(super) enum Ids {
    Integers(IdMap),
    /// A caller first finds their rows. So the integers that a gather takes are row numbers.
    Strings(StringIds),
}

impl Ids {
    /// The bytes of memory that they take.
    pub(super) fn size(&self) -> usize {
        match self {
            Self::Integers(id_map) => id_map.bytes().len(),
            Self::Strings(ids) => ids.size(),
        }
    }

    /// The ids of a table of just these rows, which must exist.
    pub(super) fn select(&self, rows: &[i64]) -> Result<Self> {
        match self {
            Self::Integers(id_map) => id_map.select(rows).map(Self::Integers),
            Self::Strings(ids) => {
                let ids = ids.strings();
                StringIds::new(rows.len(), &|i| ids.get(rows[i] as usize)).map(Self::Strings)
            }
        }
    }
}
