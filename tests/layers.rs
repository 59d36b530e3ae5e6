//! Imports follow the table of layers in the manual, and no files import each other in a circle.

mod imports;

use std::fs;
use std::path::{Path, PathBuf};

/// The products that may use another.
const SIDEWAYS: [(&str, &str); 1] = [("index", "cluster")];

/// The modules of the table, from the top, each with whether it is a product.
fn layers() -> Vec<(String, bool)> {
    let manual = fs::read_to_string("docs/internals/architecture.md").unwrap();
    let section = manual.split("\n## ").find(|section| section.starts_with("Layers")).unwrap();
    let mut modules = Vec::new();
    let mut product = false;
    for row in section.lines().filter(|line| line.starts_with('|')) {
        let cells = Vec::from_iter(row.split('|').map(str::trim));
        product = cells[1] == "Products" || (product && cells[1].is_empty());
        modules.extend(cells[2].split('`').skip(1).step_by(2).map(|name| (name.into(), product)));
    }
    modules
}

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

#[test]
fn imports_point_down() {
    let layers = layers();
    let place = |name: &str| layers.iter().position(|layer| layer.0 == name);
    let mut seen = 0;
    let mut faults = Vec::new();
    for file in sources(Path::new("src")) {
        let steps = Vec::from_iter(file.iter().skip(1).map(|step| step.to_str().unwrap()));
        let module = steps[0].trim_end_matches(".rs");
        if ["lib", "fuzz"].contains(&module) {
            continue;
        }
        let from = place(module).unwrap_or_else(|| panic!("{module} is not in the table"));
        let text = fs::read_to_string(&file).unwrap();
        let depth = steps.len() - usize::from(file.ends_with("mod.rs"));
        let product_code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        assert!(!product_code.contains(&"super::".repeat(depth)), "{file:?} must say crate::");
        // A doc comment may link to any public type.
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        for path in code.flat_map(|line| line.split("crate::").skip(1)) {
            let used = path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            let allowed = place(used).map_or(used == "fuzz", |to| match layers[to].1 {
                true if layers[from].1 => from == to || SIDEWAYS.contains(&(module, used)),
                _ => from <= to,
            });
            if !allowed {
                faults.push(format!("{} uses crate::{used}", file.display()));
            }
            seen += 1;
        }
    }
    assert!(seen > 100 && faults.is_empty(), "{faults:#?}");
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let read = |file: PathBuf| (file.display().to_string(), fs::read_to_string(file).unwrap());
    let graph = imports::graph(&sources(Path::new("src")).into_iter().map(read).collect());
    assert!(graph.values().map(|imports| imports.len()).sum::<usize>() > 500);
    let circles = imports::circles(&graph);
    let lines = Vec::from_iter(circles.iter().map(|circle| imports::describe(&graph, circle)));
    assert!(lines.is_empty(), "import circles:\n{}", lines.join("\n"));
}

/// The circles of a made-up crate, whose `x/b.rs` imports `x/a.rs`. The texts are added to the
/// files `x/mod.rs` and `x/a.rs`.
fn circles_with(in_mod: &str, in_a: &str) -> Vec<String> {
    let files = [
        ("src/lib.rs", "mod x; mod y;".to_string()),
        ("src/x/mod.rs", format!("mod a; pub mod b; pub(crate) use b::B; struct X; {in_mod}")),
        ("src/x/a.rs", format!("pub struct A; {in_a}")),
        ("src/x/b.rs", "use super::a::A; pub struct B(A);".to_string()),
        ("src/y.rs", "pub fn y(_: crate::x::B) {}".to_string()),
    ];
    let graph = imports::graph(&files.map(|(file, text)| (file.to_string(), text)).into());
    imports::circles(&graph).iter().map(|circle| circle.join(" ").replace("src/", "")).collect()
}

#[test]
fn a_circle_is_found_however_the_import_is_written() {
    for import in [
        "use super::b::B;",
        "use crate::x::{b::{B as Other}};",
        "use crate::x::B;",
        "use super::b::{self}; fn f(_: b::B) {}",
        "use crate::x as z; fn f(_: z::B) {}",
        "use super::*; fn f(_: B) {}",
        "pub use super::b::B; fn f(_: B) {}",
        "pub fn f() { use super::B; }",
        "fn f<'a>(_: &'a str) { g('\"', super::b::B::new(), '\\''); }",
        "fn f() { 0..super::B::LEN }",
        "mod inner { use super::super::B; }",
        "macro_rules! m { () => { $crate::x::b::made_by_a_macro() } }",
        "#[cfg(test)] fn t<T, U>() {} use super::B;",
        "struct S { #[cfg(test)] t: u8, b: super::B }",
        "#[cfg(not(test))] use super::B;",
    ] {
        assert_eq!(circles_with("", import), ["x/a.rs x/b.rs"], "{import}");
    }
}

#[test]
fn a_circle_may_be_long_or_pass_through_a_mod_file() {
    assert_eq!(circles_with("", "use crate::y::y;"), ["x/a.rs y.rs x/b.rs"]);
    assert_eq!(circles_with("fn f(_: a::A) {}", "use super::X;"), ["x/a.rs x/mod.rs"]);
    assert_eq!(circles_with("use self::a::A;", "use super::X;"), ["x/a.rs x/mod.rs"]);
    assert_eq!(circles_with("fn f(_: B) {}", "use super::X;"), ["x/a.rs x/mod.rs x/b.rs"]);
}

#[test]
fn comments_strings_tests_and_re_exports_are_no_imports() {
    for text in [
        "use super::X;",
        "pub(crate) use super::b::B;",
        "/// [`super::B`]\n/* super::B */",
        r##"const S: [&str; 2] = ["\" super::B", r#"" super::B"#];"##,
        "#[cfg(test)] mod tests { use crate::x::B; }",
        "#[cfg(test)] mod in_a_file;",
        "#[cfg(all(test, unix))] #[inline] pub(super) fn t<T, U>(_: super::B) {}",
        "use super::*; fn f(x: X) { x.B }",
    ] {
        assert_eq!(circles_with("pub use a::A;", text), [""; 0], "{text}");
    }
}
