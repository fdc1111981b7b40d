//! The network transport, on loopback.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use outlast::config::Identity;
use outlast::protocol::ErrorKind;
use outlast::runtime::NetworkTransport;
use outlast::upstream::UpstreamClient;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::*;

async fn create_socket_fixture() -> (UpstreamFixture, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let fixture = UpstreamFixture {
        upstream: UpstreamClient::new(
            Arc::new(NetworkTransport::new(Duration::from_secs(30))),
            Identity::DeveloperTools,
        ),
        deployment: build_deployment(&format!("http://{}/openai/v1", listener.local_addr().unwrap())),
        total_timeout: Duration::from_secs(30),
        ..UpstreamFixture::new()
    };
    (fixture, listener)
}

async fn read_request(socket: &mut TcpStream) -> String {
    let mut request = Vec::new();
    while !request.ends_with(b"true}}") {
        assert_ne!(socket.read_buf(&mut request).await.unwrap(), 0, "EOF before the end of the request");
    }
    String::from_utf8(request).unwrap()
}

async fn accept_request(listener: &TcpListener) -> TcpStream {
    let mut socket = listener.accept().await.unwrap().0;
    read_request(&mut socket).await;
    socket
}

fn build_chunked_response(body: &str) -> String {
    format!("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n{:x}\r\n{body}\r\n", body.len())
}

#[tokio::test]
async fn connection_is_reused_after_complete_stream() {
    let (fixture, listener) = create_socket_fixture().await;
    let response =
        build_chunked_response(&(build_text_event("Hi") + &build_finish_event("stop") + DONE_EVENT))
            + "0\r\n\r\n";
    let server = async {
        let mut socket = accept_request(&listener).await;
        socket.write_all(response.as_bytes()).await.unwrap();
        read_request(&mut socket).await;
        socket.write_all(response.as_bytes()).await.unwrap();
    };
    tokio::join!(server, async {
        for _ in 0..2 {
            assert!(!fixture.send_request().await.result.unwrap().is_empty);
        }
    });
}

#[tokio::test]
async fn compressed_response_is_decoded_though_not_requested() {
    let stream = build_text_event("Hi") + &build_finish_event("stop") + DONE_EVENT;
    let mut gzip_encoder = GzEncoder::new(Vec::new(), Compression::fast());
    gzip_encoder.write_all(stream.as_bytes()).unwrap();
    // Brotli and Zstandard frames that hold one uncompressed block.
    let (length, bytes) = (stream.len() as u32, stream.as_bytes());
    let brotli_body = [&((length - 1) << 4 | 1 << 20).to_le_bytes()[..3], bytes, &[3]].concat();
    let zstd_body = [&[0x28, 0xb5, 0x2f, 0xfd, 0, 0], &(length << 3 | 1).to_le_bytes()[..3], bytes].concat();
    for (encoding, body) in
        [("gzip", gzip_encoder.finish().unwrap()), ("br", brotli_body), ("zstd", zstd_body)]
    {
        let (fixture, listener) = create_socket_fixture().await;
        let server = async {
            let mut socket = listener.accept().await.unwrap().0;
            let request = read_request(&mut socket).await;
            let response_head = format!(
                "HTTP/1.1 200 OK\r\ncontent-encoding: {encoding}\r\ncontent-length: {}\r\n\r\n",
                body.len()
            );
            socket.write_all(&[response_head.as_bytes(), &body].concat()).await.unwrap();
            request
        };
        let (request, response) = tokio::join!(server, fixture.send_request());
        assert!(request.contains("accept-encoding: identity\r\n"), "{request}");
        assert!(response.result.unwrap().body.get().contains(r#""content":"Hi""#), "{encoding}");
    }
}

#[tokio::test]
async fn redirect_is_not_followed() {
    let (fixture, listener) = create_socket_fixture().await;
    let redirect_target = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let response =
        format!("HTTP/1.1 307 Moved\r\nlocation: http://{}/\r\n\r\n", redirect_target.local_addr().unwrap());
    let server = async { accept_request(&listener).await.write_all(response.as_bytes()).await.unwrap() };
    assert_eq!(
        tokio::join!(server, fixture.send_request()).1.result.unwrap_err().kind,
        ErrorKind::Misconfigured
    );
    redirect_target.set_nonblocking(true).unwrap();
    assert_eq!(redirect_target.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[tokio::test]
async fn disconnect_error_depends_on_whether_response_started() {
    for (response, expected) in [
        (String::new(), ErrorKind::Unavailable),
        (build_chunked_response(&build_text_event("Hi")), ErrorKind::Disconnected),
    ] {
        let (fixture, listener) = create_socket_fixture().await;
        let server = async { accept_request(&listener).await.write_all(response.as_bytes()).await.unwrap() };
        assert_eq!(tokio::join!(server, fixture.send_request()).1.result.unwrap_err().kind, expected);
    }
}

#[tokio::test]
async fn dropping_call_closes_its_connection() {
    let (fixture, listener) = create_socket_fixture().await;
    let server = async {
        let mut socket = accept_request(&listener).await;
        socket.write_all(build_chunked_response(&build_text_event("Hi")).as_bytes()).await.unwrap();
        while fixture.observer.chunks.lock().is_empty() {
            tokio::task::yield_now().await;
        }
        socket
    };
    let mut socket = tokio::select! { socket = server => socket, response = fixture.send_request() => panic!("{response:?}") };
    let read_result = tokio::time::timeout(fixture.total_timeout, socket.read(&mut [0])).await.unwrap();
    assert_eq!(read_result.unwrap_or(0), 0);
}

/// The keepalive idle time of this process's socket to `server_address`, if keepalive is on.
#[cfg(unix)]
#[allow(unsafe_code)]
fn get_keepalive_time(server_address: std::net::SocketAddr) -> Option<Duration> {
    (3..1024).find_map(|raw_fd| {
        // SAFETY: the descriptor is only queried, which returns an error if it is closed or not a socket.
        let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(raw_fd) };
        let socket = socket2::SockRef::from(&descriptor);
        let has_keepalive =
            socket.peer_addr().ok()?.as_socket()? == server_address && socket.keepalive().ok()?;
        has_keepalive.then(|| socket.tcp_keepalive_time().unwrap())
    })
}

#[cfg(unix)]
#[tokio::test]
async fn idle_connection_uses_keepalive_and_times_out_at_deadline() {
    let (fixture, listener) = create_socket_fixture().await;
    let server = async {
        let socket = accept_request(&listener).await;
        let keepalive_time = get_keepalive_time(listener.local_addr().unwrap());
        tokio::time::pause();
        (socket, keepalive_time)
    };
    let ((_socket, keepalive_time), response) = tokio::join!(server, fixture.send_request());
    assert!(
        keepalive_time.is_some_and(|keepalive_time| keepalive_time <= Duration::from_secs(60)),
        "{keepalive_time:?}"
    );
    assert_eq!(response.result.unwrap_err().kind, ErrorKind::TimedOut);
}
