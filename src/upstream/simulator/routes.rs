//! Serves a region over TCP.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, State};
use axum::serve::ListenerExt;
use http::request::Parts;
use tokio::net::TcpSocket;
use tokio::task::JoinSet;

use super::region::Region;

const MAX_BODY_BYTES: usize = 100 << 20;
/// A drill opens hundreds of connections at once.
const LISTEN_BACKLOG: u32 = 4096;

impl Region {
    /// Serves the routes under `/openai/v1`, `/v1`, `/openai/deployments/{name}` and `/openai/responses`.
    pub fn build_router(&self) -> Router {
        let handler = async |State(region): State<Region>, request_parts: Parts, body: Bytes| {
            region.serve(request_parts, body).await.map(Body::from_stream)
        };
        Router::new().fallback(handler).layer(DefaultBodyLimit::max(MAX_BODY_BYTES)).with_state(self.clone())
    }

    /// Serves the router on a free loopback port.
    pub fn listen(&self) -> io::Result<RegionServer> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = socket.local_addr()?;
        // Nagle's algorithm would delay small chunks and distort the profile's token rate.
        let listener = socket.listen(LISTEN_BACKLOG)?.tap_io(|connection| drop(connection.set_nodelay(true)));
        let server = axum::serve(listener, self.build_router());
        Ok(RegionServer { address, _server: JoinSet::from_iter([server.into_future()]) })
    }
}

/// Stops accepting connections when dropped.
pub struct RegionServer {
    address: SocketAddr,
    _server: JoinSet<io::Result<()>>,
}

impl RegionServer {
    /// The origin to configure as an endpoint.
    pub fn get_url(&self) -> String {
        format!("http://{}", self.address)
    }
}
