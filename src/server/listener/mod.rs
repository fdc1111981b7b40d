//! The Tokio runtime and the HTTP server that the commands share.

mod capacity;
mod connection;
mod signals;
mod stream;
#[cfg(test)]
mod tests;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use axum::serve::{Listener, ListenerExt};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::capacity::allocate_open_files;
pub use self::signals::ShutdownSignals;

/// A burst may open hundreds of connections at once.
const LISTEN_BACKLOG: u32 = 4096;
/// Storage is the bottleneck well before CPU, so more threads would only use more memory.
const MAX_WORKER_THREADS: usize = 4;

pub fn build_runtime() -> io::Result<Runtime> {
    let thread_count = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKER_THREADS);
    tokio::runtime::Builder::new_multi_thread().worker_threads(thread_count).enable_all().build()
}

pub fn bind_listener(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let try_bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // On Windows, SO_REUSEADDR would let two processes bind the same port.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address)?;
        socket.listen(LISTEN_BACKLOG)
    };
    try_bind().with_context(|| format!("cannot listen on {address}"))
}

/// Connections beyond `max_connections` wait in the listen backlog. When `stop_signal` completes, closes the
/// listener and each idle connection, and returns once the last response has been sent.
pub async fn serve_http(
    listener: TcpListener,
    router: Router,
    max_connections: usize,
    stop_signal: impl Future<Output = ()>,
) {
    // Nagle's algorithm would delay the small chunks of a stream.
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    accept_connections(listener, router, max_connections, stop_signal).await;
}

async fn accept_connections(
    mut listener: impl Listener,
    router: Router,
    max_connections: usize,
    stop_signal: impl Future<Output = ()>,
) {
    // Builds each route once, rather than for each request.
    let router = router.with_state(());
    let (slots, mut eviction_token) = (Arc::new(Semaphore::new(max_connections)), CancellationToken::new());
    let (connection_tasks, stop_token) = (TaskTracker::new(), CancellationToken::new());
    let accept_loop = async {
        loop {
            if slots.available_permits() == 0 {
                std::mem::take(&mut eviction_token).cancel();
            }
            let Ok(slot) = slots.clone().acquire_owned().await else { return };
            let (stream, _) = listener.accept().await;
            // Idle connections must not take the last quarter of the slots. The closure holds the slot.
            let should_keep_alive = move || slot.semaphore().available_permits() >= max_connections / 4;
            connection_tasks.spawn(connection::serve_connection(
                stream,
                router.clone(),
                should_keep_alive,
                eviction_token.clone(),
                stop_token.clone(),
            ));
        }
    };
    tokio::select! {
        () = accept_loop => {}
        () = stop_signal => {}
    }
    drop(listener);
    stop_token.cancel();
    connection_tasks.close();
    connection_tasks.wait().await;
}
