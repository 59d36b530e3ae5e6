//! Trains an index, stage by stage, with Faiss's sample sizes and iteration counts.
//!
//! The rotation comes first, then the centroids of the transformed rows, then their graph, and last
//! the quantiser of the residuals. Each stage resumes from its own checkpoint.

use super::context::BuildContext;
use super::encode::{self, MANY_LISTS};
use super::input::{self, FloatRows};
use super::record::RecordKey;
use super::stage::BuildStage;
use super::transform::RowTransform;
use super::{codebook_search, model_file, opq, subspace_kmeans};
use crate::cluster::{self, KMeans, KMeansStats};
use crate::comm::Alone;
use crate::distance::CostMetric;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::host::{interrupt, memory, parallel};
use crate::index::cosine::Normalisation;
use crate::index::hnsw::Hnsw;
use crate::index::model::{FineQuantizer, Ivf, Model, ProductQuantizer};
use crate::index::spec::{Encoding, IndexKind, IvfSpec, Spec};
use crate::table::Tensor;

pub(super) const ROWS_PER_CENTROID: usize = 256;
const LIST_ITERATIONS: usize = 10;
const CODEBOOK_ITERATIONS: i64 = 25;
const SQ8_SAMPLE: usize = 100_000;
/// Codebooks of more bits take too long for one thread each.
const SHORT_BITS: usize = 10;
const GRAPH: &str = "graph";

/// Fails if `len` training rows are too few.
pub(super) fn ensure_enough(whole: Spec, len: usize) -> Result<()> {
    let IndexKind::Ivf(spec) = whole.kind else { return Ok(()) };
    let entries = if let Encoding::Pq { bits, .. } = spec.encoding { 1 << bits } else { 0 };
    let needs = [
        (spec.lists, "lists"),
        (entries, "entries in each PQ codebook"),
        (spec.opq.map_or(0, |_| subspace_kmeans::ENTRIES), "entries in each OPQ codebook"),
    ];
    let (need, what) = needs.into_iter().max().expect("there are three");
    ensure!(
        len >= need,
        InvalidArgument,
        "spec {whole} has {need} {what}, but there are only {len} training rows; give at least one \
         for each, or choose a smaller spec"
    );
    Ok(())
}

/// Every method is collective.
pub(super) struct IvfTrainer<'a> {
    pub(super) context: &'a BuildContext<'a>,
    pub(super) spec: IvfSpec,
    pub(super) metric: CostMetric,
    pub(super) normalisation: Normalisation,
    pub(super) seed: u64,
    /// Checked, and the same on every rank.
    pub(super) rows: &'a Tensor,
    pub(super) gpus: Vec<i32>,
    pub(super) key: RecordKey,
}

