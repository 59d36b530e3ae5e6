//! The `nprobe` that a build chooses, for rows that could mislead the choice.

use super::*;

fn nprobe_of(file: &[u8]) -> usize {
    open(file).unwrap().info().nprobe
}

#[test]
fn a_rows_copies_do_not_pass_for_the_neighbours_of_a_new_query() {
    let queries = Matrix::uniform(500, 24, 1);
    for distinct in [100, 300] {
        let rows = Matrix::uniform(distinct, 24, 0).pick((0..14 * distinct).map(|row| row / 14));
        let index = open(&built(&rows, "IVF32,Flat", &options(0))).unwrap();
        let all_lists = SearchOptions { nprobe: Some(32), ..DEFAULTS };
        let (best, _) = search(&index, &queries, 10, all_lists).unwrap();
        let (found, _) = search(&index, &queries, 10, DEFAULTS).unwrap();
        let same = found.iter().zip(&best).filter(|(found, best)| found == best).count();
        assert!(same * 100 > 87 * best.len(), "{same}");
    }
}

#[test]
fn rows_whose_neighbours_share_their_list_need_one() {
    let far_apart = Matrix::uniform(1000, 24, 0).map(|row, value| value + (row / 500 * 100) as f32);
    assert_eq!(nprobe_of(&built(&far_apart, "IVF2,Flat", &options(0))), 1);
    assert_eq!(nprobe_of(&built(&far_apart.pick(0..1), "IVF1,Flat", &options(0))), 1);
}

#[test]
fn a_job_that_only_adds_writes_it_too() {
    let rows = Matrix::uniform(1000, 24, 0);
    let folder = tempdir().unwrap();
    let new = || IndexBuilder::new("IVF20,Flat", 24, folder.path(), options(0)).unwrap();
    new().train(&rows.tensor()).unwrap();
    let builder = new();
    builder.add(rows.tensor(), None).unwrap();
    let file = written(&builder, folder.path()).unwrap();
    assert!(file == built(&rows, "IVF20,Flat", &options(0)));
    assert!(nprobe_of(&file) > 5);
    fs::write(folder.path().join("index-build/nprobe"), []).unwrap();
    assert_refused(new().add(rows.tensor(), None), "unfinished or damaged");
}
