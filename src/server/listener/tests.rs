use std::time::Duration;

use axum::routing::get;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::*;

const LARGE_RESPONSE_BYTES: usize = 1 << 20;

struct MemoryListener(mpsc::UnboundedReceiver<DuplexStream>);

impl Listener for MemoryListener {
    type Io = DuplexStream;
    type Addr = ();

    async fn accept(&mut self) -> (DuplexStream, ()) {
        (self.0.recv().await.unwrap(), ())
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}

struct TestServer(mpsc::UnboundedSender<DuplexStream>);

impl TestServer {
    fn start(max_connections: usize) -> TestServer {
        let router = Router::new()
            .route("/", get(()))
            .route("/slow", get(|| sleep(Duration::from_secs(200))))
            .route("/large", get(async || vec![b'x'; LARGE_RESPONSE_BYTES]));
        let (sender, receiver) = mpsc::unbounded_channel();
        tokio::spawn(accept_connections(
            MemoryListener(receiver),
            router,
            max_connections,
            std::future::pending(),
        ));
        TestServer(sender)
    }

    async fn open_connection(&self, request_text: &str) -> DuplexStream {
        let (mut client, server) = duplex(4096);
        client.write_all(request_text.as_bytes()).await.unwrap();
        self.0.send(server).unwrap();
        client
    }

    async fn send_request(&self, path: &str) -> DuplexStream {
        self.open_connection(&format!("GET {path} HTTP/1.1\r\n\r\n")).await
    }
}

/// Returns what the server sent, and the seconds until it closed the connection.
async fn read_until_closed(mut client: DuplexStream) -> (String, u64) {
    let (mut response, start_time) = (String::new(), Instant::now());
    timeout(Duration::from_hours(1), client.read_to_string(&mut response)).await.unwrap().unwrap();
    (response, start_time.elapsed().as_secs())
}

async fn read_response_head(client: &mut DuplexStream) -> String {
    let mut head = Vec::with_capacity(1024);
    client.read_buf(&mut head).await.unwrap();
    String::from_utf8(head).unwrap()
}

#[tokio::test(start_paused = true)]
async fn incomplete_headers_time_out() {
    let server = TestServer::start(100);
    for request_text in ["", "GET / HTTP/1.1\r\nhost: loc"] {
        assert_eq!(read_until_closed(server.open_connection(request_text).await).await, (String::new(), 15));
    }
}

#[tokio::test(start_paused = true)]
async fn idle_timeout_starts_after_the_response() {
    let server = TestServer::start(100);
    for (path, expected_seconds) in [("/", 75), ("/slow", 275)] {
        let (response, seconds) = read_until_closed(server.send_request(path).await).await;
        assert_eq!((&response[..12], seconds), ("HTTP/1.1 200", expected_seconds));
    }
}

#[tokio::test(start_paused = true)]
async fn write_times_out_when_the_client_stops_reading() {
    let server = TestServer::start(100);
    for (pause_seconds, is_complete) in [(29, true), (31, false)] {
        let client = server.send_request("/large").await;
        sleep(Duration::from_secs(pause_seconds)).await;
        assert_eq!(read_until_closed(client).await.0.len() > LARGE_RESPONSE_BYTES, is_complete);
    }
}

#[tokio::test(start_paused = true)]
async fn connection_over_the_limit_waits_and_requests_in_progress_complete() {
    let (server, start_time) = (TestServer::start(2), Instant::now());
    let busy_clients = [server.send_request("/slow").await, server.send_request("/slow").await];
    assert!(read_response_head(&mut server.send_request("/").await).await.starts_with("HTTP/1.1 200"));
    assert_eq!(start_time.elapsed().as_secs(), 200);
    for client in busy_clients {
        assert!(read_until_closed(client).await.0.starts_with("HTTP/1.1 200"));
    }
}

#[tokio::test(start_paused = true)]
async fn idle_connections_are_evicted_at_the_limit() {
    let (server, start_time) = (TestServer::start(2), Instant::now());
    let _idle_clients = [server.send_request("/").await, server.open_connection("").await];
    assert!(read_response_head(&mut server.send_request("/").await).await.starts_with("HTTP/1.1 200"));
    assert_eq!(start_time.elapsed().as_secs(), 2);
}

#[tokio::test(start_paused = true)]
async fn keep_alive_is_disabled_near_the_connection_limit() {
    let (server, mut clients, mut close_flags) = (TestServer::start(8), Vec::new(), Vec::new());
    for _ in 0..7 {
        let mut client = server.send_request("/").await;
        close_flags.push(read_response_head(&mut client).await.contains("connection: close"));
        clients.push(client);
    }
    // The accept loop holds one slot for the next connection.
    assert_eq!(close_flags, [false, false, false, false, false, true, true]);
}

#[tokio::test(start_paused = true)]
async fn headers_may_exceed_one_read_but_not_the_buffer() {
    let server = TestServer::start(100);
    for (header_bytes, expected) in [(60_000, "HTTP/1.1 200"), (100_000, "HTTP/1.1 431")] {
        let request = format!("GET / HTTP/1.1\r\ncookie: {}\r\n\r\n", "x".repeat(header_bytes));
        let (mut client, stream) = duplex(request.len());
        client.write_all(request.as_bytes()).await.unwrap();
        server.0.send(stream).unwrap();
        assert!(read_response_head(&mut client).await.starts_with(expected));
    }
}
