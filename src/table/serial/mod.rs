//! Serialized tables: bytes from which any later process makes the same table. They are what a
//! Python pickle holds.
//!
//! They keep the rows as they are stored, their codec and the id map. Copies on GPUs are left out,
//! since the reader may have none. `format` has the bytes.

mod format;

use std::io::{Read, Write};
use std::sync::Arc;

use self::format::{ByteSink, ByteSource, Role, Serializer};
use super::Table;
use super::codec::Codec;
use super::kind::HandleKind;
use super::selection::Selection;
use super::store::{Store, StoredIds};
use super::tensor::Tensor;
use crate::error::{Error, Result, error};

impl Table {
    /// Writes bytes from which any later process makes the same table. Rows in files cost only
    /// their paths. Copies on GPUs are left out.
    pub fn serialize(&self, mut writer: impl Write) -> Result<()> {
        let failed = |cause| Error::io("cannot write the serialized table", cause);
        self.serialize_with(&mut |bytes| writer.write_all(bytes).map_err(failed))
    }

    pub(crate) fn serialize_with(&self, write: ByteSink) -> Result<()> {
        // Rows in files cost only their paths. Of others, just the selected ones are written.
        let selection = self.selection.as_ref().filter(|_| self.has_files());
        let own_selection = self.selection.clone().filter(|_| selection.is_none());
        let mut lists =
            vec![(Role::Rows, Tensor::selecting(self.shards.clone(), None, own_selection))];
        if let Some(selection) = selection {
            lists.push((Role::Selection, Tensor::over(selection.entries().clone(), None)));
        }
        match self.stored_ids()? {
            None => {}
            Some(StoredIds::Id2Index(id2index)) => lists.push((Role::Id2Index, id2index)),
            Some(StoredIds::Ids(ids)) => lists.push((Role::Ids, ids)),
            Some(StoredIds::Strings { text, offsets }) => {
                lists.extend([(Role::IdText, text), (Role::IdOffsets, offsets)]);
            }
        }
        let mut serializer = Serializer::new(self.kind, self.codec().map(Codec::record));
        for (role, list) in &lists {
            serializer.add(*role, list)?;
        }
        serializer.finish(write)
    }

    /// How many values a serialized table says that it holds.
    #[cfg(test)]
    pub(crate) fn serialized_values(bytes: &[u8]) -> Result<usize> {
        format::held_values(&mut byte_source(bytes))
    }

    fn deserialize(kind: HandleKind, read: ByteSource) -> Result<Arc<Self>> {
        let mut parts = format::read(kind, read)?;
        let Some(shards) = parts.take(Role::Rows) else {
            return Err(error!(BadFormat, "the serialized table has no rows"));
        };
        let selection = parts.take(Role::Selection);
        let selection =
            selection.map(|entries| Selection::from_entries(entries, &shards)).transpose()?;
        let roles = [Role::Id2Index, Role::Ids, Role::IdText, Role::IdOffsets];
        let stored = match roles.map(|role| parts.take(role).map(Tensor::from)) {
            _ if kind != HandleKind::Store => None,
            [Some(id2index), ..] => Some(StoredIds::Id2Index(id2index)),
            [_, Some(ids), ..] => Some(StoredIds::Ids(ids)),
            [.., Some(text), Some(offsets)] => Some(StoredIds::Strings { text, offsets }),
            _ => None,
        };
        let codec = parts.codec.map(|record| Codec::from_record(&record, &shards)).transpose()?;
        let plain = Self::new(kind, Arc::new(shards), codec, selection);
        let ids = stored.map(|stored| stored.into_ids(plain.len())).transpose()?;
        Ok(Arc::new(Self { ids, ..plain }))
    }
}

impl Tensor {
    /// Reads exactly what [`Table::serialize`] wrote for a tensor.
    pub fn deserialize(reader: impl Read) -> Result<Self> {
        Self::deserialize_with(&mut byte_source(reader))
    }

    pub(crate) fn deserialize_with(read: ByteSource) -> Result<Self> {
        Table::deserialize(HandleKind::Tensor, read).map(Self)
    }
}

impl Store {
    /// Reads exactly what [`Table::serialize`] wrote for a store.
    pub fn deserialize(reader: impl Read) -> Result<Self> {
        Self::deserialize_with(&mut byte_source(reader))
    }

    pub(crate) fn deserialize_with(read: ByteSource) -> Result<Self> {
        Table::deserialize(HandleKind::Store, read).map(Self)
    }
}

fn byte_source(mut reader: impl Read) -> impl FnMut(&mut [u8]) -> Result<()> {
    let failed = |cause| Error::io("cannot read the serialized table", cause);
    move |bytes| reader.read_exact(bytes).map_err(failed)
}
