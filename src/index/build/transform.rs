//! What a row goes through before it gets a list and a code: `L2norm`, the rotation, or both.

use crate::distance::Linear;
use crate::error::Result;
use crate::index::cosine::{Normalisation, normalise_rows};
use crate::index::model::{Ivf, Model};
use crate::simd::InstructionSet;

/// The values in a task that only scales rows.
const TASK_VALUES: usize = 1 << 15;

/// At least one of the two transforms.
pub(super) struct RowTransform {
    set: InstructionSet,
    /// The columns that go in.
    dim: usize,
    normalisation: Normalisation,
    rotation: Option<Linear>,
}

impl RowTransform {
    /// With the rotation of `ivf`, if it has one. `None` if rows stay as they are.
    pub(super) fn new(
        set: InstructionSet,
        dim: usize,
        normalisation: Normalisation,
        ivf: Option<&Ivf>,
    ) -> Result<Option<Self>> {
        let linear = |matrix: &Vec<f32>| {
            Linear::new(set, [matrix.len() / dim, dim], |output, input| {
                matrix[output * dim + input]
            })
        };
        let rotation = ivf.and_then(|ivf| ivf.rotation.as_ref()).map(linear).transpose()?;
        let changes_rows = rotation.is_some() || normalisation != Normalisation::None;
        Ok(changes_rows.then_some(Self { set, dim, normalisation, rotation }))
    }

    pub(super) fn of_model(set: InstructionSet, model: &Model) -> Result<Option<Self>> {
        Self::new(set, model.dim, model.normalisation, model.ivf.as_ref())
    }

    /// The columns that come out.
    pub(super) fn outputs(&self) -> usize {
        self.rotation.as_ref().map_or(self.dim, Linear::outputs)
    }

    /// The rows that are worth a task.
    pub(super) fn task_rows(&self) -> usize {
        self.rotation.as_ref().map_or(TASK_VALUES.div_ceil(self.dim), Linear::task_rows)
    }

    /// Fills `out` with the transformed `rows`, on this thread. It may change `rows` too.
    pub(super) fn apply_here(&self, rows: &mut [f32], out: &mut [f32]) {
        if self.normalisation == Normalisation::First {
            normalise_rows(self.set, rows, self.dim);
        }
        match &self.rotation {
            Some(rotation) => rotation.apply_here(rows, out),
            None => out.copy_from_slice(rows),
        }
        if self.normalisation == Normalisation::AfterRotation {
            normalise_rows(self.set, out, self.outputs());
        }
    }
}
