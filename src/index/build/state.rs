//! What a builder's own calls have done so far, and the steps of `train`, `add` and `write`.
//!
//! The state is never read from the work folder as a whole. A rerun rebuilds it by making the same
//! calls. Each compares its inputs with the saved manifest, and loads the results that are there.

use std::cell::Cell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::add::AddCall;
use super::base_index::{BaseIndex, Receipt};
use super::context::BuildContext;
use super::fingerprint::Fingerprint;
use super::manifest::StageManifest;
use super::model_file::{self, keyed};
use super::options::IndexBuilderOptions;
use super::output_path::{self, OutputPath};
use super::record::RecordKey;
use super::source::AddSource;
use super::train::{self, IvfTrainer, ROWS_PER_CENTROID};
use super::used_ids::{IdScan, UsedIds};
use super::work_folder::WorkFolder;
use super::{input, merge, nprobe};
use crate::array::Array;
use crate::comm::Communicator;
use crate::distance::CostMetric;
use crate::distance::Metric;
use crate::error::{Result, ensure, error};
use crate::host::mapped_file::FileIdentity;
use crate::index::model::Model;
use crate::index::spec::{FaissIdMap, IndexKind, Spec};
use crate::table::Tensor;

/// By default a block has at most so many rows, and so many values.
const DEFAULT_BLOCK_ROWS: usize = 1 << 16;
const DEFAULT_BLOCK_VALUES: usize = 1 << 23;

const SETTINGS: &str = "settings";
const TRAINING: &str = "training";
const MODEL: &str = "model";
/// Apart from the model, since the keys of blocks must not depend on it.
const NPROBE: &str = "nprobe";

pub(super) struct BuildState {
    spec: Spec,
    id_map: Option<FaissIdMap>,
    dim: usize,
    /// As the file stores it.
    metric: CostMetric,
    settings: StageManifest,
    /// The trained model, with a key that stands for it.
    model: Option<(Model, RecordKey)>,
    base: Option<BaseIndex>,
    /// The adds so far, with those that `base` already holds.
    adds: Vec<AddCall>,
    found_ids: Cell<Option<IdScan>>,
    /// The index files that this builder has read or written, as they were then. For rank 0.
    known_files: HashMap<PathBuf, FileIdentity>,
}

/// Where a build's model comes from.
enum ModelOrigin {
    Training { seed: u64 },
    BaseIndex(Fingerprint),
}

/// Collective. The manifest of all that decides a build before any rows are seen.
fn settings(
    comm: &dyn Communicator,
    spec: Spec,
    dim: usize,
    metric: CostMetric,
    origin: ModelOrigin,
) -> Result<StageManifest> {
    let (seed, base) = match origin {
        ModelOrigin::Training { seed } => (seed.to_string(), "none".into()),
        ModelOrigin::BaseIndex(fingerprint) => ("none".into(), format!("{fingerprint:?}")),
    };
    let metric = if metric == CostMetric::L2 { "l2" } else { "ip" };
    StageManifest::new(
        comm,
        &[
            ("spec", &format_args!("{spec}")),
            ("dim", &dim),
            ("metric", &format_args!("{metric}")),
            ("seed", &format_args!("{seed}")),
            ("the fingerprint of the index that it starts from", &format_args!("{base}")),
        ],
    )
}

/// The model of that spec, without its lists.
fn untrained(spec: Spec, metric: CostMetric, dim: usize) -> Model {
    let is_flat_fp16 = spec.kind == IndexKind::Fp16;
    Model { metric, dim, normalisation: spec.normalisation, ivf: None, is_flat_fp16 }
}

impl BuildState {
    pub(super) fn new(
        spec: &str,
        dim: Result<usize>,
        options: &IndexBuilderOptions,
    ) -> Result<Self> {
        let IndexBuilderOptions { seed, ref comm, .. } = *options;
        let metric = options.metric.stored();
        let checked = options.check().and(dim).and_then(|dim| {
            let (spec, id_map) = Spec::parse(spec)?;
            let spec = spec.fitted(dim)?.for_metric(options.metric);
            let model = match spec.kind {
                IndexKind::Flat | IndexKind::Fp16 => Some(keyed(untrained(spec, metric, dim))?),
                IndexKind::Ivf(_) => None,
            };
            Ok((spec, id_map, dim, model))
        });
        let (spec, id_map, dim, model) = comm.agree(checked)?;
        comm.ensure_same(&[("the spec's IDMap", &id_map)])?;
        let settings = settings(&**comm, spec, dim, metric, ModelOrigin::Training { seed })?;
        Ok(Self {
            spec,
            id_map,
            dim,
            metric,
            settings,
            model,
            base: None,
            adds: Vec::new(),
            found_ids: Cell::default(),
            known_files: HashMap::new(),
        })
    }

