//! `serve` under SIGTERM and SIGKILL.

use std::time::Instant;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::prelude::*;

async fn start_job(fixture: &ServeFixture, serve: &ServeProcess, prompt: &str) -> Value {
    let job = serve.submit_prompt(prompt).await;
    wait_until("the call has started", async || fixture.region.get_stats().open_count == 1).await;
    job
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_lets_a_stream_finish_and_bills_it_once() {
    let fixture = ServeFixture::new(Profile::default());
    let mut serve = fixture.start_serve(&[("OUTLAST__CLIENTS__APP__KEY", CLIENT_KEY)]);
    let mut request = build_chat_request("[[tokens:200]]");
    (request["model"], request["stream"]) = (MODEL.into(), true.into());
    let request_builder =
        create_client().post(format!("{}/openai/v1/chat/completions", serve.url)).json(&request);
    let response = request_builder.bearer_auth(CLIENT_KEY).send().await.unwrap();
    serve.send_sigterm();

    assert!(response.text().await.unwrap().ends_with("data: [DONE]\n\n"));
    assert_eq!(serve.wait_for_exit().code(), Some(0));
    let stats = fixture.region.get_stats();
    assert_eq!((stats.success_count, stats.dropped_count), (1, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn shutdown_timeout_and_second_signal_interrupt_the_call() {
    for (shutdown_timeout, signal_count) in [("200ms", 1), ("1h", 2)] {
        let fixture = ServeFixture::new(Profile::default());
        let mut serve = fixture.start_serve(&[("OUTLAST__SHUTDOWN_TIMEOUT", shutdown_timeout)]);
        let job = start_job(&fixture, &serve, "[[think:2]]").await;
        for _ in 0..signal_count {
            serve.send_sigterm();
            wait_until("the listener has closed", async || {
                create_client().get(&serve.url).send().await.is_err()
            })
            .await;
        }
        assert_eq!(serve.wait_for_exit().code(), Some(0));
        let _serve = fixture.restart_serve(serve);
        assert_outcomes(&wait_for_completion(&create_client(), &job).await, &["interrupted", "succeeded"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn restarted_serve_does_not_wait_for_lease_of_killed_process() {
    let fixture = ServeFixture::new(Profile::default());
    let serve = fixture.start_serve(&[]);
    let job = start_job(&fixture, &serve, "[[think:60]]").await;
    let _serve = fixture.restart_serve(serve);
    // The long poll ends well before the 20 s lease would expire.
    let response = create_client().get(format!("{}&wait=3", get_status_url(&job))).send().await.unwrap();
    assert_outcomes(&response.json().await.unwrap(), &["interrupted", "running"]);
}

async fn connect_to(serve: &ServeProcess) -> TcpStream {
    TcpStream::connect(reqwest::Url::parse(&serve.url).unwrap().authority()).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn upload_in_progress_completes_within_shutdown_timeout() {
    let fixture = ServeFixture::new(Profile::default());
    let mut serve = fixture.start_serve(&[]);
    let (mut connection, body) = (connect_to(&serve).await, build_chat_request("q").to_string());
    let request_head = format!(
        "POST /api/chat HTTP/1.1\r\nhost: localhost\r\nexpect: 100-continue\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    connection.write_all(request_head.as_bytes()).await.unwrap();
    connection.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()]).await.unwrap();
    serve.send_sigterm();
    sleep(Duration::from_millis(2500)).await;

    connection.write_all(body.as_bytes()).await.unwrap();
    let mut response = String::new();
    connection.read_to_string(&mut response).await.unwrap();
    assert!(response.starts_with("HTTP/1.1 202"), "{response}");
    assert_eq!(serve.wait_for_exit().code(), Some(0));
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_server_exits_immediately() {
    let fixture = ServeFixture::new(Profile::default());
    let mut serve = fixture.start_serve(&[]);
    let (_unused_connection, keep_alive_client) = (connect_to(&serve).await, create_client());
    keep_alive_client.get(&serve.url).send().await.unwrap().bytes().await.unwrap();
    let started_at = Instant::now();
    serve.send_sigterm();
    assert_eq!(serve.wait_for_exit().code(), Some(0));
    assert!(started_at.elapsed() < Duration::from_secs(2), "{:?}", started_at.elapsed());
}
