//! The work folder: resuming, refusing another build, damage, and folders of version 1.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use tempfile::TempDir;

use super::*;

const SPEC: &str = "OPQ1_2,IVF3_HNSW2,PQ2x2";

/// The rows from which `tests/data/index-build-v1` and `tests/data/first.index` were built.
static ROWS: LazyLock<Matrix> =
    LazyLock::new(|| Matrix { values: (0..900).map(|i| (i * i % 251) as f32).collect(), dim: 3 });

/// The files of a work folder, by name.
type WorkFiles = BTreeMap<String, Vec<u8>>;

struct FinishedBuild {
    index: Vec<u8>,
    files: WorkFiles,
}

static FINISHED: LazyLock<FinishedBuild> = LazyLock::new(|| {
    let folder = tempdir().unwrap();
    let index = run(&folder, &TestCallback::new(&ROWS), options(100)).unwrap();
    FinishedBuild { index, files: files_in(&work_path(&folder, "")) }
});

fn work_path(folder: &TempDir, name: &str) -> PathBuf {
    folder.path().join("index-build").join(name)
}

fn files_in(folder: &Path) -> WorkFiles {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap());
    entries
        .map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap()))
        .collect()
}

fn folder_with(files: &WorkFiles) -> TempDir {
    let folder = tempdir().unwrap();
    fs::create_dir(work_path(&folder, "")).unwrap();
    for (name, bytes) in files {
        fs::write(work_path(&folder, name), bytes).unwrap();
    }
    folder
}

fn run(folder: &TempDir, callback: &TestCallback, options: IndexBuilderOptions) -> Result<Vec<u8>> {
    let builder = IndexBuilder::new(SPEC, 3, folder.path(), options)?;
    builder.train(&callback.rows.tensor())?;
    callback.add_to(&builder, 300, Some("squares"))?;
    written(&builder, folder.path())
}

