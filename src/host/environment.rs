//! Reads the `ROWFEED_` variables whose value is a number. A malformed one is an error, never
//! ignored.

use std::ffi::OsStr;

use crate::error::{Result, error};

/// A whole number from the environment. An empty variable counts as unset.
pub(crate) fn setting(name: &str) -> Result<Option<usize>> {
    parse(name, &std::env::var_os(name).unwrap_or_default())
}

fn parse(name: &str, value: &OsStr) -> Result<Option<usize>> {
    if value.is_empty() {
        return Ok(None);
    }
    let number = value.to_str().and_then(|text| text.trim().parse().ok());
    number.map(Some).ok_or_else(|| {
        error!(InvalidArgument, "{name} is {value:?}, but must be a whole number, or unset")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_a_whole_number_or_empty() {
        assert_eq!(parse("N", "".as_ref()).unwrap(), None);
        assert_eq!(parse("N", " 12 ".as_ref()).unwrap(), Some(12));
        for bad in ["many", "-1", "1.5", "4k"] {
            let message = parse("N", bad.as_ref()).unwrap_err().message;
            assert_eq!(message, format!("N is {bad:?}, but must be a whole number, or unset"));
        }
    }
}