impl IvfTrainer<'_> {
    pub(super) fn train(&self) -> Result<Ivf> {
        let Self { context, spec, rows, .. } = *self;
        let dim = rows.shape()[1];
        let inner_dim = spec.inner_dim(rows.shape()[1]);
        let mut ivf = Ivf {
            rotation: spec.opq.map(|opq| self.rotation(opq.parts, inner_dim)).transpose()?,
            inner_dim,
            centroids: Vec::new(),
            coarse_metric: self.metric,
            graph: None,
            fine_quantizer: FineQuantizer::Flat,
            residual: spec.encoding != Encoding::Flat,
            nprobe: 1,
        };
        let transform = RowTransform::new(context.set, dim, self.normalisation, Some(&ivf));
        let transform = context.comm.agree(transform)?;
        ivf.centroids = self.centroids(transform.as_ref())?;
        if let Some(links) = spec.links {
            ivf.graph = self.graph(&mut ivf, links)?;
        }
        let residuals = |most| self.residuals(&ivf, transform.as_ref(), most);
        ivf.fine_quantizer = match spec.encoding {
            Encoding::Flat => FineQuantizer::Flat,
            Encoding::Fp16 => FineQuantizer::Fp16,
            Encoding::Sq8 => context.comm.agree(ranges(&residuals(SQ8_SAMPLE)?, inner_dim))?,
            Encoding::Pq { parts, bits } => {
                let sample = || residuals(ROWS_PER_CENTROID << bits);
                let codebooks = self.codebooks(sample, inner_dim, parts, bits)?;
                FineQuantizer::Pq(ProductQuantizer { parts, bits, codebooks })
            }
        };
        Ok(ivf)
    }

    /// The matrix, for the rows as they reach it.
    fn rotation(&self, parts: usize, inner_dim: usize) -> Result<Vec<f32>> {
        let Self { context, rows, seed, key, .. } = *self;
        if self.normalisation != Normalisation::First {
            return opq::train(context, rows, parts, inner_dim, seed, key);
        }
        let unit_sample = || {
            let most = ROWS_PER_CENTROID * subspace_kmeans::ENTRIES;
            let picks = input::sample(BuildStage::Rotation.rng(seed).branch(1), rows.len(), most)?;
            let scaling =
                RowTransform::new(context.set, rows.shape()[1], self.normalisation, None)?;
            FloatRows::picked(rows, picks.len(), |i| picks[i], scaling.as_ref())
        };
        let sample = context.comm.agree(unit_sample())?;
        opq::train(context, &sample.tensor(), parts, inner_dim, seed, key)
    }

    /// This rank's part of a sample of at most `most` rows, its place in the sample, and their sum.
    fn sample(
        &self,
        stage: BuildStage,
        most: usize,
        transform: Option<&RowTransform>,
    ) -> Result<(FloatRows, usize, usize)> {
        let picks = input::sample(stage.rng(self.seed).branch(0), self.rows.len(), most)?;
        let part = self.context.part(picks.len());
        let pick = |i| picks[part.start + i];
        let own = FloatRows::picked(self.rows, part.len(), pick, transform)?;
        Ok((own, part.start, picks.len()))
    }

    fn centroids(&self, transform: Option<&RowTransform>) -> Result<Vec<f32>> {
        let context = self.context;
        let lists = self.spec.lists;
        let stage = BuildStage::Centroids;
        // Rows that need no transform are sampled by k-means, in place.
        let rows = context.comm.agree(match transform {
            Some(_) => {
                self.sample(stage, ROWS_PER_CENTROID * lists, transform).map(|s| s.0.tensor())
            }
            None => input::slice(self.rows, context.part(self.rows.len())),
        })?;
        let path = context.folder.file(stage.file());
        let hierarchical = lists > MANY_LISTS;
        let options = cluster::KMeansOptions {
            iterations: LIST_ITERATIONS as i64,
            seed: stage.rng(self.seed).at(1),
            spherical: self.metric == CostMetric::InnerProduct,
            max_rows_per_centroid: ROWS_PER_CENTROID as i64,
            devices: context.devices,
            checkpoint: context.folder.is_persistent().then_some(&path),
            hierarchical,
            ..cluster::KMeansOptions::DEFAULT
        };
        let devices = if self.gpus.is_empty() { options.devices } else { &self.gpus };
        let options = &cluster::KMeansOptions { devices, ..options };
        let total = if hierarchical { cluster::hierarchical_steps(lists) } else { LIST_ITERATIONS };
        let progress =
            &mut |step: &KMeansStats| (context.progress)(stage, step.iteration + 1, total);
        let mut fit = || KMeans::fit(rows.clone(), lists as i64, options, context.comm, progress);
        match fit() {
            // Like any other checkpoint that is damaged, it is made again.
            Err(Error { kind: ErrorKind::BadFormat, .. }) => {
                std::fs::remove_file(&path).ok();
                fit()
            }
            fitted => fitted,
        }
        .map(|kmeans| kmeans.centroids)
    }

    /// Its checkpoint is a model of nothing but the centroids, which it borrows from `ivf`.
    fn graph(&self, ivf: &mut Ivf, links: usize) -> Result<Option<Hnsw>> {
        let Self { context, metric, key, .. } = *self;
        if let Some(saved) = model_file::load(context, GRAPH, key)?.and_then(|model| model.ivf) {
            return Ok(saved.graph);
        }
        let graph = Some(context.comm.agree(Hnsw::build(ivf.points(context.set), links))?);
        let dim = ivf.inner_dim;
        let centroids = std::mem::take(&mut ivf.centroids);
        let bare = Ivf {
            rotation: None,
            centroids,
            graph,
            fine_quantizer: FineQuantizer::Flat,
            residual: false,
            ..*ivf
        };
        let model = Model { ivf: Some(bare), ..Model::flat(metric, dim) };
        model_file::save(context, GRAPH, key, &model)?;
        let bare = model.ivf.expect("it was just set");
        ivf.centroids = bare.centroids;
        Ok(bare.graph)
    }

    /// A sample of at most `most` rows, each less its centroid.
    fn residuals(
        &self,
        ivf: &Ivf,
        transform: Option<&RowTransform>,
        most: usize,
    ) -> Result<Vec<f32>> {
        let context = self.context;
        let dim = ivf.inner_dim;
        let local = || {
            let (own, first, len) = self.sample(BuildStage::Codebooks, most, transform)?;
            let labels = encode::assign(context.set, ivf, &self.gpus, &own)?;
            let mut all = memory::zeroed(len * dim, "the residuals' sample")?;
            let step = (1usize << 15).div_ceil(dim);
            let rows = own.values().chunks(step * dim).zip(labels.chunks(step));
            let tasks = all[first * dim..].chunks_mut(step * dim).zip(rows);
            parallel::for_each(tasks, |(out, (rows, lists))| {
                for ((out, row), &list) in out.chunks_mut(dim).zip(rows.chunks(dim)).zip(lists) {
                    encode::subtract(row, ivf.centroid(list as usize), out);
                }
                Ok(())
            })?;
            Ok(all)
        };
        let mut all = context.comm.agree(local())?;
        context.comm.merge(&mut all)?;
        Ok(all)
    }

    /// A k-means for each part. They are short, so each is left to one rank.
    fn codebooks(
        &self,
        sample: impl FnOnce() -> Result<Vec<f32>>,
        dim: usize,
        parts: usize,
        bits: usize,
    ) -> Result<Vec<f32>> {
        let context = self.context;
        let stage = BuildStage::Codebooks;
        let sub = dim / parts;
        let gpus = &self.gpus;
        let rng = stage.rng(self.seed).branch(1);
        let size = sub << bits;
        let mut codebooks = context.comm.agree(memory::zeroed(parts * size, "the codebooks"))?;
        let mut done = context.load_checkpoint(stage, self.key, parts, &mut [&mut codebooks])?;
        let residuals = if done < parts { sample()? } else { Vec::new() };
        let fit = |(part, codebook): (usize, &mut [f32])| {
            let mut values = memory::zeroed(residuals.len() / parts, "the residuals' sample")?;
            codebook_search::copy_parts(&residuals[part * sub..], dim, sub, &mut values);
            let options = &cluster::KMeansOptions {
                iterations: CODEBOOK_ITERATIONS,
                seed: rng.at(part as u64),
                devices: gpus,
                ..cluster::KMeansOptions::DEFAULT
            };
            let rows = FloatRows::new(values, sub)?.tensor();
            let fitted = KMeans::fit(rows, 1 << bits, options, &Alone, &mut |_| true)?;
            codebook.copy_from_slice(&fitted.centroids);
            Ok(())
        };
        let threads = context.comm.share(parallel::threads())?.into_iter().fold(1, usize::max);
        let batch = context.comm.size() * if bits <= SHORT_BITS { 4 * threads } else { 1 };
        while done < parts {
            let end = parts.min(done + batch);
            let new = &mut codebooks[done * size..end * size];
            let own = context.part(end - done);
            let mut tasks = (done..end).zip(new.chunks_mut(size)).take(own.end).skip(own.start);
            context.comm.agree(match bits <= SHORT_BITS && gpus.is_empty() {
                true => parallel::for_each(tasks, fit),
                false => tasks.try_for_each(fit),
            })?;
            context.comm.merge(new)?;
            done = end;
            context.save_checkpoint(stage, self.key, done, parts, &[&codebooks])?;
        }
        Ok(codebooks)
    }
}

/// From each column's least value to its greatest.
fn ranges(residuals: &[f32], dim: usize) -> Result<FineQuantizer> {
    let mut low = residuals[..dim].to_vec();
    let mut high = residuals[..dim].to_vec();
    for row in residuals.chunks(dim) {
        interrupt::check()?;
        // `min` and `max` may return either zero.
        for ((low, high), &value) in low.iter_mut().zip(&mut high).zip(row) {
            *low = if value < *low { value } else { *low };
            *high = if value > *high { value } else { *high };
        }
    }
    Ok(FineQuantizer::Sq8 {
        span: high.iter().zip(&low).map(|(high, low)| high - low).collect(),
        low,
    })
}
