//! Load that exceeds the capacity of one instance.

use crate::large_requests::read_peak_memory_mib;
use crate::support::host::{Host, Instance, Role};
use crate::support::prelude::*;

const BURST_SIZE: usize = 200;

/// Returns `None` if the OS is not Linux.
async fn read_handler_peak_mib(instance: &Instance) -> Option<u64> {
    read_peak_memory_mib(instance.get_handler_pid().await.unwrap())
}

/// Returns the number of accepted requests.
async fn send_burst(app: &HostedApp) -> u64 {
    let body = Bytes::from(build_chat_request(&"x".repeat((4 << 20) - 100)).to_string());
    let responses = join_all((0..BURST_SIZE).map(|_| app.post("/api/chat").body(body.clone()).send())).await;
    let mut accepted_count = 0;
    // Under CPU load the handler may not drain a rejected body in time, which resets that connection.
    for response in responses.into_iter().flatten() {
        let error_code =
            response.headers().get("x-ms-error-code").map(|error_code| error_code.to_str().unwrap());
        match (response.status().as_u16(), error_code) {
            (202, _) => accepted_count += 1,
            (503, Some("overloaded")) => assert!(response.headers().contains_key("retry-after")),
            // Under CPU load an upload or its storage write may time out.
            (408, Some("body_timeout")) | (503, Some("storage_unavailable")) | (500, None) => {}
            unexpected => panic!("unexpected status and error code: {unexpected:?}"),
        }
    }
    accepted_count
}

#[tokio::test(flavor = "multi_thread")]
async fn burst_of_200_requests_of_4_mib_peaks_below_400_mib() {
    // A shorter OUTLAST__HTTP_WAIT keeps the incoming load the same, but fewer requests are stored.
    let app =
        HostedAppBuilder::default().with_workers(0).with_setting("OUTLAST__HTTP_WAIT", "15s").start().await;
    let accepted_count = send_burst(&app).await;
    assert!(accepted_count > 0);
    assert!(app.get_queue("chat-jobs").get_depth().await.unwrap() >= accepted_count);
    let peak_mib = read_handler_peak_mib(&app.http_instance).await;
    if cfg!(target_os = "linux") {
        let peak_mib = peak_mib.expect("Linux reports the peak memory of a process");
        assert!(peak_mib < 400, "{peak_mib} MiB");
    }
    app.assert_no_violations();
}

#[tokio::test]
async fn rejection_reaches_client_that_is_still_uploading() {
    let host = Host::start(HostedAppBuilder::default().options).unwrap();
    let _http_instance = host.start_instance(Role::Http).await.unwrap();
    // Retried, because the handler drains a rejected body for only two seconds, too short under CPU load.
    wait_until("the body is drained and the request is rejected", async || {
        let (sender, upload_done_receiver) = tokio::sync::oneshot::channel();
        let body = async_stream::stream! {
            for _ in 0..32 {
                yield Ok::<_, std::io::Error>(vec![b' '; 1 << 20]);
            }
            let _ = sender.send(());
        };
        let request =
            create_client().post(host.get_url() + "/api/chat").header("x-functions-key", host.get_host_key());
        let response = request.body(reqwest::Body::wrap_stream(body)).send().await;
        response.is_ok_and(|response| response.status() == 503) && upload_done_receiver.await.is_ok()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a measurement, which takes minutes"]
async fn measure_peak_memory_of_accepting_and_running_a_burst() {
    let mut app = HostedAppBuilder::default().with_workers(0).start().await;
    let accepted_count = send_burst(&app).await;
    app.add_worker().await;
    while app.get_stats().success_count < accepted_count {
        sleep(Duration::from_secs(1)).await;
    }
    let (http_peak_mib, worker_peak_mib) =
        (read_handler_peak_mib(&app.http_instance).await, read_handler_peak_mib(&app.workers[0]).await);
    println!(
        "{accepted_count} of {BURST_SIZE} accepted; peak MiB: HTTP handler {http_peak_mib:?}, worker {worker_peak_mib:?}"
    );
    app.assert_no_violations();
}

#[tokio::test(flavor = "multi_thread")]
async fn long_polls_leave_host_capacity_for_submissions() {
    const MAX_CONCURRENT_REQUESTS: usize = 40;
    const POLL_COUNT: usize = 150;
    let builder = HostedAppBuilder::default().with_workers(0);
    let app = builder
        .with_host_json("extensions.http.maxConcurrentRequests", MAX_CONCURRENT_REQUESTS)
        .start()
        .await;
    let job = app.submit_prompt("never run").await;
    let long_poll_url = format!("{}&wait=200", get_status_url(&job));
    let mut polls: JoinSet<_> = (0..POLL_COUNT).map(|_| app.client.get(&long_poll_url).send()).collect();
    wait_until("the excess polls are shed", async || {
        while let Some(response) = polls.try_join_next() {
            let response = response.unwrap().unwrap();
            assert!(response.status() == 200 && response.headers().contains_key("retry-after"));
        }
        polls.len() == MAX_CONCURRENT_REQUESTS * 3 / 4
    })
    .await;

    join_all((0..20).map(|_| app.submit_prompt("q"))).await;
    assert!(polls.try_join_next().is_none());
    app.assert_no_violations();
}
