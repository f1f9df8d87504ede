//! The gate's modules import each other in one direction only, in the order that ARCHITECTURE.md states. Between crates,
//! the compiler sees to that.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use proc_macro2::{TokenStream, TokenTree};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The first column of the table under "The gate's modules", from top to bottom.
fn stated_order() -> Vec<String> {
    let page = fs::read_to_string(Path::new(ROOT).join("ARCHITECTURE.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with("The gate's modules")).unwrap();
    section.lines().filter_map(|line| Some(line.strip_prefix("| `")?.split_once('`')?.0.into())).collect()
}

fn rust_files(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { rust_files(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// The names at the crate's root that some code refers to. `depth` is how many `super`s lead from it to the root.
fn root_names(code: TokenStream, depth: usize) -> BTreeSet<String> {
    let is_colon = |token: &TokenTree| matches!(token, TokenTree::Punct(mark) if mark.as_char() == ':');
    let tokens = Vec::from_iter(code.into_iter().filter(|token| !is_colon(token)));
    let is = |at: usize, word: &str| matches!(&tokens[at], TokenTree::Ident(ident) if ident == word);
    let mut names = BTreeSet::new();
    for (at, token) in tokens.iter().enumerate() {
        let supers = (0..at).rev().take_while(|before| is(*before, "super")).count();
        let follows_root = supers == depth || (at > 0 && is(at - 1, "crate"));
        match token {
            TokenTree::Ident(name) if follows_root => names.extend([name.to_string()]),
            TokenTree::Group(list) if follows_root => {
                let items = Vec::from_iter(list.stream().into_iter().map(|token| token.to_string()));
                names.extend(items.split(|token| token == ",").filter_map(|item| item.first().cloned()));
            }
            TokenTree::Group(group) => {
                let is_module = at > 1 && is(at - 2, "mod");
                names.extend(root_names(group.stream(), depth + usize::from(is_module)));
            }
            _ => {}
        }
    }
    names
}

#[test]
fn every_spelling_of_an_import_is_seen() {
    let code = r#"
        use crate::{a::{self, X}, b};
        pub(crate) use super::super::c::Y;
        use super::sibling;
        fn f() { m!(crate::e::g()); } // crate::comment
        mod tests { use super::super::{sibling}; use super::super::super::{f, g::Z}; }
    "#;
    assert_eq!(Vec::from_iter(root_names(code.parse().unwrap(), 2)), ["a", "b", "c", "e", "f", "g"]);
}

#[test]
fn a_module_imports_only_those_below_it() {
    let (order, src) = (stated_order(), Path::new(ROOT).join("crates/gate/src"));
    let (mut modules, mut wrong) = (BTreeSet::new(), Vec::new());
    for file in rust_files(&src) {
        let path = file.strip_prefix(&src).unwrap().with_extension("");
        let parts =
            Vec::from_iter(path.iter().map(|part| part.to_str().unwrap()).filter(|part| *part != "mod"));
        if parts == ["lib"] {
            continue;
        }
        modules.insert(parts[0].to_owned());
        let allowed = Vec::from_iter(order.iter().skip_while(|module| *module != parts[0]));
        let names = root_names(fs::read_to_string(&file).unwrap().parse().unwrap(), parts.len());
        let upward = names.into_iter().filter(|name| !allowed.contains(&name));
        wrong.extend(upward.map(|name| format!("{} imports {name}", path.display())));
    }
    assert_eq!(modules, BTreeSet::from_iter(order), "ARCHITECTURE.md must list each module of the gate");
    assert!(wrong.is_empty(), "against the order in ARCHITECTURE.md: {wrong:#?}");
}
