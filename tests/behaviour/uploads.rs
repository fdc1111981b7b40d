//! Request bodies that are compressed, large, slow or stalled.

use std::io::Write;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::HttpBody;
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use http_body::{Frame, SizeHint};

use crate::prelude::*;

const MIB: usize = 1 << 20;

/// A body with a `Content-Length`.
struct SizedBody {
    body: Body,
    length: usize,
}

impl HttpBody for SizedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.length as u64)
    }
}

/// A request body of spaces, which the parser rejects as `invalid_json` after reading the whole body.
#[derive(Clone, Default)]
struct Upload {
    declared_bytes: Option<usize>,
    chunk_bytes: usize,
    chunk_count: usize,
    chunk_interval: Duration,
    should_stall: bool,
    /// The bytes that the server has consumed, summed over all clones.
    consumed_bytes: Arc<AtomicUsize>,
}

impl Upload {
    /// Returns the response and the elapsed seconds.
    async fn send(&self, instance: &TestInstance) -> (TestResponse, u64) {
        let (upload, start_time) = (self.clone(), Instant::now());
        let body = Body::from_stream(async_stream::stream! {
            for _ in 0..upload.chunk_count {
                yield Ok::<_, std::io::Error>(" ".repeat(upload.chunk_bytes));
                upload.consumed_bytes.fetch_add(upload.chunk_bytes, Ordering::Relaxed);
                sleep(upload.chunk_interval).await;
            }
            if upload.should_stall {
                std::future::pending::<()>().await;
            }
        });
        let body = match self.declared_bytes {
            Some(length) => Body::new(SizedBody { body, length }),
            None => body,
        };
        (instance.post_body(body, &[]).await, start_time.elapsed().as_secs())
    }
}

fn compress_gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

async fn post_encoded(instance: &TestInstance, encoding: &str, body: Vec<u8>) -> TestResponse {
    instance.post_body(body, &[("content-encoding", encoding)]).await
}

#[tokio::test(start_paused = true)]
async fn compressed_request_is_decoded() {
    let instance = TestAppBuilder::default().start();
    let request = format!("{:>60000}{:60000}", "", build_chat_request("q").to_string());
    let mut deflate_encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    deflate_encoder.write_all(request.as_bytes()).unwrap();
    for (encoding, body) in [
        ("gzip", compress_gzip(&request)),
        ("X-GZip, identity", compress_gzip(&request)),
        ("deflate", deflate_encoder.finish().unwrap()),
        ("identity", request.clone().into()),
    ] {
        let job = post_encoded(&instance, encoding, body).await.expect_status(202);
        instance.assert_result(&instance.wait_for_completion(&job).await, "q");
    }
}

#[tokio::test(start_paused = true)]
async fn size_limit_applies_after_decoding() {
    let instance = TestAppBuilder::default().with_setting("OUTLAST__MAX_REQUEST_BYTES", "50kB").start();
    let build_body = |size: usize| compress_gzip(&format!("{:size$}", build_chat_request("q").to_string()));
    post_encoded(&instance, "gzip", build_body(50_000)).await.expect_status(202);
    post_encoded(&instance, "gzip", build_body(50_001)).await.expect_error(413, "request_too_large");
}

#[tokio::test(start_paused = true)]
async fn unsupported_or_corrupt_encoding_is_reported() {
    let (instance, request) = (TestAppBuilder::default().start(), build_chat_request("q").to_string());
    let gzip_body = compress_gzip(&request);
    for (encoding, body, expected_text) in [
        ("br", gzip_body.clone(), "unsupported Content-Encoding"),
        ("gzip, gzip", gzip_body.clone(), "unsupported Content-Encoding"),
        ("gzip", request.into(), "corrupt"),
        ("gzip", gzip_body[..gzip_body.len() - 4].to_vec(), "corrupt"),
    ] {
        let message = post_encoded(&instance, encoding, body).await.expect_error(400, "invalid_request");
        assert!(message.contains(expected_text), "{encoding}: {message}");
    }
}

#[tokio::test(start_paused = true)]
async fn connection_error_is_not_reported_as_a_corrupt_encoding() {
    let instance = TestAppBuilder::default().start();
    for encoding in ["gzip", "identity"] {
        let chunks = [Ok(compress_gzip("{}")[..12].to_vec()), Err(std::io::Error::other("reset"))];
        let body = Body::from_stream(futures::stream::iter(chunks));
        instance.post_body(body, &[("content-encoding", encoding)]).await.expect_error(408, "body_timeout");
    }
}

