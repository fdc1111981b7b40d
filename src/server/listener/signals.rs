//! The shutdown signals: SIGINT and, on Unix, SIGTERM.

use std::io;

#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlC as Signal, ctrl_c};

pub struct ShutdownSignals(Vec<Signal>);

impl ShutdownSignals {
    /// Replaces the default handlers, which terminate the process.
    pub fn register() -> io::Result<ShutdownSignals> {
        #[cfg(unix)]
        let signals = vec![signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
        #[cfg(windows)]
        let signals = vec![ctrl_c()?];
        Ok(ShutdownSignals(signals))
    }

    pub async fn receive_next(&mut self) {
        futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
