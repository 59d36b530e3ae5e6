//! Writes all of an index file that comes before its rows, which can then be streamed after it.

use std::io::{Result, Write};

use bytemuck::Pod;
use half::f16;

use super::format::{
    ARRAY_LISTS, EVERY_LENGTH, FLAT_IP, FLAT_L2, FLAT_SQ, Fourcc, HNSW_FLAT, ID_MAP, ID_MAP_2,
    IVF_FLAT, IVF_PQ, IVF_SQ, LINEAR_TRANSFORM, NORMALISATION, PRE_TRANSFORM, SPARSE_LENGTHS,
    SQ_8_BIT, SQ_FP16,
};
use super::lists::DirectMap;
use crate::distance::CostMetric;
use crate::index::cosine::Normalisation;
use crate::index::hnsw::Hnsw;
use crate::index::model::{FineQuantizer, Ivf, Model};
use crate::index::spec::FaissIdMap;

/// Writes the head of a file that has no direct map, and whose lists have these `lengths`. `Flat`
/// has one list. What must follow is, list by list, all of its codes and then, unless it is `Flat`,
/// all of its ids. With an `id_map`, a `vec` of ids comes last.
///
/// The writes are small: give it a buffered `out`.
pub(crate) fn write_head(
    out: &mut dyn Write,
    model: &Model,
    lengths: &[usize],
    id_map: Option<FaissIdMap>,
) -> Result<()> {
    write_front(out, model, lengths.iter().sum(), id_map)?;
    if model.ivf.is_some() {
        write_direct_map_head(out, DirectMap::None, 0)?;
    }
    write_back(out, model, lengths)
}

/// The head up to the direct map. For `Flat` that is all of it.
pub(crate) fn write_front(
    out: &mut dyn Write,
    model: &Model,
    rows: usize,
    id_map: Option<FaissIdMap>,
) -> Result<()> {
    let count = rows as u64;
    let mut writer = FieldWriter { out, metric: model.metric };
    let wraps_transforms = |id_map: &FaissIdMap| !id_map.is_inside_transforms;
    let inner_dim = model.ivf.as_ref().map_or(model.dim, |ivf| ivf.inner_dim);
    writer.id_map(id_map.filter(wraps_transforms), model.dim, count)?;
    writer.transforms(model, inner_dim, count)?;
    writer.id_map(id_map.filter(|id_map| !wraps_transforms(id_map)), inner_dim, count)?;
    let ivf = match &model.ivf {
        Some(ivf) => ivf,
        None if model.is_flat_fp16 => return writer.flat_fp16(model.dim, count),
        None => return writer.flat(model.dim, count),
    };
    let tag = match ivf.fine_quantizer {
        FineQuantizer::Flat => IVF_FLAT,
        FineQuantizer::Fp16 | FineQuantizer::Sq8 { .. } => IVF_SQ,
        FineQuantizer::Pq(_) => IVF_PQ,
    };
    writer.header(tag, ivf.inner_dim, count)?;
    writer.values(&[ivf.lists(), ivf.nprobe])?;
    FieldWriter { metric: ivf.coarse_metric, ..writer }.quantizer(ivf)
}

/// An array's `rows` places must follow, or as many pairs of an id and a place for a hash table.
pub(crate) fn write_direct_map_head(
    out: &mut dyn Write,
    kind: DirectMap,
    rows: usize,
) -> Result<()> {
    let counts: &[usize] = match kind {
        DirectMap::None => &[0],
        DirectMap::Array => &[rows],
        DirectMap::Hashtable => &[0, rows],
    };
    out.write_all(&[kind as u8])?;
    out.write_all(bytemuck::cast_slice(counts))
}

/// The head after the direct map.
pub(crate) fn write_back(out: &mut dyn Write, model: &Model, lengths: &[usize]) -> Result<()> {
    let Some(ivf) = &model.ivf else { return Ok(()) };
    assert_eq!(lengths.len(), ivf.lists());
    let mut writer = FieldWriter { out, metric: model.metric };
    writer.fine_quantizer(ivf)?;
    writer.lengths(lengths, ivf.code_size())
}

struct FieldWriter<'a> {
    out: &'a mut dyn Write,
    metric: CostMetric,
}