    /// Collective. Goes on from a file, which this very build may have written.
    pub(super) fn open(context: &BuildContext, model: Model, mut base: BaseIndex) -> Result<Self> {
        let comm = context.comm;
        let spec = model.spec();
        let dim = model.dim;
        // Only a rerun needs all of it read. Without one, it is enough that ranks see one file.
        let fingerprint = if context.folder.is_persistent() {
            Fingerprint::of_bytes(context, "the index file", base.bytes())?
        } else {
            comm.ensure_same(&[("the size of the index file", &base.bytes().len())])?;
            Fingerprint::default()
        };
        let mut settings =
            settings(comm, spec, dim, model.metric, ModelOrigin::BaseIndex(fingerprint))?;
        let earlier = context.folder.manifest(SETTINGS).and_then(|saved| {
            let Some(saved) = saved else { return Ok(None) };
            let adds =
                Receipt::load(&context.folder, saved.key(RecordKey::default()), fingerprint)?;
            Ok(adds.map(|adds| (saved, adds)))
        });
        if let Some(earlier) = comm.agree(earlier)? {
            (settings, base.adds) = earlier;
        }
        comm.ensure_same(&[("the number of adds in the index file", &base.adds)])?;
        Ok(Self {
            spec,
            id_map: base.lists.id_map_kind(),
            dim,
            metric: model.metric,
            settings,
            model: Some(comm.agree(keyed(model))?),
            adds: Vec::new(),
            found_ids: Cell::default(),
            known_files: HashMap::from([(base.path().into(), base.identity())]),
            base: Some(base),
        })
    }

    /// Fails if the folder is of another build.
    pub(super) fn compare(&self, folder: &WorkFolder) -> Result<bool> {
        folder.compare(SETTINGS, &self.settings)
    }

    /// How many adds the base index holds, and those that have come since.
    fn held_and_new(&self) -> (usize, &[AddCall]) {
        let held = self.base.as_ref().map_or(0, |base| base.adds);
        (held, self.adds.get(held..).unwrap_or_default())
    }

    pub(super) fn metric(&self) -> Metric {
        Metric::of(self.metric, self.spec.normalisation)
    }

    pub(super) fn count(&self) -> usize {
        let base = self.base.as_ref().map_or(0, |base| base.lists.rows());
        self.held_and_new().1.last().map_or(base, |add| add.first + add.count)
    }

    pub(super) fn ensure_enough(&self, rows: &Tensor) -> Result<()> {
        ensure!(
            self.base.is_none(),
            InvalidArgument,
            "the builder starts from an index file, which is trained already; leave out train"
        );
        input::ensure_shape(rows.dtype(), rows.shape(), self.dim)?;
        train::ensure_enough(self.spec, rows.len())
    }

    /// Returns the fingerprint of the rows, which it has checked.
    pub(super) fn train(
        &mut self,
        context: &BuildContext,
        options: &IndexBuilderOptions,
        rows: &Tensor,
    ) -> Result<Fingerprint> {
        let comm = context.comm;
        let folder = &context.folder;
        let seed = options.seed;
        let gpus = comm.agree(self.ensure_enough(rows).and_then(|()| context.gpus(Some(rows))))?;
        let fingerprint = input::check_table(context, rows, self.dim)?;
        let IndexKind::Ivf(spec) = self.spec.kind else { return Ok(fingerprint) };
        let training = StageManifest::new(
            comm,
            &[
                ("the number of training rows", &rows.len()),
                ("the fingerprint of the training rows", &fingerprint),
            ],
        )?;
        let saved_settings = folder.save_manifest(SETTINGS, &self.settings, true);
        comm.agree(saved_settings.and_then(|()| folder.save_manifest(TRAINING, &training, true)))?;
        let key = self.key(&training);
        let saved = model_file::load(context, MODEL, key)?;
        let is_saved = saved.is_some();
        let model = match saved {
            Some(model) => model,
            None => {
                let model = untrained(self.spec, self.metric, self.dim);
                let Model { metric, normalisation, .. } = model;
                let trainer =
                    IvfTrainer { context, spec, metric, normalisation, seed, rows, gpus, key };
                Model { ivf: Some(trainer.train()?), ..model }
            }
        };
        let nprobe = match (load_nprobe(context, key)?, &model.ivf) {
            (None, Some(ivf)) => {
                let sample_size = ROWS_PER_CENTROID * spec.lists;
                let nprobe = nprobe::choose(context, &model, ivf, rows, sample_size, seed)?;
                comm.agree(folder.save(NPROBE, key, &|out| out.write_all(&nprobe.to_le_bytes())))?;
                Some(nprobe)
            }
            (saved, _) => saved,
        };
        // Last, so that whoever finds the model finds its nprobe too.
        if !is_saved {
            model_file::save(context, MODEL, key, &model)?;
        }
        self.set_model(context, model, nprobe)?;
        Ok(fingerprint)
    }

