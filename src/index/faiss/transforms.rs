//! Reads the transforms that a file applies to rows and queries: a rotation, `L2norm`, or one of
//! each in either order.

use super::field_reader::{FieldReader, same, trained};
use super::format::{Fourcc, LINEAR_TRANSFORM, NORMALISATION, RANDOM_ROTATION};
use crate::error::{Result, ensure, error};
use crate::index::cosine::Normalisation;

const SUPPORTED: &str = "only one OPQ rotation (LTra) and one L2norm (VNrm) are supported";

/// The transforms that have been read so far.
#[derive(Default)]
pub(super) struct Transforms {
    pub(super) rotation: Option<Vec<f32>>,
    pub(super) normalisation: Normalisation,
}

impl Transforms {
    pub(super) fn is_empty(&self) -> bool {
        self.rotation.is_none() && self.normalisation == Normalisation::None
    }

    /// Reads a chain of transforms for rows of `dim` columns. Returns the columns that come out.
    pub(super) fn read_chain(&mut self, fields: &mut FieldReader, mut dim: usize) -> Result<usize> {
        let count: i32 = fields.get("the number of transforms")?;
        ensure!((1..=2).contains(&count), BadFormat, "it has {count} transforms, but {SUPPORTED}");
        for _ in 0..count {
            let tag: Fourcc = fields.get("the tag of a transform")?;
            match tag {
                LINEAR_TRANSFORM | RANDOM_ROTATION if self.rotation.is_none() => {
                    dim = self.read_rotation(fields, dim)?;
                }
                NORMALISATION if self.normalisation == Normalisation::None => {
                    self.read_normalisation(fields, dim)?;
                }
                _ => {
                    let tag = tag.escape_ascii();
                    return Err(error!(BadFormat, "it has a transform \"{tag}\", but {SUPPORTED}"));
                }
            }
        }
        Ok(dim)
    }

    fn read_rotation(&mut self, fields: &mut FieldReader, dim: usize) -> Result<usize> {
        let biased = fields.flag("the flag that the rotation has a bias")?;
        ensure!(!biased, BadFormat, "its transform adds a bias, but only a rotation is supported");
        let matrix = fields.skip_vec(size_of::<f32>(), "the rotation")?;
        fields.skip_vec(size_of::<f32>(), "the rotation's bias")?;
        let outputs = read_ending(fields, dim, "rotation")?;
        self.rotation = Some(trained(matrix, outputs * dim, "the rotation")?);
        Ok(outputs)
    }

    fn read_normalisation(&mut self, fields: &mut FieldReader, dim: usize) -> Result<()> {
        let norm: f32 = fields.get("the kind of norm")?;
        ensure!(norm == 2.0, BadFormat, "it scales rows by their L{norm} norm, but {SUPPORTED}");
        same(read_ending(fields, dim, "L2norm")?, dim, "the dimension after the L2norm")?;
        self.normalisation = match self.rotation {
            Some(_) => Normalisation::AfterRotation,
            None => Normalisation::First,
        };
        Ok(())
    }
}

/// The fields with which every transform ends. Returns the columns that come out.
fn read_ending(fields: &mut FieldReader, dim: usize, name: &str) -> Result<usize> {
    same(fields.dimension()?, dim, &format!("the dimension before the {name}"))?;
    let outputs = fields.dimension()?;
    let ready = fields.flag(&format!("the flag that the {name} is trained"))?;
    ensure!(ready, BadFormat, "its {name} is not trained; train it before writing it");
    Ok(outputs)
}