#[tokio::test(start_paused = true)]
async fn stalled_uploads_time_out_and_do_not_delay_other_large_requests() {
    for declared_bytes in [Some(72 * MIB), Some(4 * MIB), None] {
        let instance = TestAppBuilder::default().start_frontend();
        let stalled_upload = Upload {
            declared_bytes,
            chunk_bytes: 128 << 10,
            chunk_count: 1,
            should_stall: true,
            ..Upload::default()
        };
        let other_request = async {
            sleep_seconds(1).await;
            let start_time = Instant::now();
            instance.submit_prompt("x".repeat(200_000)).await;
            assert_eq!(start_time.elapsed(), Duration::ZERO);
        };
        let (responses, ()) =
            tokio::join!(join_all((0..100).map(|_| stalled_upload.send(&instance))), other_request);
        for (response, elapsed_seconds) in responses {
            response.expect_error(408, "body_timeout");
            // The idle timeout is 15 s, and draining the body takes 2 s.
            assert_eq!(elapsed_seconds, 17);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn slow_upload_completes_only_above_the_minimum_rate_and_within_the_total_timeout() {
    let instance = TestAppBuilder::default().start_frontend();
    let cases = [(2048, 100, (400, 100)), (1000, 100, (408, 17)), (2048, 200, (408, 122))];
    for (chunk_bytes, chunk_count, expected) in cases {
        let upload =
            Upload { chunk_bytes, chunk_count, chunk_interval: Duration::from_secs(1), ..Upload::default() };
        let (response, elapsed_seconds) = upload.send(&instance).await;
        assert_eq!((response.status, elapsed_seconds), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn interleaved_uploads_over_the_memory_budget_all_complete() {
    for declared_bytes in [Some(MIB), None] {
        // The memory budget is 33 MiB.
        let instance =
            TestAppBuilder::default().with_setting("OUTLAST__MAX_REQUEST_BYTES", "1MiB").start_frontend();
        let chunk_interval = Duration::from_millis(10);
        let upload = Upload {
            declared_bytes,
            chunk_bytes: MIB / 8,
            chunk_count: 8,
            chunk_interval,
            ..Upload::default()
        };
        for (response, _) in join_all((0..80).map(|_| upload.send(&instance))).await {
            response.expect_error(400, "invalid_json");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn exhausted_memory_budget_rejects_only_large_requests_with_503() {
    let instance = TestAppBuilder::default().with_setting("OUTLAST__MAX_REQUEST_BYTES", "1MiB").start();
    let upload = Upload { chunk_bytes: MIB, chunk_count: 1, should_stall: true, ..Upload::default() };
    let small_request = async {
        sleep_seconds(1).await;
        assert_eq!(upload.consumed_bytes.load(Ordering::Relaxed), 33 * MIB);
        let start_time = Instant::now();
        instance.submit_prompt("q").await;
        assert_eq!(start_time.elapsed(), Duration::ZERO);
    };
    let (responses, ()) = tokio::join!(join_all((0..200).map(|_| upload.send(&instance))), small_request);

    // 33 uploads at a time hold the memory budget for 15 s each. Queued uploads get 503 after 60 s.
    let (rejections, timeouts): (Vec<_>, Vec<_>) =
        responses.iter().partition(|(response, _)| response.status == 503);
    assert!((200 - 5 * 33..=200 - 4 * 33).contains(&rejections.len()), "{}", rejections.len());
    for (response, elapsed_seconds) in rejections {
        response.expect_error(503, "overloaded");
        assert_eq!((*elapsed_seconds, response.get_header("retry-after")), (62, Some("2")));
    }
    timeouts.iter().for_each(|(response, _)| drop(response.expect_error(408, "body_timeout")));
}

#[tokio::test(start_paused = true)]
async fn small_body_of_unknown_length_does_not_wait_for_large_uploads() {
    let instance = TestAppBuilder::default().start_frontend();
    let stalled_upload = Upload {
        declared_bytes: Some(60 * MIB),
        chunk_bytes: 34 * MIB,
        chunk_count: 1,
        should_stall: true,
        ..Upload::default()
    };
    // Each `chunked_upload` exceeds 1 MiB and then waits for `stalled_upload`.
    let chunked_upload = Upload { chunk_bytes: MIB / 2, chunk_count: 3, ..Upload::default() };
    let small_request = async {
        sleep_seconds(1).await;
        let start_time = Instant::now();
        let body = compress_gzip(&build_chat_request(&"x".repeat(100_000)).to_string());
        post_encoded(&instance, "gzip", body).await.expect_status(202);
        assert_eq!(start_time.elapsed(), Duration::ZERO);
    };
    let (_, responses, ()) = tokio::join!(
        stalled_upload.send(&instance),
        join_all((0..40).map(|_| chunked_upload.send(&instance))),
        small_request
    );
    let count_status = |status| responses.iter().filter(|(response, _)| response.status == status).count();
    assert_eq!((count_status(400), count_status(503)), (16, 24));
}

#[tokio::test(start_paused = true)]
async fn bodies_of_64_kib_or_less_have_a_memory_budget() {
    let instance = TestAppBuilder::default().start_frontend();
    let upload = Upload { chunk_bytes: 64 << 10, chunk_count: 1, should_stall: true, ..Upload::default() };
    let check_consumed_bytes = async {
        sleep_seconds(1).await;
        assert_eq!(upload.consumed_bytes.load(Ordering::Relaxed), 32 * MIB + (64 << 10));
    };
    tokio::join!(join_all((0..600).map(|_| upload.send(&instance))), check_consumed_bytes);
}
