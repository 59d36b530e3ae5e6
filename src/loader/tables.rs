//! The tables of a loader, and the arrays of a batch that they fill: one each, or one for several.

use std::sync::Arc;

use super::neighbors::LookUpBy;
use crate::dtype::DType;
use crate::error::{Error, Result, ensure};
use crate::partitioned::Partitioned;
use crate::table::{GatherOptions, Store, Table, Tensor};

/// A table as a [`Loader`](crate::Loader) reads it. A `&Tensor` or a `&Store` converts to one, so
/// you need this type only for options and for partitioned tables.
///
/// ```
/// use rowfeed::{DType, GatherOptions, Loader, LoaderOptions, LoaderTable, Stream, Tensor};
///
/// let mut as_f64 = GatherOptions::default();
/// as_f64.dtype = Some(DType::F64);
/// let mut loader = Loader::new(|_, _| Ok(Some(vec![0])), LoaderOptions::default())?;
/// loader.add(LoaderTable::from(&Tensor::new(&[0.5f32])?).with_options(as_f64)?)?;
/// let batches = loader.next(Stream::default())?.unwrap();
/// assert_eq!(batches[0].values::<f64>()?, [0.5]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct LoaderTable {
    pub(super) name: Option<String>,
    /// Of a partitioned table, the local store, whose rows are like all the others.
    pub(super) table: Arc<Table>,
    pub(super) parts: Option<Arc<Partitioned>>,
    pub(super) options: GatherOptions,
}

impl From<&Tensor> for LoaderTable {
    fn from(tensor: &Tensor) -> Self {
        Self::local(tensor.clone().into(), None)
    }
}

impl From<&Store> for LoaderTable {
    fn from(store: &Store) -> Self {
        Self::local(store.clone().into(), None)
    }
}

impl LoaderTable {
    /// `name` is for messages.
    pub(crate) fn local(table: Arc<Table>, name: Option<&str>) -> Self {
        Self { name: name.map(String::from), table, parts: None, options: GatherOptions::default() }
    }

    /// The table of that name, whose rows are fetched from the ranks that have them.
    pub fn partitioned(parts: &Arc<Partitioned>, name: &str) -> Result<Self> {
        let local = Self::local(parts.table(name)?.store.clone().into(), Some(name));
        Ok(Self { parts: Some(parts.clone()), ..local })
    }

    /// The table, read with those options. It fails now for options that every lookup would refuse.
    pub fn with_options(self, options: GatherOptions) -> Result<Self> {
        self.table.format(&options).map_err(|error| self.blame(error))?;
        Ok(Self { options, ..self })
    }

    /// Says which table an error is about. A partitioned store does so itself.
    pub(super) fn blame(&self, error: Error) -> Error {
        match (&self.name, &self.parts) {
            (Some(name), None) => error.about(format_args!("table '{name}'")),
            _ => error,
        }
    }

    fn dtype(&self) -> DType {
        self.options.dtype.unwrap_or(self.table.dtype())
    }

    fn values(&self) -> usize {
        self.table.row_shape().iter().product()
    }
}

/// One array of a batch.
#[derive(Clone)]
pub(super) struct LoaderOutput {
    /// At least one. Several fill its columns side by side, each with its rows as vectors.
    pub(super) tables: Vec<LoaderTable>,
    pub(super) by: LookUpBy,
}

impl LoaderOutput {
    pub(super) fn join(outputs: &[Self]) -> Result<Self> {
        let tables = Vec::from_iter(outputs.iter().flat_map(|output| output.tables.clone()));
        let first = tables[0].dtype();
        for (i, table) in tables.iter().enumerate() {
            ensure!(
                table.dtype() == first,
                BadDtype,
                "of the tables that share a batch, the first gives {first} and number {i} gives {}; \
                 give them one dtype",
                table.dtype()
            );
        }
        let by = outputs[0].by;
        ensure!(
            outputs.iter().all(|output| output.by == by),
            InvalidArgument,
            "the tables that share a batch must be looked up by the same ids"
        );
        Ok(Self { tables, by })
    }

    pub(super) fn dtype(&self) -> DType {
        self.tables[0].dtype()
    }

    pub(super) fn row_shape(&self) -> Vec<usize> {
        match &self.tables[..] {
            [only] => only.table.row_shape().into(),
            tables => vec![tables.iter().map(LoaderTable::values).sum()],
        }
    }

    /// Where the columns of the table at that position start, unless it has the array to itself.
    pub(super) fn first_column(&self, position: usize) -> Option<usize> {
        (self.tables.len() > 1)
            .then(|| self.tables[..position].iter().map(LoaderTable::values).sum())
    }
}
