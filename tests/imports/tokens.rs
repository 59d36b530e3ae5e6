//! Splits Rust source into the tokens that the library is compiled from.
//!
//! A token is a word, `::`, or one other character. Comments, literals and test-only items are left
//! out, so that whatever looks like a path in the result is one.

const ITEM_KEYWORDS: [&str; 10] =
    ["fn", "impl", "struct", "enum", "trait", "type", "const", "static", "mod", "use"];

pub(crate) fn is_word(token: &str) -> bool {
    token.starts_with(is_word_character)
}

fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

pub(crate) fn product_tokens(source: &str) -> Vec<&str> {
    let all = split(source);
    let mut rest = &all[..];
    let mut kept = Vec::new();
    while let Some((&token, after)) = rest.split_first() {
        let test_only = matches!(
            rest,
            ["#", "[", "cfg", "(", "test", ")", ..]
                | ["#", "[", "cfg", "(", "all", "(", "test", ..]
        );
        if test_only {
            rest = &rest[item_length(rest)..];
        } else {
            kept.push(token);
            rest = after;
        }
    }
    kept
}

/// How many tokens the leading item, field or statement takes, with its attributes.
fn item_length(tokens: &[&str]) -> usize {
    let mut depth = 0;
    // A comma ends a field, but in an item it only separates generic parameters.
    let mut is_item = false;
    for (at, &token) in tokens.iter().enumerate() {
        match token {
            "(" | "[" | "{" => depth += 1,
            ")" | "]" | "}" if depth == 0 => return at,
            "}" if depth == 1 => return at + 1,
            ")" | "]" | "}" => depth -= 1,
            ";" if depth == 0 => return at + 1,
            "," if depth == 0 && !is_item => return at + 1,
            _ => is_item |= depth == 0 && ITEM_KEYWORDS.contains(&token),
        }
    }
    tokens.len()
}

fn split(source: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    let mut rest = source.trim_start();
    while let Some(first) = rest.chars().next() {
        let length = comment_length(rest).or_else(|| literal_length(rest)).unwrap_or_else(|| {
            let length = if is_word(rest) {
                rest.find(|character| !is_word_character(character)).unwrap_or(rest.len())
            } else if rest.starts_with("::") {
                2
            } else {
                first.len_utf8()
            };
            tokens.push(&rest[..length]);
            length
        });
        rest = rest[length..].trim_start();
    }
    tokens
}

fn comment_length(text: &str) -> Option<usize> {
    if text.starts_with("//") {
        return Some(text.find('\n').unwrap_or(text.len()));
    }
    if text.starts_with("/*") {
        return Some(text.find("*/")? + 2);
    }
    None
}

/// The length of the string or character that `text` starts with. A lifetime is neither.
fn literal_length(text: &str) -> Option<usize> {
    if let Some(raw) = text.trim_start_matches(['b', 'c']).strip_prefix('r') {
        let hashes = raw.len() - raw.trim_start_matches('#').len();
        let body = raw[hashes..].strip_prefix('"')?;
        let end = format!("\"{}", &raw[..hashes]);
        return Some(text.len() - body.len() + body.find(&end)? + end.len());
    }
    let mut characters = text.char_indices();
    let (_, quote) = characters.next()?;
    let is_character =
        quote == '\'' && (text[1..].starts_with('\\') || text.chars().nth(2) == Some('\''));
    if quote != '"' && !is_character {
        return None;
    }
    while let Some((at, character)) = characters.next() {
        if character == quote {
            return Some(at + 1);
        }
        if character == '\\' {
            characters.next();
        }
    }
    None
}
