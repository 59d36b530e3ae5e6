//! An exchange on the engine's GPU. The host sees counts and statuses, but no id and no row.
//!
//! Whatever the GPU cannot do, the host does in its place, and the other ranks notice nothing. That
//! includes wording the error for a bad id: a kernel only says that there is one.
//!
//! | File | What it does |
//! |---|---|
//! | `kernels` | The arguments of `kernels/exchange.cu` |
//! | `queue` | The stream that the work goes on, and its working memory |
//! | `books` | Copies of the books on the GPU, and the numbering of the sources of rows |
//! | `messages` | The all-to-alls of ids and rows, and serving the other ranks between them |
//! | `route` | Finds the source of each id, and counts the ids of each source |
//! | `routed` | The lookups, from those counts to their outputs |

mod books;
mod kernels;
mod messages;
mod queue;
mod route;
mod routed;

pub(super) use self::books::GpuBooks;
pub(super) use self::messages::GpuMessages;
pub(super) use self::queue::GpuQueue;
pub(super) use self::routed::RoutedExchange;
