//! Process-level services: the clock, tasks, shutdown, hashing, backoff and HTTP clients.

mod backoff;
mod context;
mod digest;
pub mod net;
mod shutdown;
mod time;
mod transport;

pub use self::backoff::Backoff;
pub use self::context::{RuntimeContext, exit_after_panic};
pub use self::digest::{Digest, compute_digest};
pub use self::shutdown::Shutdown;
pub use self::time::{CLOCK_STEP_THRESHOLD, Clock, Time, to_millis};
pub use self::transport::{CONNECT_ERROR_PREFIX, NetworkTransport, Transport};
