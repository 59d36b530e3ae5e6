//! The graph of imports between the files of a crate, and the circles in it.
//!
//! It follows the `mod` lines from `src/lib.rs` and notes each module's `use` trees and inline
//! paths. Each path is then resolved, through re-exports and globs, to the file that defines the
//! item. A `mod` line or a `pub use` is no import: it only tells where a name is.

mod tokens;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use self::tokens::{is_word, product_tokens};

/// The text of each file, by its path.
pub(crate) type Sources = BTreeMap<String, String>;

/// For each file, the files that it imports, each with one name that it takes from there.
pub(crate) type Graph = BTreeMap<String, BTreeMap<String, String>>;

/// The segments of a Rust path. A module's own path starts below `crate`.
type Segments<'a> = Vec<&'a str>;

/// A chain of re-exports longer than this goes round in a loop, as two globs can.
const MOST_HOPS: usize = 8;

const DEFINING_TOKENS: [&str; 8] =
    ["fn", "struct", "enum", "trait", "type", "const", "static", "macro_rules"];

#[derive(Default)]
struct Module<'a> {
    file: &'a str,
    /// The names of the items that it defines.
    items: BTreeSet<&'a str>,
    /// What each name that it imports or re-exports stands for.
    aliases: BTreeMap<&'a str, Segments<'a>>,
    /// The modules from which it takes every name.
    globs: Vec<Segments<'a>>,
    /// The paths that it imports, or that its code mentions.
    used: BTreeSet<Segments<'a>>,
}

/// What a path names.
enum Named<'a> {
    Module(Segments<'a>),
    Item { file: &'a str },
}

struct Modules<'a> {
    sources: &'a Sources,
    by_path: BTreeMap<Segments<'a>, Module<'a>>,
}

impl<'a> Modules<'a> {
    fn read_file(&mut self, path: Segments<'a>) {
        let stem = path.join("/");
        let names = match path.is_empty() {
            true => vec!["src/lib.rs".to_string()],
            false => vec![format!("src/{stem}.rs"), format!("src/{stem}/mod.rs")],
        };
        let found = names.iter().find_map(|name| self.sources.get_key_value(name));
        let (file, text) = found.unwrap_or_else(|| panic!("module {stem} has no file"));
        self.read_module(path, file, &mut &product_tokens(text)[..]);
    }

    /// Takes a module's body from `rest`, up to its closing brace or the end of the file.
    fn read_module(&mut self, path: Segments<'a>, file: &'a str, rest: &mut &[&'a str]) {
        let mut module = Module { file, ..Module::default() };
        let mut depth = 0;
        let mut is_public = false;
        loop {
            match **rest {
                [] => break,
                ["}", ..] if depth == 0 => {
                    *rest = &rest[1..];
                    break;
                }
                ["mod", name, end @ (";" | "{"), ..] => {
                    *rest = &rest[3..];
                    is_public = false;
                    let child = [&path[..], &[name]].concat();
                    match end {
                        ";" => self.read_file(child),
                        _ => self.read_module(child, file, rest),
                    }
                }
                ["use", next, ..] if next != "<" => {
                    *rest = &rest[1..];
                    module.read_use_tree(Vec::new(), is_public, rest);
                }
                // A field or a method, but not the end of a range.
                [".", ".", ..] => *rest = &rest[2..],
                [".", name, ..] if is_word(name) => *rest = &rest[2..],
                [token, ..] => {
                    match token {
                        "{" => depth += 1,
                        "}" => depth -= 1,
                        _ => {}
                    }
                    is_public = token == "pub" || (is_public && !["{", "}", ";"].contains(&token));
                    if depth == 0 && DEFINING_TOKENS.contains(&token) {
                        module.items.extend(rest[1..].iter().find(|name| is_word(name)));
                    }
                    module.used.insert(take_path(rest));
                }
            }
        }
        self.by_path.insert(path, module);
    }

    /// What `path` names in the module `from`, or `None` if it is local or from another crate.
    fn resolve(&self, from: &[&'a str], path: &[&'a str], hops: usize) -> Option<Named<'a>> {
        let mut module = from.to_vec();
        for (at, &name) in path.iter().enumerate() {
            match name {
                "crate" => module.clear(),
                "super" => module.truncate(module.len().checked_sub(1)?),
                "self" => {}
                _ => match self.look_up(&module, name, at + 1 == path.len(), hops) {
                    Some(Named::Module(inner)) => module = inner,
                    // An item that a macro defines is in no list of items.
                    None if at > 0 && !self.by_path[&module].aliases.contains_key(name) => {
                        return Some(Named::Item { file: self.by_path[&module].file });
                    }
                    other => return other,
                },
            }
        }
        Some(Named::Module(module))
    }