    /// Collective.
    fn set_model(
        &mut self,
        context: &BuildContext,
        model: Model,
        nprobe: Option<usize>,
    ) -> Result<()> {
        let (mut model, key) = context.comm.agree(keyed(model))?;
        if let (Some(ivf), Some(nprobe)) = (&mut model.ivf, nprobe) {
            ivf.set_nprobe(nprobe);
        }
        self.model = Some((model, key));
        Ok(())
    }

    /// Collective. Takes over what another job has trained in the folder, if any has.
    fn load_training(&mut self, context: &BuildContext) -> Result<()> {
        let Some(training) = context.comm.agree(context.folder.manifest(TRAINING))? else {
            return Ok(());
        };
        let key = self.key(&training);
        let nprobe = load_nprobe(context, key)?;
        // Builds that chose no nprobe have left no such file.
        let has_file = context.comm.share(Ok(context.folder.file(NPROBE).exists()))?[0];
        let model = model_file::load(context, MODEL, key)?;
        let model = model.filter(|_| nprobe.is_some() || !has_file).ok_or_else(|| {
            error!(
                InvalidArgument,
                "the training in the work folder is unfinished or damaged; call train with the same \
                 rows before add"
            )
        })?;
        self.set_model(context, model, nprobe)
    }

    /// The key of all that is trained.
    fn key(&self, training: &StageManifest) -> RecordKey {
        training.key(self.settings.key(RecordKey::default()))
    }

    pub(super) fn add(
        &mut self,
        context: &BuildContext,
        options: &IndexBuilderOptions,
        source: &AddSource,
        ids: Option<&Array>,
    ) -> Result<()> {
        if self.model.is_none() {
            self.load_training(context)?;
        }
        let (model, key) = self.model.as_ref().ok_or_else(|| {
            error!(InvalidArgument, "the index is not trained; call train before add")
        })?;
        context.comm.agree(context.folder.save_manifest(SETTINGS, &self.settings, true))?;
        let block_rows = match options.block_rows {
            0 => DEFAULT_BLOCK_ROWS.min(DEFAULT_BLOCK_VALUES / self.dim.next_power_of_two()),
            rows => rows as usize,
        };
        let add = AddCall {
            number: self.adds.len(),
            first: self.count(),
            block_rows,
            count: 0,
            has_given_ids: false,
            key: *key,
            rows_key: *key,
        };
        let (held, adds) = self.held_and_new();
        let used = UsedIds {
            base: self.base.as_ref(),
            adds,
            code_size: model.code_size(),
            found: &self.found_ids,
        };
        let ensure_free = |wanted| used.ensure_free(&context.folder, wanted);
        let add = add.run(context, model, source, ids, held, &ensure_free)?;
        self.adds.push(add);
        Ok(())
    }

    pub(super) fn write(&mut self, context: &BuildContext, path: &Path) -> Result<()> {
        let (model, _) = self.model.as_ref().ok_or_else(|| {
            error!(
                InvalidArgument,
                "this builder has neither trained nor added; call train and add before write, \
                 even in a rerun, where they skip their finished work"
            )
        })?;
        let claim = || {
            output_path::ensure_no_rows_at(path)?;
            let path = output_path::destination(path)?;
            context.folder.restrict_to_readers_of(&path)?;
            OutputPath::claim(&path, self.known_files.get(&path).copied(), &context.folder)
        };
        let claimed = if context.comm.rank() == 0 { claim().map(Some) } else { Ok(None) };
        let mut target = context.comm.agree(claimed)?;
        let base = self.base.as_ref();
        let (held, new) = self.held_and_new();
        let in_place = base.zip(target.as_ref()).is_some_and(|(a, b)| a.path() == b.path());
        let receipt =
            Receipt { key: self.settings.key(RecordKey::default()), adds: held + new.len() };
        let receipt = (in_place && context.folder.is_persistent()).then_some(receipt);
        let written =
            merge::write(context, model, self.id_map, base, new, target.as_mut(), receipt);
        if let Some(target) = target {
            self.known_files.extend(target.known.map(|known| (target.path().into(), known)));
        }
        written
    }
}

/// Collective. What rank 0 finds.
fn load_nprobe(context: &BuildContext, key: RecordKey) -> Result<Option<usize>> {
    let read = |contents: &[u8]| contents.try_into().ok().map(usize::from_le_bytes);
    Ok(context.comm.share(context.folder.load(NPROBE, key, read))?[0])
}
