//! The names of tables. One that is a JSON list of strings stands for a tuple, such as an edge type.
//!
//! JSON has many ways to write one list. Such a name is kept as Python's `json.dumps` writes it, so
//! that all of them name the same table.

use std::borrow::Cow;

use crate::error::{Result, ensure, error};

/// The one spelling of a name.
pub(super) fn canonical(name: &str) -> Cow<'_, str> {
    if !name.starts_with('[') {
        return name.into();
    }
    let Ok(parts) = serde_json::from_str::<Vec<String>>(name) else { return name.into() };
    let quoted = Vec::from_iter(parts.iter().map(|part| ascii_json(part)));
    format!("[{}]", quoted.join(", ")).into()
}

/// A JSON string in which all but printable ASCII is escaped.
fn ascii_json(text: &str) -> String {
    let json = serde_json::to_string(text).expect("a string serialises");
    let escape = |unit: u16| match unit {
        ..0x7f => char::from(unit as u8).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escape).collect()
}

/// Fails unless there is a table, and each has a name of its own.
pub(super) fn ensure_distinct<'a>(names: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut names = Vec::from_iter(names.map(canonical));
    names.sort_unstable();
    ensure!(!names.is_empty(), InvalidArgument, "there are no tables; pass at least one");
    match names.windows(2).find(|pair| pair[0] == pair[1]) {
        None => Ok(()),
        Some(pair) => Err(error!(InvalidArgument, "two tables are named '{}'", pair[0])),
    }
}

/// The names of tables, as a message lists them.
pub(super) fn listed<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 20;
    let more = if names.len() > SHOWN { ", ..." } else { "" };
    let quoted = Vec::from_iter(names.take(SHOWN).map(|name| format!("'{name}'")));
    format!("{}{more}", quoted.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_strings_is_spelt_as_python_spells_it() {
        let spellings = [
            (r#"["a","b"]"#, r#"["a", "b"]"#),
            ("[ \"a\" ,\n\t\"\\u0062\" ] ", r#"["a", "b"]"#),
            (r#"["a,b","\/ \" \n"]"#, r#"["a,b", "/ \" \n"]"#),
            ("[\"é\u{7f}😀\"]", r#"["\u00e9\u007f\ud83d\ude00"]"#),
            ("[ ]", "[]"),
        ];
        for (given, expected) in spellings {
            assert_eq!(canonical(given), expected);
        }
        for other in ["a,b", "[1,2]", "[\"a\",", " [\"a\",\"b\"]"] {
            assert_eq!(canonical(other), other);
        }
    }
}
