//! A Responses call in the service's background mode, in real time.

use outlast::upstream::simulator::Marker;

use crate::support::prelude::*;

const RESPONSES_PATH: &str = "/api/openai/v1/responses";
const FUNCTION_TIMEOUT: &str = "00:00:10";
/// Twice `FUNCTION_TIMEOUT`, and no longer than the recovery from a killed instance.
const CALL_DURATION: Duration = Duration::from_secs(20);

/// A streamed call is killed while its worker holds the lease, and any other while its worker polls. The
/// killed instance's messages stay invisible, so the client's polls must recover the jobs.
#[tokio::test(flavor = "multi_thread")]
async fn background_calls_outlive_sigkill_and_function_timeout_and_are_billed_once() {
    let builder = HostedAppBuilder::default().with_host_json("functionTimeout", FUNCTION_TIMEOUT);
    let mut app = builder.with_setting("OUTLAST__CLIENTS__APP__KEY", CLIENT_KEY).start().await;
    let prompt = format!("Prove it. {}", Marker::FirstTokenDelay(CALL_DURATION));
    let mut response_urls = Vec::new();
    for is_streamed in [false, true] {
        let body = json!({"model": MODEL, "input": prompt, "background": true, "stream": is_streamed});
        let request = app.client.post(app.get_url(RESPONSES_PATH)).bearer_auth(CLIENT_KEY);
        let response = request.json(&body).send().await.unwrap().error_for_status().unwrap();
        let job_id: JobId = response.headers()["x-request-id"].to_str().unwrap().parse().unwrap();
        response_urls.push(app.get_url(&format!("{RESPONSES_PATH}/{}", job_id.to_response_id())));
    }
    wait_until("both calls are open", async || app.get_stats().open_count == 2).await;
    // Further polls take long enough for the worker to store the upstream id of the second call.
    let poll_count = app.get_stats().poll_count;
    wait_until("the worker has polled", async || app.get_stats().poll_count >= poll_count + 4).await;

    app.workers[0].kill_instance().await;
    assert_eq!(app.get_stats().open_count, 2);
    app.add_worker().await;

    let region = app.get_east_region();
    let fetch_response = async |url| fetch_json(app.client.get(url).bearer_auth(CLIENT_KEY)).await;
    wait_until("both responses have ended", async || {
        sleep(Duration::from_millis(250)).await;
        let responses = join_all(response_urls.iter().map(&fetch_response)).await;
        responses.iter().all(|response| response["status"] != "queued" && response["status"] != "in_progress")
    })
    .await;
    for url in &response_urls {
        let response = fetch_response(url).await;
        assert_eq!(response["status"], "completed", "{response}");
        assert_eq!(response["output"][0]["content"][0]["text"], region.generate_text(&prompt));
    }
    wait_until("the service's copies are deleted", async || region.count_stored_responses() == 0).await;
    let stats = region.get_stats();
    assert_eq!((stats.call_count, stats.success_count, stats.cancel_count), (2, 2, 0));
    app.assert_no_violations();
}
