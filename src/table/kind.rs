//! The kinds of object that can be sent to another process.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a handle is of. The order of the variants is part of the IPC and serialized formats.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum HandleKind {
    Tensor,
    Store,
    Partitioned,
    Graph,
}

impl fmt::Display for HandleKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tensor => "tensor",
            Self::Store => "store",
            Self::Partitioned => "partitioned",
            Self::Graph => "graph",
        })
    }
}