impl FieldWriter<'_> {
    fn put<T: Pod>(&mut self, value: T) -> Result<()> {
        self.out.write_all(bytemuck::bytes_of(&value))
    }

    fn size(&mut self, size: usize) -> Result<()> {
        self.put(size as u64)
    }

    fn values<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        self.out.write_all(bytemuck::cast_slice(values))
    }

    fn vec<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        self.size(values.len())?;
        self.values(values)
    }

    fn header(&mut self, tag: Fourcc, dim: usize, count: u64) -> Result<()> {
        self.put(tag)?;
        self.put(dim as i32)?;
        // Faiss no longer reads the last two, but still writes this.
        self.put([count, 1 << 20, 1 << 20])?;
        self.put(u8::from(true))?;
        self.put(i32::from(self.metric == CostMetric::L2))
    }

    fn flat(&mut self, dim: usize, count: u64) -> Result<()> {
        self.header(if self.metric == CostMetric::L2 { FLAT_L2 } else { FLAT_IP }, dim, count)?;
        self.put(count * dim as u64)
    }

    fn flat_fp16(&mut self, dim: usize, count: u64) -> Result<()> {
        self.header(FLAT_SQ, dim, count)?;
        self.fp16_quantizer(dim)?;
        self.put(count * (dim * size_of::<f16>()) as u64)
    }

    /// It has no ranges.
    fn fp16_quantizer(&mut self, dim: usize) -> Result<()> {
        self.put([SQ_FP16, 0, 0])?;
        self.values(&[dim, dim * size_of::<f16>()])?;
        self.vec::<f32>(&[])
    }

    fn id_map(&mut self, id_map: Option<FaissIdMap>, dim: usize, count: u64) -> Result<()> {
        let Some(id_map) = id_map else { return Ok(()) };
        self.header(if id_map.is_reversible { ID_MAP_2 } else { ID_MAP }, dim, count)
    }

    /// The chain of the model's transforms, if it has any. Rows come out with `inner_dim` columns.
    fn transforms(&mut self, model: &Model, inner_dim: usize, count: u64) -> Result<()> {
        let rotation = model.ivf.as_ref().and_then(|ivf| ivf.rotation.as_ref());
        let transforms = i32::from(rotation.is_some()) + i32::from(model.normalises());
        if transforms == 0 {
            return Ok(());
        }
        self.header(PRE_TRANSFORM, model.dim, count)?;
        self.put(transforms)?;
        if model.normalisation == Normalisation::First {
            self.normalisation(model.dim)?;
        }
        if let Some(matrix) = rotation {
            self.rotation(matrix, model.dim, inner_dim)?;
        }
        if model.normalisation == Normalisation::AfterRotation {
            self.normalisation(inner_dim)?;
        }
        Ok(())
    }

    fn normalisation(&mut self, dim: usize) -> Result<()> {
        self.put(NORMALISATION)?;
        // The L2 norm.
        self.put(2f32)?;
        self.transform_ending(dim, dim)
    }

    /// A linear transform without a bias.
    fn rotation(&mut self, matrix: &[f32], from: usize, to: usize) -> Result<()> {
        self.put(LINEAR_TRANSFORM)?;
        self.put(u8::from(false))?;
        self.vec(matrix)?;
        self.vec::<f32>(&[])?;
        self.transform_ending(from, to)
    }

    /// The columns that go in and come out, and that it is trained.
    fn transform_ending(&mut self, from: usize, to: usize) -> Result<()> {
        self.put([from as i32, to as i32])?;
        self.put(u8::from(true))
    }

    fn graph(&mut self, graph: &Hnsw) -> Result<()> {
        self.vec(&graph.probabilities)?;
        self.vec(&graph.slots_below)?;
        self.vec(&graph.levels)?;
        self.vec(&graph.offsets)?;
        self.vec(&graph.links)?;
        self.put([graph.entry, graph.top_level() as u32, graph.ef_construction, graph.ef_search, 1])
    }

    fn quantizer(&mut self, ivf: &Ivf) -> Result<()> {
        let lists = ivf.lists() as u64;
        if let Some(graph) = &ivf.graph {
            self.header(HNSW_FLAT, ivf.inner_dim, lists)?;
            self.graph(graph)?;
        }
        self.flat(ivf.inner_dim, lists)?;
        self.values(&ivf.centroids)
    }

    fn fine_quantizer(&mut self, ivf: &Ivf) -> Result<()> {
        let dim = ivf.inner_dim;
        let residual = u8::from(ivf.residual);
        match &ivf.fine_quantizer {
            FineQuantizer::Flat => Ok(()),
            FineQuantizer::Fp16 => {
                self.fp16_quantizer(dim)?;
                self.size(ivf.code_size())?;
                self.put(residual)
            }
            FineQuantizer::Sq8 { low, span } => {
                // Eight bits, and ranges from the least to the greatest value, with no margin.
                self.put([SQ_8_BIT, 0, 0])?;
                self.values(&[dim, dim, 2 * dim])?;
                self.values(low)?;
                self.values(span)?;
                self.size(dim)?;
                self.put(residual)
            }
            FineQuantizer::Pq(pq) => {
                self.put(residual)?;
                self.values(&[ivf.code_size(), dim, pq.parts, pq.bits])?;
                self.vec(&pq.codebooks)
            }
        }
    }

    fn lengths(&mut self, lengths: &[usize], code_size: usize) -> Result<()> {
        self.put(ARRAY_LISTS)?;
        self.values(&[lengths.len(), code_size])?;
        let mut filled = (0usize..).zip(lengths).filter(|(_, length)| **length > 0);
        let count = filled.clone().count();
        if count > lengths.len() / 2 {
            self.put(EVERY_LENGTH)?;
            return self.vec(lengths);
        }
        self.put(SPARSE_LENGTHS)?;
        self.size(2 * count)?;
        filled.try_for_each(|(list, &length)| self.put([list, length]))
    }
}
