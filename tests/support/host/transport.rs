//! Plain HTTP/1 on loopback, without added headers or normalization.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use axum::body::Body;
use http::{HeaderMap, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;

/// Less than Node's keep-alive timeout of five seconds.
pub const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(2);

pub type Client = hyper_util::client::legacy::Client<HttpConnector, Body>;

/// An error closes the connection without a response.
pub type HttpResult = io::Result<Response<Body>>;

pub fn create_client() -> Client {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_idle_timeout(POOL_IDLE_TIMEOUT)
        .build(connector)
}

pub fn bind_loopback() -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    socket.listen(4096)
}

/// Dropping the future closes every connection.
pub async fn serve_connections<F>(
    listener: TcpListener,
    handler: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static,
) where
    F: Future<Output = HttpResult> + Send + 'static,
{
    let mut connections = JoinSet::new();
    loop {
        let (stream, _) = listener.accept().await.expect("cannot accept a connection; is ulimit -n too low?");
        let _ = stream.set_nodelay(true);
        connections
            .spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(handler.clone())));
        while connections.try_join_next().is_some() {}
    }
}

pub fn build_empty_response(status: StatusCode) -> Response<Body> {
    let mut response = Response::new(Body::empty());
    *response.status_mut() = status;
    response
}

pub fn remove_hop_by_hop_headers(headers: &mut HeaderMap) {
    for name in ["connection", "keep-alive", "transfer-encoding", "te", "upgrade", "expect"] {
        headers.remove(name);
    }
}

pub fn generate_guid() -> String {
    uuid::Builder::from_random_bytes(rand::random()).into_uuid().to_string()
}