    fn look_up(
        &self,
        path: &[&'a str],
        name: &'a str,
        is_last: bool,
        hops: usize,
    ) -> Option<Named<'a>> {
        let hops = hops.checked_sub(1)?;
        let module = &self.by_path[path];
        let child = [path, &[name]].concat();
        let is_child = self.by_path.contains_key(&child);
        // A module may share its name with a function, which can only end a path.
        if is_child && !is_last {
            return Some(Named::Module(child));
        }
        if module.items.contains(name) && (is_last || !module.aliases.contains_key(name)) {
            return Some(Named::Item { file: module.file });
        }
        if let Some(alias) = module.aliases.get(name) {
            return self.resolve(path, alias, hops);
        }
        if is_child {
            return Some(Named::Module(child));
        }
        module.globs.iter().find_map(|glob| match self.resolve(path, glob, hops.min(2))? {
            Named::Module(other) => self.look_up(&other, name, is_last, hops),
            Named::Item { .. } => None,
        })
    }
}

impl<'a> Module<'a> {
    /// Takes a `use` tree from `rest`. Each of its paths starts with `path`.
    fn read_use_tree(&mut self, mut path: Segments<'a>, is_public: bool, rest: &mut &[&'a str]) {
        while let [name, "::", ..] = **rest {
            path.push(name);
            *rest = &rest[2..];
        }
        let last = rest[0];
        *rest = &rest[1..];
        match last {
            "{" => {
                while rest[0] != "}" {
                    self.read_use_tree(path.clone(), is_public, rest);
                    *rest = rest.strip_prefix(&[","]).unwrap_or(rest);
                }
                *rest = &rest[1..];
            }
            "*" => self.globs.push(path),
            _ => {
                if last != "self" {
                    path.push(last);
                }
                let mut name = path[path.len() - 1];
                if let ["as", other, ..] = **rest {
                    name = other;
                    *rest = &rest[2..];
                }
                if !is_public {
                    self.used.insert(path.clone());
                }
                self.aliases.insert(name, path);
            }
        }
    }
}

/// Takes a path such as `a::b::C` from `rest`, or else one token.
fn take_path<'a>(rest: &mut &[&'a str]) -> Segments<'a> {
    let mut path = vec![rest[0]];
    *rest = &rest[1..];
    while let ["::", name, ..] = **rest {
        if !is_word(name) {
            break;
        }
        path.push(name);
        *rest = &rest[2..];
    }
    path
}

pub(crate) fn graph(sources: &Sources) -> Graph {
    let mut modules = Modules { sources, by_path: BTreeMap::new() };
    modules.read_file(Vec::new());
    let mut graph = Graph::new();
    for (path, module) in &modules.by_path {
        let imports = graph.entry(module.file.into()).or_default();
        for used in &module.used {
            if let Some(Named::Item { file }) = modules.resolve(path, used, MOST_HOPS)
                && file != module.file
            {
                imports.entry(file.into()).or_insert_with(|| used.join("::"));
            }
        }
    }
    graph
}

/// The shortest circle through each file that is on one. Each starts at its least file.
pub(crate) fn circles(graph: &Graph) -> BTreeSet<Vec<&str>> {
    let mut circles = BTreeSet::new();
    for mut circle in graph.keys().filter_map(|file| shortest_circle(graph, file)) {
        let least = (0..circle.len()).min_by_key(|&at| circle[at]).unwrap();
        circle.rotate_left(least);
        circles.insert(circle);
    }
    circles
}

fn shortest_circle<'a>(graph: &'a Graph, start: &'a str) -> Option<Vec<&'a str>> {
    let mut seen = BTreeSet::new();
    let mut paths = VecDeque::from([vec![start]]);
    while let Some(path) = paths.pop_front() {
        for next in graph[path[path.len() - 1]].keys() {
            if next == start {
                return Some(path);
            }
            if seen.insert(next) {
                paths.push_back([&path[..], &[next]].concat());
            }
        }
    }
    None
}

/// A circle as a path of files, with a name that each takes from the next.
pub(crate) fn describe(graph: &Graph, circle: &[&str]) -> String {
    let mut text = circle[0].to_string();
    for (at, &file) in circle.iter().enumerate() {
        let next = circle[(at + 1) % circle.len()];
        text += &format!(" -> {next} ({})", graph[file][next]);
    }
    text
}
