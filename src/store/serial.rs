//! A serialized store: its rows as they are held, their codec and its id map. Copies on GPUs are
//! left out, since the reader may have none.

use std::sync::Arc;

use super::Store;
use super::id_map::{self, IdMap};
use crate::error::Result;
use crate::tensor::codec::Codec;
use crate::tensor::handle::Object;
use crate::tensor::serial::{self, Role, Sink, Source, Writer};

impl Store {
    pub(crate) fn serialize(&self, write: Sink) -> Result<()> {
        let ids;
        let mut writer = Writer::new(Object::Store, self.codec().map(Codec::record));
        writer.add(Role::Rows, &self.rows)?;
        match &self.map {
            None => {}
            Some(IdMap::Dense(id2index)) => writer.add(Role::Id2Index, id2index)?,
            Some(IdMap::Sparse(slots)) => {
                ids = id_map::ids_by_row(slots, self.rows.len())?;
                writer.add(Role::Ids, &ids)?;
            }
        }
        writer.finish(write)
    }

    pub(crate) fn deserialize(source: Source) -> Result<Self> {
        let mut parts = serial::read(Object::Store, source)?;
        let rows = parts.take_rows()?;
        let dense = parts.take(Role::Id2Index).map(IdMap::from_dense);
        let sparse = || parts.take(Role::Ids).map(|ids| IdMap::from_saved_ids(&ids, rows.len()));
        let map = dense.or_else(sparse).transpose()?;
        let codec = parts.codec.map(|record| Codec::from_record(&record, &rows)).transpose()?;
        Ok(Self::assemble(Arc::new(rows), codec, map, None, None))
    }
}
