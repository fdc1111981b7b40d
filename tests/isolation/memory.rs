//! The worker's memory budget.

use futures::StreamExt;

use crate::fixture::*;
use crate::support::prelude::*;

#[tokio::test(start_paused = true)]
async fn only_large_responses_wait_for_memory() {
    const RESPONSE_MIB: usize = 12;
    let sent_mib = Arc::new(AtomicUsize::new(0));
    let (mib_counter, mebibyte_event) = (sent_mib.clone(), build_delta_event(&"x".repeat(1 << 20)));
    let cluster = create_cluster(TestAppBuilder::default(), move |prompt| {
        if prompt != "large" {
            return respond_with_delay(0, build_delta_event(&"y".repeat(300_000)));
        }
        let (mib_counter, mebibyte_event) = (mib_counter.clone(), mebibyte_event.clone());
        Box::pin(async_stream::stream! {
            for _ in 0..RESPONSE_MIB {
                mib_counter.fetch_add(1, Ordering::Relaxed);
                yield mebibyte_event.clone();
            }
            sleep_seconds(50).await;
            yield build_final_events();
        })
    });
    let instance = cluster.start_worker();
    let mut jobs = Vec::new();
    for _ in 0..10 {
        jobs.push(instance.submit_prompt("large").await);
    }
    sleep_seconds(10).await;
    // 56 MiB in the pool, one response allowed to exceed it, and one read for each waiting call.
    let sent_mib = sent_mib.load(Ordering::Relaxed);
    assert!((RESPONSE_MIB..=56 + RESPONSE_MIB + 10).contains(&sent_mib), "{sent_mib} MiB");

    let started_at = Instant::now();
    assert_eq!(get_result_text(&instance.run_prompt("small").await).len(), 300_000);
    assert_eq!(started_at.elapsed().as_secs(), 0);

    for job in jobs {
        let job = instance.wait_for_completion(&job).await;
        assert_outcomes(&job, &["succeeded"]);
        assert_eq!(get_result_text(&job).len(), RESPONSE_MIB << 20);
    }
}

#[tokio::test(start_paused = true)]
async fn bulk_requests_leave_memory_for_interactive_request() {
    let cluster = create_cluster(TestAppBuilder::default(), |prompt| {
        respond_with_delay(if prompt == "bulk" { 40 } else { 0 }, build_delta_event("ok"))
    });
    let instance = cluster.start_worker();
    // Padding outside the prompt consumes memory, but no quota.
    let build_body = |prompt, padding_bytes| {
        format!(
            r#"{{"user":"{}",{}"#,
            "u".repeat(padding_bytes),
            &build_chat_request(prompt).to_string()[1..]
        )
    };
    let (body, mut jobs) = (build_body("bulk", 4_000_000), Vec::new());
    for _ in 0..35 {
        jobs.push(instance.post_body(body.clone(), BULK_HEADERS).await.expect_status(202));
    }
    sleep_seconds(10).await;

    let started_at = Instant::now();
    let job = instance.post_body(build_body("interactive", 4_000_000), &[]).await.expect_status(202);
    assert_eq!(get_result_text(&instance.wait_for_completion(&job).await), "ok");
    assert_eq!(started_at.elapsed().as_secs(), 0);
    for job in jobs {
        assert_outcomes(&instance.wait_for_completion(&job).await, &["succeeded"]);
    }
}

#[tokio::test(start_paused = true)]
async fn growing_responses_leave_memory_for_small_jobs_to_start() {
    let chunk = build_delta_event(&"x".repeat(256 << 10));
    let cluster = create_cluster(TestAppBuilder::default(), move |prompt| {
        if prompt != "large" {
            return respond_with_delay(0, build_delta_event("ok"));
        }
        let events = std::iter::repeat_n(chunk.clone(), 24);
        Box::pin(futures::stream::iter(events).chain(respond_with_delay(50, String::new())))
    });
    let instance = cluster.start_worker();
    for _ in 0..14 {
        instance.submit_prompt("large").await;
    }
    sleep_seconds(10).await;

    for class in ["interactive", "bulk"] {
        let started_at = Instant::now();
        // The request is too large to be stored inline in the job record.
        let job = instance.submit_prompt_with("p".repeat(200_000), &[("outlast-class", class)]).await;
        assert_eq!(get_result_text(&instance.wait_for_completion(&job).await), "ok");
        assert!(started_at.elapsed().as_secs() <= 1, "{class}: {:?}", started_at.elapsed());
    }
}
