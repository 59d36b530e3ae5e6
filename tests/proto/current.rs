//! proto/rows.rs is what proto/rows.proto compiles to.
//!
//! That code is committed, so that building the library does not first build a protobuf compiler.

use std::{env, fs};

const COMMITTED: &str = "../../proto/rows.rs";
const GENERATED: &str = include_str!(concat!(env!("OUT_DIR"), "/rowfeed.v1.rs"));

#[test]
fn the_generated_code_is_current() {
    if env::var_os("ROWFEED_WRITE_PROTO").is_some() {
        fs::write(COMMITTED, GENERATED).unwrap();
    }
    let committed = fs::read_to_string(COMMITTED).unwrap();
    assert!(committed == GENERATED, "proto/rows.rs is out of date: run `make proto`");
}
