//! Serialized tables: bytes from which any later process makes the same table. They are what a
//! Python pickle holds.
//!
//! They keep the rows as they are stored, their codec and the id map. Copies on GPUs are left out,
//! since the reader may have none. `format` has the bytes.

mod format;

use std::sync::Arc;

use self::format::{ByteSink, ByteSource, Role, Serializer};
use super::Table;
use super::codec::Codec;
use super::kind::HandleKind;
use super::store::{Store, StoredIds};
use super::tensor::Tensor;
use crate::error::{Result, error};

impl Table {
    pub(crate) fn serialize(&self, write: ByteSink) -> Result<()> {
        let ids = self.stored_ids()?;
        let mut serializer = Serializer::new(self.kind, self.codec().map(Codec::record));
        serializer.add(Role::Rows, &self.shards)?;
        match &ids {
            None => {}
            Some(StoredIds::Id2Index(id2index)) => {
                serializer.add(Role::Id2Index, &id2index.shards)?
            }
            Some(StoredIds::Ids(ids)) => serializer.add(Role::Ids, &ids.shards)?,
        }
        serializer.finish(write)
    }

    fn deserialize(kind: HandleKind, read: ByteSource) -> Result<Arc<Self>> {
        let mut parts = format::read(kind, read)?;
        let Some(shards) = parts.take(Role::Rows) else {
            return Err(error!(BadFormat, "the serialized table has no rows"));
        };
        let ids = match (parts.take(Role::Id2Index), parts.take(Role::Ids)) {
            (Some(id2index), _) => Some(StoredIds::Id2Index(id2index.into())),
            (None, ids) => ids.map(|ids| StoredIds::Ids(ids.into())),
        };
        let id_map = match ids {
            Some(ids) if kind == HandleKind::Store => Some(ids.into_id_map(shards.len())?),
            _ => None,
        };
        let codec = parts.codec.map(|record| Codec::from_record(&record, &shards)).transpose()?;
        Ok(Arc::new(Self { id_map, ..Self::new(kind, Arc::new(shards), codec) }))
    }
}

impl Tensor {
    /// Reads exactly what [`Table::serialize`] wrote for a tensor.
    pub(crate) fn deserialize(read: ByteSource) -> Result<Self> {
        Table::deserialize(HandleKind::Tensor, read).map(Self)
    }
}

impl Store {
    /// Reads exactly what [`Table::serialize`] wrote for a store.
    pub(crate) fn deserialize(read: ByteSource) -> Result<Self> {
        Table::deserialize(HandleKind::Store, read).map(Self)
    }
}
