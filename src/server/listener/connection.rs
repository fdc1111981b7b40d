//! One HTTP/1 connection, with its timeouts.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::http::HeaderValue;
use axum::http::header::CONNECTION;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::stream::BoundedStream;

/// From the accept to the end of the first request's headers.
const HEADER_TIMEOUT: Duration = Duration::from_secs(15);
/// From a response to the end of the next request's headers. Exceeds the common proxy idle timeout of 60 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// Lets a newly accepted connection send its request before it counts as idle.
const EVICTION_DELAY: Duration = Duration::from_secs(2);
/// Bounds the read buffer, and therefore the size of the request headers.
const MAX_READ_BUFFER_BYTES: usize = 64 << 10;

/// After `eviction_token` or `stop_token` is canceled, the connection closes as soon as it is idle. It also
/// closes after any response for which `should_keep_alive` returns false.
pub async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    router: Router,
    should_keep_alive: impl Fn() -> bool,
    eviction_token: CancellationToken,
    stop_token: CancellationToken,
) {
    let has_request = AtomicBool::new(false);
    let service = service_fn(|request| {
        has_request.store(true, Ordering::Relaxed);
        let (response, should_keep_alive) = (router.clone().oneshot(request), &should_keep_alive);
        async move {
            let Ok(mut response) = response.await;
            if !should_keep_alive() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        }
    });
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_buf_size(MAX_READ_BUFFER_BYTES)
            .serve_connection(TokioIo::new(BoundedStream::new(stream)), service)
    );
    let mut header_timeout = pin!(async {
        sleep(HEADER_TIMEOUT).await;
        if has_request.load(Ordering::Relaxed) {
            pending::<()>().await;
        }
    });
    let eviction_timeout = async {
        eviction_token.cancelled().await;
        sleep(EVICTION_DELAY).await;
    };
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = &mut header_timeout => return,
        () = eviction_timeout => connection.as_mut().graceful_shutdown(),
        () = stop_token.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    tokio::select! {
        biased;
        _ = connection => {}
        () = header_timeout => {}
    }
}