fn flip_a_bit(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 0x10;
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_build_that_is_cancelled_at_every_step_repeats_none() {
    let folder = tempdir().unwrap();
    let heard = ProgressLog::default();
    let callback = TestCallback::new(&ROWS);
    let attempt = |_| {
        let outcome = run(&folder, &callback, listening(100, &heard, |stage| stage == "write"));
        outcome.inspect_err(|error| assert!(error.message.contains("cancelled"))).ok()
    };
    assert!((0..70).find_map(attempt).unwrap() == FINISHED.index);
    let heard = heard.lock().unwrap();
    assert!(heard.len() > 55);
    assert_eq!(BTreeSet::from_iter(heard.iter()).len(), heard.len());
    assert_eq!(heard.last(), Some(&("write", 300, 300)));
    assert_eq!(callback.starts.take(), [0, 100, 200]);
}

#[test]
fn another_build_is_refused_with_what_differs() {
    let folder = folder_with(&FINISHED.files);
    let new = |spec, dim, options| IndexBuilder::new(spec, dim, folder.path(), options);
    assert_refused(
        new("IVF6,Flat", 3, options(100)),
        &format!("spec was {SPEC} and is now IVF6,Flat"),
    );
    assert_refused(new(SPEC, 4, options(100)), "dim was 3 and is now 4");
    let other = IndexBuilderOptions { metric: Metric::InnerProduct, seed: 5, ..options(100) };
    assert_refused(new(SPEC, 3, other), "metric was l2 and is now ip, seed was 1234 and is now 5");

    let cosine = IndexBuilderOptions { metric: Metric::Cosine, ..options(100) };
    assert_refused(new(SPEC, 3, cosine), &format!("spec was {SPEC} and is now L2norm,{SPEC}"));

    let builder = new(SPEC, 3, options(100)).unwrap();
    let mut nudged = ROWS.clone();
    nudged.values[899] = nudged.values[899].next_up();
    for (rows, reason) in [
        (ROWS.pick(0..280), "the number of training rows was 300 and is now 280"),
        (nudged, "the fingerprint of the training rows was"),
        (ROWS.pick((0..300).rev()), "the fingerprint of the training rows was"),
    ] {
        assert_refused(builder.train(&rows.tensor()), reason);
    }

    let callback = TestCallback::new(&ROWS);
    assert_refused(
        callback.add_to(&builder, 200, Some("squares")),
        "the number of rows in add 1 was 300 and is now 200",
    );
    assert_refused(
        callback.add_to(&builder, 300, None),
        r#"the added rows was "squares" and is now none"#,
    );
    let ids = Vec::from_iter(0..300i64);
    let ids = Array::from_slice("ids", &ids, &[300]);
    assert_refused(
        builder.add_requested(300, &|request| (request, false), Some(&ids), Some("squares")),
        "the fingerprint of their ids was none",
    );
    assert_refused(run(&folder, &callback, options(50)), "block_rows was 100 and is now 50");
    assert!(files_in(&work_path(&folder, "")) == FINISHED.files);
}

#[test]
fn a_rerun_notices_other_rows_from_a_callback() {
    let rows = Matrix::uniform(600, 8, 0);
    let reversed = rows.pick((0..600).rev());
    for (then, now) in [
        (rows.clone(), rows.map(|_, value| -value)),
        (rows.clone(), rows.map(|_, value| 1.2 * value)),
        (rows.clone(), rows.pick((0..100).chain(101..600))),
        (rows.map(|_, value| value + 1e5), reversed.map(|_, value| value + 1e5)),
        (rows.map(|_, value| value * 1e-30), reversed.map(|_, value| value * 1e-30)),
        (rows.map(|_, _| 0.0), rows.clone()),
    ] {
        for fingerprint in [None, Some("stale")] {
            let folder = tempdir().unwrap();
            let add = |callback: TestCallback| {
                let builder = IndexBuilder::new("Flat", 8, folder.path(), options(200))?;
                callback.add_to(&builder, 600, fingerprint)
            };
            assert_refused(add(TestCallback::failing_at(&then, 400)), "it failed");
            let before = files_in(&work_path(&folder, ""));
            assert_refused(add(TestCallback::new(&now)), "read_block now gives other rows. Row ");
            assert!(files_in(&work_path(&folder, "")) == before);
        }
    }
}

#[test]
fn a_finished_graph_is_not_built_again() {
    let folder = folder_with(&FINISHED.files);
    flip_a_bit(&work_path(&folder, "model"));
    let builder = IndexBuilder::new(SPEC, 3, folder.path(), options(100)).unwrap();
    assert_refused(builder.add(ROWS.tensor(), None), "unfinished or damaged; call train");
    let inode = || fs::metadata(work_path(&folder, "graph")).unwrap().ino();
    let before = inode();
    assert!(run(&folder, &TestCallback::new(&ROWS), options(100)).unwrap() == FINISHED.index);
    assert_eq!(inode(), before);
}

#[test]
fn damaged_checkpoints_are_made_again() {
    let damages: [fn(&Path); 3] =
        [flip_a_bit, |path| fs::write(path, []).unwrap(), |path| fs::remove_file(path).unwrap()];
    for damage in damages {
        let folder = folder_with(&FINISHED.files);
        for name in ["rotation", "centroids", "codebooks", "graph", "model", "add-0-block-000001"] {
            damage(&work_path(&folder, name));
        }
        let heard = ProgressLog::default();
        let callback = TestCallback::new(&ROWS);
        assert!(
            run(&folder, &callback, listening(100, &heard, |_| true)).unwrap() == FINISHED.index
        );
        let mut stages = Vec::from_iter(heard.lock().unwrap().iter().map(|&(stage, _, _)| stage));
        stages.dedup();
        assert_eq!(stages, ["rotation", "centroids", "codebooks", "add", "write"]);
        assert_eq!(callback.starts.take(), [100]);
    }
}

#[test]
fn a_damaged_manifest_costs_no_work_and_lets_no_other_rows_in() {
    let folder = folder_with(&FINISHED.files);
    for name in ["settings", "training", "add-0"] {
        let rerun = || run(&folder, &TestCallback::failing_at(&ROWS, 0), options(100));
        flip_a_bit(&work_path(&folder, name));
        assert_refused(rerun(), &format!("{name}: it is damaged"));
        assert_refused(rerun(), "delete that file");
        fs::remove_file(work_path(&folder, name)).unwrap();
        assert!(rerun().unwrap() == FINISHED.index);
    }
    for name in ["settings", "training", "centroids", "add-0"] {
        fs::remove_file(work_path(&folder, name)).unwrap();
    }
    let other = ROWS.pick((0..300).rev());
    assert!(
        run(&folder, &TestCallback::new(&other), options(100)).unwrap()
            == built(&other, SPEC, &options(0))
    );
}

#[test]
fn the_merge_notices_damage_to_any_byte_of_a_block() {
    let folder = tempdir().unwrap();
    let builder = IndexBuilder::new("IVF3,SQ8", 3, folder.path(), options(0)).unwrap();
    builder.train(&ROWS.tensor()).unwrap();
    builder.add(ROWS.pick(0..5).tensor(), None).unwrap();
    let expected = written(&builder, folder.path()).unwrap();
    let block = work_path(&folder, "add-0-block-000000");
    let sound = fs::read(&block).unwrap();
    for at in 0..sound.len() {
        let mut damaged = sound.clone();
        damaged[at] ^= 0x10;
        fs::write(&block, damaged).unwrap();
        assert_refused(
            written(&builder, folder.path()),
            "damaged or replaced; run the build again",
        );
    }
    assert!(fs::read(folder.path().join("index")).unwrap() == expected);
}

/// What [`run`] left in version 1, when its callback failed at row 200.
fn version_1_files() -> WorkFiles {
    files_in(Path::new("tests/data/index-build-v1"))
}

#[test]
fn a_version_1_folder_resumes_and_results_have_not_changed() {
    for has_model in [true, false] {
        let mut before = version_1_files();
        before.retain(|name, _| has_model || name != "model");
        let folder = folder_with(&before);
        let callback = TestCallback::new(&ROWS);
        assert!(run(&folder, &callback, options(100)).unwrap() == FINISHED.index);
        assert_eq!(callback.starts.take(), [200]);
        let after = files_in(&work_path(&folder, ""));
        assert!(before.iter().all(|(name, bytes)| after[name] == *bytes));
    }
}

#[test]
fn a_job_that_only_adds_resumes_in_a_version_1_folder() {
    let folder = folder_with(&version_1_files());
    let builder = IndexBuilder::new(SPEC, 3, folder.path(), options(100)).unwrap();
    TestCallback::failing_at(&ROWS, 0).add_to(&builder, 300, Some("squares")).unwrap();
    assert!(
        written(&builder, folder.path()).unwrap() == fs::read("tests/data/first.index").unwrap()
    );
}
